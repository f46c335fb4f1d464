"""Advice about calls that a library has made, which the user cannot edit."""

from collections.abc import Sequence

from fakepg._backend import sites
from fakepg._rank.snapshot import Pending

_GIVEN = {
    "dtype": "a batch, a model or a logged value of another dtype",
    "size": "a batch of another shape, a model of another size, or a list of another length",
    "splits": "a batch of another shape",
}


def maker(calls: Sequence[Pending]) -> str | None:
    """The package that made all of these calls. Of several, the one that the user's code called."""
    if not calls or not all(call.context.inner for call in calls):
        return None
    packages = [sites.package_of(file) for file, _, _ in calls[0].context.inner]
    others = [each for each in packages if each not in (None, "torch")]
    return others[-1] if others else "torch"


def about_mismatch(package: str, field: str) -> str:
    return (
        f"{package} makes these calls for you, and takes their {field} from what it is given, "
        "perhaps in an earlier step. Look for what differs between ranks or between steps: "
        f"{_GIVEN.get(field, 'a setting or an argument')}."
    )


def about_order(package: str) -> str:
    return (
        f"A call here is one that {package} makes for you. Every rank must run the line that leads "
        "to it at the same point, with the same settings and the same number of batches."
    )
