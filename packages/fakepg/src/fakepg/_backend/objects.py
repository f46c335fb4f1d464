"""The one kind of call that the mirror rule cannot answer."""

from fakepg._compat import c10d


def refuse_in_object_call() -> None:
    """Raise if this thread is receiving a Python object, which no rank is there to send."""
    if call := c10d.object_call():
        raise RuntimeError(
            f"{call}: this rank receives an object from a rank that does not run in mirror mode. "
            "Play the source rank, or run every rank in world mode (`fakepg run`, `fakepg.spawn`)"
        )
