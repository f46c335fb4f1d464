"""Finds the user's branches by which a rank can leave a loop that the others are still in."""

import ast
import linecache
from collections.abc import Iterator, Sequence

from fakepg._backend import sites
from fakepg._model import Frame
from fakepg._rank.snapshot import Stack

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EXITS = ("exit", "quit", "sys.exit", "os._exit", "SystemExit")


def around(stack: Stack, leaver_was_at: Stack, leaver_is_at: Stack = ()) -> list[Frame]:
    """The conditions that end those loops around `stack` which another rank has left."""
    found = []
    for frame in stack:
        if sites.owner(frame.file) != "user":
            continue
        source = linecache.getlines(frame.file)
        for loop in _loops_around(frame.line, source):
            if not _is_in(leaver_was_at, frame.file, loop) or _is_in(
                leaver_is_at, frame.file, loop
            ):
                continue
            for line in _conditions(loop.body, None, breaks_leave=True):
                found.append(Frame(frame.file, line, frame.function, source[line - 1].strip()))
    return list(dict.fromkeys(found))


def _is_in(stack: Stack, file: str, loop: ast.stmt) -> bool:
    return any(frame.file == file and _spans(loop, frame.line) for frame in stack)


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _loops_around(line: int, source: Sequence[str]) -> list[ast.For | ast.While]:
    """Only those of the line's own function, innermost first."""
    try:
        tree = ast.parse("".join(source))
    except (SyntaxError, ValueError):
        return []
    loops: list[ast.For | ast.While] = []
    for node in ast.walk(tree):  # Outer nodes come first.
        if isinstance(node, _SCOPES) and _spans(node, line):
            loops.clear()
        elif isinstance(node, _LOOPS) and _spans(node, line):
            loops.insert(0, node)
    return loops


def _conditions(
    nodes: Sequence[ast.AST], condition: int | None, breaks_leave: bool
) -> Iterator[int]:
    """The line of the innermost `if` around each exit."""
    for node in nodes:
        if isinstance(node, _SCOPES):
            continue
        is_exit = isinstance(node, ast.Call) and ast.unparse(node.func) in _EXITS
        if (
            is_exit
            or isinstance(node, ast.Return)
            or (isinstance(node, ast.Break) and breaks_leave)
        ):
            if condition is not None:
                yield condition
            continue
        yield from _conditions(
            list(ast.iter_child_nodes(node)),
            node.lineno if isinstance(node, ast.If) else condition,
            breaks_leave and not isinstance(node, _LOOPS),
        )
