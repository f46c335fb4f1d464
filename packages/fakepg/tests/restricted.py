"""Runs a command on what looks like a stricter system: `restricted.py HOW COMMAND...`."""

import ctypes
import errno
import os
import struct
import sys

# The calls that fail, by their numbers on x86-64 and on ARM64.
REFUSED = {
    # As in a default container of Docker 20.10: unshare, mount, setns, pivot_root, process_vm_readv
    # and process_vm_writev.
    "without namespaces": [(272, 97), (165, 40), (308, 268), (155, 41), (310, 270), (311, 271)],
    "without ptrace": [(101, 117)],
}
NEW_USER_NAMESPACE, NO_NEW_PRIVILEGES, SET_SECCOMP = 0x10000000, 38, 22
libc = ctypes.CDLL(None)


def refuse(calls):
    def instruction(code, value, if_false=0):
        return struct.pack("HBBI", code, 0, if_false, value)

    code = instruction(0x20, 0)
    for numbers in calls:
        code += instruction(0x15, numbers[os.uname().machine == "aarch64"], if_false=1)
        code += instruction(0x06, 0x50000 | errno.EPERM)
    program = ctypes.create_string_buffer(code := code + instruction(0x06, 0x7FFF0000))
    assert libc.prctl(*map(ctypes.c_long, (NO_NEW_PRIVILEGES, 1, 0, 0, 0))) == 0
    assert (
        libc.prctl(SET_SECCOMP, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(program)))
        == 0
    )


def become(user):
    """That user owns our files, and may mount only if it is root."""
    ours = {"uid_map": os.getuid(), "gid_map": os.getgid()}
    if libc.unshare(NEW_USER_NAMESPACE):
        sys.exit("no user namespaces")
    for name, text in {
        "setgroups": "deny",
        **{n: f"{user} {i} 1" for n, i in ours.items()},
    }.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


how, *words = sys.argv[1:]
if how in REFUSED:
    refuse(REFUSED[how])
elif how == "as a user" and os.getuid() == 0:
    become(1000)
elif how == "as root" and os.getuid():
    become(0)
os.execvp(words[0], words)
