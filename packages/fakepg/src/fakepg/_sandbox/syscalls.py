"""The system calls that name a file, and the seccomp filter that hands them to the tracer."""

import errno
import os
import struct
from typing import Literal, NamedTuple

from fakepg._compat.ptrace import X86, Machine
from fakepg._sandbox.shortcuts import UNSEEN

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR = -100, 0x100, 0x200
AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x400, 0x1000

Action = Literal[
    "look", "stat", "access", "read link", "list", "getcwd", "execute", "connect",
    "open", "truncate", "make", "bind", "modify", "remove", "rename", "link", "refuse",
]  # fmt: skip


class Name(NamedTuple):
    """Which arguments of a call name a file. With no `path`, it is the open file `folder`."""

    folder: int | None
    path: int | None


FIRST, SECOND = Name(None, 0), Name(None, 1)
AT, ALSO_AT, OPEN_FILE = Name(0, 1), Name(2, 3), Name(0, None)


class Syscall(NamedTuple):
    x86: int
    arm: int | None
    action: Action | None = None
    """None for one that the tracer only makes."""
    name: Name = FIRST
    follows: bool = True
    """Whether a link at the end of the path is followed, unless its flags say otherwise."""
    flags: int | None = None
    """The argument that has them."""
    other: Name = SECOND
    """The new name, for a rename or a link."""

    def number(self, machine: Machine) -> int | None:
        return self.x86 if machine is X86 else self.arm


SYSCALLS = {
    "statfs": Syscall(137, 43, "look"),
    "chdir": Syscall(80, 49, "look"),
    "getxattr": Syscall(191, 8, "look"),
    "lgetxattr": Syscall(192, 9, "look", follows=False),
    "listxattr": Syscall(194, 11, "look"),
    "llistxattr": Syscall(195, 12, "look", follows=False),
    "inotify_add_watch": Syscall(254, 27, "look", SECOND),
    "stat": Syscall(4, None, "stat"),
    "lstat": Syscall(6, None, "stat", follows=False),
    "newfstatat": Syscall(262, 79, "stat", AT, flags=3),
    "statx": Syscall(332, 291, "stat", AT, flags=2),
    "access": Syscall(21, None, "access"),
    "faccessat": Syscall(269, 48, "access", AT),
    "faccessat2": Syscall(439, 439, "access", AT, flags=3),
    "readlink": Syscall(89, None, "read link", follows=False),
    "readlinkat": Syscall(267, 78, "read link", AT, follows=False),
    "getdents64": Syscall(217, 61, "list", OPEN_FILE),
    "getcwd": Syscall(79, 17, "getcwd"),
    "execve": Syscall(59, 221, "execute"),
    "execveat": Syscall(322, 281, "execute", AT, flags=4),
    "connect": Syscall(42, 203, "connect"),
    "open": Syscall(2, None, "open", flags=1),
    "openat": Syscall(257, 56, "open", AT, flags=2),
    "creat": Syscall(85, None, "open"),
    "truncate": Syscall(76, 45, "truncate"),
    "mkdir": Syscall(83, None, "make", follows=False),
    "mkdirat": Syscall(258, 34, "make", AT, follows=False),
    "mknod": Syscall(133, None, "make", follows=False),
    "mknodat": Syscall(259, 33, "make", AT, follows=False),
    "symlink": Syscall(88, None, "make", SECOND, follows=False),
    "symlinkat": Syscall(266, 36, "make", Name(1, 2), follows=False),
    "bind": Syscall(49, 200, "bind"),
    "chmod": Syscall(90, None, "modify"),
    "fchmod": Syscall(91, 52, "modify", OPEN_FILE),
    "fchmodat": Syscall(268, 53, "modify", AT),
    "fchmodat2": Syscall(452, 452, "modify", AT, flags=3),
    "chown": Syscall(92, None, "modify"),
    "lchown": Syscall(94, None, "modify", follows=False),
    "fchown": Syscall(93, 55, "modify", OPEN_FILE),
    "fchownat": Syscall(260, 54, "modify", AT, flags=4),
    "utime": Syscall(132, None, "modify"),
    "utimes": Syscall(235, None, "modify"),
    "futimesat": Syscall(261, None, "modify", AT),
    "utimensat": Syscall(280, 88, "modify", AT, flags=3),
    "setxattr": Syscall(188, 5, "modify"),
    "lsetxattr": Syscall(189, 6, "modify", follows=False),
    "fsetxattr": Syscall(190, 7, "modify", OPEN_FILE),
    "removexattr": Syscall(197, 14, "modify"),
    "lremovexattr": Syscall(198, 15, "modify", follows=False),
    "fremovexattr": Syscall(199, 16, "modify", OPEN_FILE),
    "unlink": Syscall(87, None, "remove", follows=False),
    "rmdir": Syscall(84, None, "remove", follows=False),
    "unlinkat": Syscall(263, 35, "remove", AT, follows=False, flags=2),
    "rename": Syscall(82, None, "rename", follows=False),
    "renameat": Syscall(264, 38, "rename", AT, follows=False, other=ALSO_AT),
    "renameat2": Syscall(316, 276, "rename", AT, follows=False, flags=4, other=ALSO_AT),
    "link": Syscall(86, None, "link", follows=False),
    "linkat": Syscall(265, 37, "link", AT, follows=False, flags=4, other=ALSO_AT),
    # These would change files, or what a path means, in ways that the layer cannot follow.
    "mount": Syscall(165, 40, "refuse"),
    "umount2": Syscall(166, 39, "refuse"),
    "move_mount": Syscall(429, 429, "refuse"),
    "mount_setattr": Syscall(442, 442, "refuse"),
    "fsopen": Syscall(430, 430, "refuse"),
    "fspick": Syscall(433, 433, "refuse"),
    "chroot": Syscall(161, 51, "refuse"),
    "pivot_root": Syscall(155, 41, "refuse"),
    "setns": Syscall(308, 268, "refuse"),
    "swapon": Syscall(167, 224, "refuse"),
    "acct": Syscall(163, 89, "refuse"),
    "open_by_handle_at": Syscall(304, 265, "refuse"),
    "getdents": Syscall(78, None, "refuse"),
    "ioctl": Syscall(16, 29, "refuse"),
    "lseek": Syscall(8, 62),
    "mmap": Syscall(9, 222),
}
# A program that finds these missing, as on an older kernel, uses the calls above.
HIDDEN = {"io_uring_setup": 425, "openat2": 437}
FIRST_UNKNOWN = 463
_REFUSED_IOCTLS = {
    "FS_IOC_SETFLAGS": 0x40086602,
    "FS_IOC_FSSETXATTR": 0x401C5820,
    "FS_IOC_ENABLE_VERITY": 0x40806685,
    "FS_IOC_SET_ENCRYPTION_POLICY": 0x800C6613,
    "BTRFS_IOC_SNAP_CREATE": 0x50009401,
    "BTRFS_IOC_SUBVOL_CREATE": 0x5000940E,
    "BTRFS_IOC_SNAP_DESTROY": 0x5000940F,
    "BTRFS_IOC_SNAP_CREATE_V2": 0x50009417,
    "BTRFS_IOC_SUBVOL_CREATE_V2": 0x50009418,
    "BTRFS_IOC_SNAP_DESTROY_V2": 0x5000943F,
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # Offsets in `seccomp_data`.


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


_ALLOW, _TRACE = _instruction(_RETURN, 0x7FFF0000), _instruction(_RETURN, 0x7FF00000)
_HIDE = _instruction(_RETURN, 0x00050000 | errno.ENOSYS)


def _where(value: int, *instructions: bytes) -> list[bytes]:
    return [_instruction(_IF_EQUAL, value, if_false=len(instructions)), *instructions]


def _argument(index: int) -> bytes:
    """Loads its lower half."""
    return _instruction(_LOAD, _ARGUMENTS + 8 * index)


def program(machine: Machine) -> bytes:
    """The filter. Without a tracer, the kernel fails each call that it would have been handed."""
    code = [_instruction(_LOAD, _ARCHITECTURE), _instruction(_IF_EQUAL, machine.audit_name, 1)]
    code += [_HIDE, _instruction(_LOAD, _NUMBER)]
    code += [_instruction(_IF_AT_LEAST, FIRST_UNKNOWN, if_false=1), _HIDE]
    for hidden in HIDDEN.values():
        code += _where(hidden, _HIDE)
    for name, each in SYSCALLS.items():
        if (number := each.number(machine)) is not None and each.action:
            code += _where(number, *_verdict(name, each))
    return b"".join([*code, _ALLOW])


def _verdict(name: str, call: Syscall) -> list[bytes]:
    if name == "ioctl":
        refusals = [part for each in _REFUSED_IOCTLS.values() for part in _where(each, _TRACE)]
        return [_argument(1), *refusals, _ALLOW]
    if call.action == "stat" and call.flags is not None:  # This is how libc makes `fstat`.
        of_open_file = [_instruction(_IF_ANY_BIT, AT_EMPTY_PATH, if_false=1), _ALLOW]
        return [_argument(0), *_where(UNSEEN, _ALLOW), _argument(call.flags), *of_open_file, _TRACE]
    if name == "openat":
        writes = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
        only_reads = [_argument(2), _instruction(_IF_ANY_BIT, writes, if_true=1), _ALLOW]
        return [_argument(0), *_where(UNSEEN, *only_reads), _TRACE]
    return [_TRACE]
