"""`bump major|minor|patch|X.Y.Z` sets the version. `check TAG` compares a tag with it."""

import re
import sys
from pathlib import Path

FILE = Path(__file__).parents[1] / "VERSION"
_PARTS = ("major", "minor", "patch")
_FORM = re.compile(r"(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)(?:rc([1-9][0-9]*))?")


def _order(version: str) -> tuple[int, int, int, float]:
    if not (found := _FORM.fullmatch(version)):
        raise ValueError(f"expected major, minor, patch, 1.2.3 or 1.2.3rc1, got {version!r}")
    return int(found[1]), int(found[2]), int(found[3]), float(found[4] or "inf")


def following(old: str, wanted: str) -> str:
    if wanted in _PARTS:
        *numbers, candidate = _order(old)
        at = _PARTS.index(wanted)
        # What follows a release candidate is its release.
        numbers[at] += candidate == float("inf") or any(numbers[at + 1 :])
        wanted = ".".join(map(str, [*numbers[: at + 1], 0, 0][:3]))
    if _order(wanted) <= _order(old):
        raise ValueError(f"expected a version after {old}, got {wanted}")
    return wanted


def main(words: list[str]) -> None:
    old = FILE.read_text().strip()
    match words:
        case ["bump", wanted]:
            FILE.write_text(f"{(new := following(old, wanted))}\n")
            print(f"{old} -> {new}. Commit VERSION, and then push the tag v{new}")
        case ["check", tag]:
            if tag != f"v{old}":
                raise ValueError(f"the tag is {tag!r}, and VERSION says {old}. Tag it v{old}")
        case _:
            raise ValueError(__doc__)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ValueError as error:
        sys.exit(str(error))
