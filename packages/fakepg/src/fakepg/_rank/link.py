"""Pickled messages between a rank and its launcher, over a pair of sockets that have no name."""

import contextlib
import pickle
import socket
import struct
from typing import Any

from fakepg._compat import linux

_LENGTH = struct.Struct("Q")


class Link:
    """A rank's end blocks. The launcher's does not, so that no rank can stall it."""

    def __init__(self, descriptor: int, blocking: bool) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(blocking)
        self.unsent = bytearray()
        self.open = True
        self._received = bytearray()

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += _LENGTH.pack(len(data))
        self.unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                while self.unsent:
                    del self.unsent[: self.socket.send(self.unsent, linux.NO_SIGPIPE)]
        except ConnectionError:  # The other end has gone, and its exit is reported elsewhere.
            self.unsent.clear()

    def receive(self) -> list[tuple[Any, ...]] | None:
        """The messages that one read completes, or None if there was nothing to read."""
        try:
            data = self.socket.recv(2**16)
        except BlockingIOError:
            return None
        except ConnectionError:
            data = b""
        if not data:
            self.open = False
            return None
        self._received += data
        messages = []
        while len(self._received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            messages.append(pickle.loads(self._received[_LENGTH.size : end]))
            del self._received[:end]
        return messages
