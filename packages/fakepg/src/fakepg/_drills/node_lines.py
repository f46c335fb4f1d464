"""Names the lines that may have caused a fault that has shown on two nodes. It judges nothing."""

import os
import re
from collections.abc import Iterator

from fakepg._drills.bench import Trial
from fakepg._drills.logbook import Logbook
from fakepg._model import Evidence, Finding, Frame

_MOST_LINES = 3
_RANK = r"[\w.]*local_?rank"
_HARMLESS = re.compile(
    rf"""(device\w*|cuda|\.to)["']?[(=:,][^()]*?{_RANK}  # It picks a GPU.
    |%\s*[\w.]*device_count | ^[^=]*local_?(rank|world)[^=]*=(?!=).*  # It is given its right name.
    |^(if|elif|assert|print|def|return)\b.* | \#.*""",
    re.IGNORECASE | re.VERBOSE,
)
_COMPUTES = re.compile(
    rf"""[-+*/%[]\s*{_RANK} | {_RANK}\s*[-+*/%] | \brank\s*=(?!=).*{_RANK}
    |(sampler|batches|data|loader|shard|seed).*{_RANK} | local_world_size | device_count\(""",
    re.IGNORECASE | re.VERBOSE,
)


def uses_one_node(code: str) -> bool:
    """Whether a line computes with a rank or a count that is one node's."""
    return bool(_COMPUTES.search(_HARMLESS.sub("", code)))


def uses_of_one_node(two: Trial) -> list[Evidence]:
    lines = dict.fromkeys(line for book in two.books.values() for line in book.reached_from)
    found = [each for each in lines if uses_one_node(each.code)]
    return [Evidence("one node's number at", stack=(each,)) for each in found[:_MOST_LINES]]


def decisions(cause: Finding, one: Trial, two: Trial) -> Iterator[Evidence]:
    """The tests that have let a rank reach the finding's lines, which it does not on one node."""
    for rank in (each for each in cause.ranks if each in one.books and each in two.books):
        for line in (line for row in cause.evidence for line in row.stack[:1]):
            if test := _test_before(line, two.books[rank], one.books[rank]):
                yield Evidence("decided at", stack=(test,))


def missing_files(failure: Finding, one: Trial) -> Iterator[Evidence]:
    """Where another rank writes the file that an error names, for this one to read."""
    message = " ".join(row.about for row in failure.evidence)
    for ours in (one.books[rank] for rank in failure.ranks if rank in one.books):
        for theirs in one.books.values():
            for path in sorted(ours.read_files - ours.written_files.keys()):
                stack = theirs.written_files.get(path)
                if stack and os.path.basename(path) in message:
                    if test := _test_before(stack[0], theirs, ours):
                        yield Evidence("decided at", stack=(test,))
                    yield Evidence("written on the first node at", stack=stack)
                    return


def _test_before(line: Frame, taken: Logbook, not_taken: Logbook) -> Frame | None:
    """The last line that both have run on the way to one that only the first has."""
    before: Frame | None = None if line in not_taken.reached_from else line
    while before and before not in not_taken.reached_from:
        before = taken.reached_from.get(before)
    return before
