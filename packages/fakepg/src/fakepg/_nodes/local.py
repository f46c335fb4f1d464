"""The folders that each node has for itself."""

import os
from collections.abc import Mapping, Sequence

from fakepg._nodes import hosts

VARIABLE = "FAKEPG_NODE_LOCAL"
_USUAL = ("/tmp", "/dev/shm")


class LocalFolders:
    def __init__(self, table: Mapping[str, bool]) -> None:
        """`table` says of some folders whether they are local. The innermost decides for a path."""
        self.table = dict(sorted(table.items(), key=lambda row: -len(row[0])))
        self._rows = [(f"{folder}/", is_local) for folder, is_local in self.table.items()]

    @classmethod
    def of_job(cls, chosen: Sequence[str]) -> "LocalFolders":
        """A project or a home that lies in /tmp stands for one on a shared disk."""
        import sysconfig  # The tracer needs neither.

        from fakepg._compat import packages

        table = dict.fromkeys(map(os.path.realpath, _USUAL), True)
        for usual in [*table]:
            for shared in map(os.path.realpath, (os.getcwd(), os.path.expanduser("~"))):
                if f"{shared}/".startswith(f"{usual}/"):
                    top = shared[len(usual) :].split("/")[:2]
                    table[usual + "/".join(top)] = False
        table |= dict.fromkeys(map(os.path.realpath, chosen), True)
        libraries = (sysconfig.get_path("stdlib"), *packages.folders())
        return cls(table | dict.fromkeys(map(os.path.realpath, libraries), False))

    @classmethod
    def inherited(cls) -> "LocalFolders":
        rows = filter(None, os.environ.get(VARIABLE, "").split("\n"))
        return cls({row[1:]: row[0] == "+" for row in rows})

    def variables(self) -> dict[str, str]:
        rows = (("+" if is_local else "-") + folder for folder, is_local in self.table.items())
        return {VARIABLE: "\n".join(rows)}

    def includes(self, path: str) -> bool:
        """`path` is absolute, and has no link in it."""
        path += "/"
        return next((is_local for start, is_local in self._rows if path.startswith(start)), False)

    def qualified(self, path: str) -> str:
        """A name for one of this process's files that no other node's file has."""
        node = hosts.current()
        return f"{hosts.name_of(node)}:{path}" if node is not None and self.includes(path) else path
