"""The addresses of Unix sockets, which are paths."""

import errno
import os

from fakepg._sandbox.call import Call, Redirect
from fakepg._sandbox.layer import error

_UNIX = (1).to_bytes(2, "little")
_MOST_PATH_BYTES = 108


class Addresses:
    def __init__(self) -> None:
        self._folders: dict[tuple[int, int], int] = {}

    def path_in(self, call: Call) -> bytes | None:
        """For `bind` and `connect`. None if the address is no file's."""
        size = min(call.integer(2), len(_UNIX) + _MOST_PATH_BYTES)
        address = call.read(call.arguments[1], size) if size > len(_UNIX) else b""
        path = address[len(_UNIX) :].partition(b"\0")[0]
        return path if address.startswith(_UNIX) and path else None

    def redirect(self, call: Call, file: bytes, may_block: bool = False) -> Redirect:
        if len(file) >= _MOST_PATH_BYTES:
            folder, name = os.path.split(file)
            found = os.stat(folder)
            if (key := (found.st_dev, found.st_ino)) not in self._folders:
                self._folders[key] = os.open(folder, os.O_PATH)
            file = b"/proc/%d/fd/%d/%s" % (os.getpid(), self._folders[key], name)
        if len(file) >= _MOST_PATH_BYTES:
            raise error(errno.ENAMETOOLONG)
        return call.instead({1: _UNIX + file, 2: len(_UNIX + file) + 1}, may_block)
