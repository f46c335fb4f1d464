"""The text of a script and of what it names. A choice that must come before it runs needs that."""

import ast
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from fakepg._rank.script import Script

_MOST_FILES = 300


def texts(script: Script) -> Iterator[bytes]:
    """Its arguments, the settings files that they name, its source and the modules beside it."""
    yield from map(os.fsencode, script.arguments)
    for path in (Path(word.partition("=")[2] or word) for word in script.arguments):
        if path.suffix in (".json", ".yaml", ".yml", ".toml") and path.is_file():
            yield path.read_bytes()
    yield from _sources(script)


def _sources(script: Script) -> Iterator[bytes]:
    """Of the script and the modules beside it that it imports, without comments and docstrings."""
    folder = Path.cwd() if script.is_module else Path(script.target).resolve().parent
    path = [str(folder), *sys.path]
    left = _files_of(script.target, path) if script.is_module else [Path(script.target)]
    seen: set[Path] = set()
    while left and len(seen) < _MOST_FILES:
        if (file := left.pop()) in seen:
            continue
        seen.add(file)
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value = ast.Constant("")  # A docstring asks for nothing.
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                left += [each for name in names for each in _files_of(name, [str(folder)])]
        yield ast.unparse(tree).encode(errors="replace")


def _files_of(module: str, path: list[str]) -> list[Path]:
    """The files of a top-level module or package, found without importing it."""
    top = module.partition(".")[0]
    if not top or top in ("torch", "fakepg") or (spec := PathFinder.find_spec(top, path)) is None:
        return []
    folders = spec.submodule_search_locations or []
    files = [file for folder in folders for file in Path(folder).rglob("*.py")]
    return files or [Path(spec.origin or "")]
