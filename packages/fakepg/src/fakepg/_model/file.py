"""The format of a recording: gzipped lines of JSON. docs/recordings.md is its specification."""

import contextlib
import gzip
import json
import os
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from fakepg._model.op import KINDS, REDUCE_OPS, Frame, Group, Op
from fakepg._model.ranks import runs

FORMAT = "fakepg-recording"
VERSION = 1
SLOTS = 4096
"""How many groups, stacks and calls a file may have defined at once, of each."""
MOST_LINE_BYTES = 2**28
MOST_GROUP_RANKS = 2**24
MOST_RANKS_IN_ALL = 2**26
"""In the different groups of a file. A few bytes can describe millions."""

T = TypeVar("T")


class RecordingError(ValueError):
    """A file is not a whole recording that this version of fakepg can read."""


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def compress(lines: Iterable[bytes]) -> bytes:
    """One gzip member. Members joined end to end are a gzip file too."""
    return gzip.compress(b"".join(lines), compresslevel=1, mtime=0)


def define_group(slot: int, group: Group) -> bytes:
    return encode(
        {
            "group": slot,
            "name": group.name,
            "description": group.description,
            "mesh_dim": group.mesh_dim,
            "ranks": [(run.start, run.stop, run.step) for run in runs(group.ranks)],
        }
    )


def define_stack(slot: int, stack: tuple[Frame, ...]) -> bytes:
    return encode({"stack": slot, "frames": [(f.file, f.line, f.function, f.code) for f in stack]})


def define_call(slot: int, op: Op, group: int, stack: int) -> bytes:
    fields = {
        name: value for name in _CALL_FIELDS if (value := getattr(op, name)) not in (None, ())
    }
    return encode({"call": slot, "in": group, "at": stack, **fields})


def write(
    path: Path, job: dict[str, Any], body: Iterable[bytes], calls: int, findings: dict[str, Any]
) -> None:
    """Write a recording whole, or leave what was at `path`. `body` is already compressed."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(f"cannot save a recording over {path}, which is not a regular file")
    partial = path.with_name(f".fakepg-{secrets.token_hex(6)}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(compress([encode({"format": FORMAT, "version": VERSION, "job": job})]))
            file.writelines(body)
            file.write(
                compress([encode({"end": calls, **{k: v for k, v in findings.items() if v}})])
            )
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class Reader:
    """Reads a recording's lines one at a time, and trusts none of them."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._name = name
        self._lines = gzip.GzipFile(fileobj=file, mode="rb")
        try:
            header = json.loads(self._lines.readline(2**16))
        except EOFError:
            raise self._cut() from None
        except (gzip.BadGzipFile, zlib.error, ValueError, RecursionError):
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise RecordingError(
                f"{name} is not a fakepg recording. Make one with `fakepg mirror --out FILE`"
            )
        if header.get("version") != VERSION:
            raise RecordingError(
                f"{name} is a recording of format version {header.get('version')!r}, and this "
                f"fakepg reads version {VERSION}. Upgrade fakepg"
            )
        job = header.get("job")
        if not isinstance(job, dict):
            raise self._damaged("its header has no job")
        self.job: dict[str, Any] = job
        self.findings: dict[str, Any] = {}  # The last line, once the body has been read.

    def body(self) -> Iterator[bytes]:
        """The lines between the header and the end, which must be there and count the calls."""
        calls = 0
        try:
            while line := self._lines.readline(MOST_LINE_BYTES):
                if not line.endswith(b"\n"):
                    raise self._damaged("a line has no end")
                if line.startswith(b"{") and b'"end"' in line[:8]:
                    self.findings = json.loads(line)
                    if self.findings.get("end") != calls or self._lines.read(1):
                        raise self._damaged("its last line does not match its calls")
                    return
                calls += not line.startswith(b"{")
                yield line
        except EOFError:
            pass
        except (
            gzip.BadGzipFile,
            zlib.error,
            json.JSONDecodeError,
            UnicodeError,
            RecursionError,
        ) as error:
            raise self._damaged(str(error)) from None
        raise self._cut()

    def _cut(self) -> RecordingError:
        return RecordingError(f"{self._name} is cut short. Copy it again, or record again")

    def _damaged(self, how: str) -> RecordingError:
        return damaged(self._name, how)


def damaged(name: str, how: str) -> RecordingError:
    return RecordingError(f"{name} is damaged: {how}. Copy it again, or record again")


def decode(lines: Iterable[bytes], name: str) -> Iterator[Op]:
    """The calls of a body. A call that repeats gives the same object again."""
    groups: dict[int, Group] = {}
    stacks: dict[int, tuple[Frame, ...]] = {}
    calls: dict[int, Op] = {}
    members = _Members()
    for number, line in enumerate(lines, start=2):
        try:
            if not line.startswith(b"{"):
                yield calls[int(line)]
                continue
            entry = json.loads(line)
            if "call" in entry:
                fields = {n: read(entry[n]) for n, read in _CALL_FIELDS.items() if n in entry}
                op = Op(group=groups[entry["in"]], stack=stacks[entry["at"]], **fields)
                calls[_slot(entry["call"])] = op
            elif "group" in entry:
                groups[_slot(entry["group"])] = _group(entry, members)
            else:
                stacks[_slot(entry["stack"])] = _tuple_of(_frame)(entry["frames"])
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            what = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise damaged(name, f"line {number}: {what}") from None


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a count, got {value!r}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text, got {value!r}")
    return value


def _slot(value: Any) -> int:
    if _count(value) >= SLOTS:
        raise ValueError(f"expected a slot below {SLOTS}, got {value}")
    return int(value)


def _one_of(choices: tuple[str, ...]) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, got {value!r}")
        return str(value)

    return read


def _tuple_of(read: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    def read_all(values: Any) -> tuple[T, ...]:
        if not isinstance(values, list):
            raise ValueError(f"expected a list, got {values!r}")
        return tuple(map(read, values))

    return read_all


def _frame(values: Any) -> Frame:
    file, line, function, code = values
    return Frame(_text(file), _count(line), _text(function), _text(code))


class _Members(dict[tuple[range, ...], tuple[int, ...]]):
    """Every rank of a world defines the same groups, so their ranks are listed once."""

    _total = 0

    def __missing__(self, spans: tuple[range, ...]) -> tuple[int, ...]:
        if not 1 <= (size := sum(map(len, spans))) <= MOST_GROUP_RANKS:
            raise ValueError(f"expected a group of 1 to {MOST_GROUP_RANKS} ranks")
        self._total += size
        if self._total > MOST_RANKS_IN_ALL:
            raise ValueError(f"its groups have more than {MOST_RANKS_IN_ALL:,} ranks in all")
        self[spans] = tuple(rank for span in spans for rank in span)
        return self[spans]


def _group(entry: dict[str, Any], members: _Members) -> Group:
    ranks = members[tuple(range(*run) for run in entry["ranks"])]
    mesh_dim = None if entry["mesh_dim"] is None else _text(entry["mesh_dim"])
    return Group(_text(entry["name"]), _text(entry["description"]), mesh_dim, ranks)


_CALL_FIELDS: dict[str, Callable[[Any], Any]] = {
    "kind": _one_of(KINDS),
    "rank": _count,
    "dtypes": _tuple_of(_text),
    "input_shapes": _tuple_of(_tuple_of(_count)),
    "output_shapes": _tuple_of(_tuple_of(_count)),
    "sent_bytes": _count,
    "received_bytes": _count,
    "input_splits": _tuple_of(_count),
    "output_splits": _tuple_of(_count),
    "root": _count,
    "peer": _count,
    "reduce_op": _one_of(REDUCE_OPS),
    "tag": _count,
    "phase": _text,
}
