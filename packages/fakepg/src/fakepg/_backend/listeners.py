"""The way from either backend to whatever listens to its calls."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fakepg._backend import sites
from fakepg._compat import c10d, cuda
from fakepg._model import Recording, Run, Spool
from fakepg._model.op import KINDS, REDUCE_OPS, ROOTED, Group, Op, Shapes, dtype_name


@dataclasses.dataclass(eq=False, slots=True)
class Signature:
    """All that is known of a call, apart from its tensors. It is made on the calling thread.

    A backend passes the same object when a call repeats, so it hashes by identity, cheaply.
    """

    kind: int
    group: int
    dtypes: tuple[torch.dtype, ...]
    input_shapes: Shapes
    output_shapes: Shapes
    sent_bytes: int
    received_bytes: int
    input_splits: tuple[int, ...]
    output_splits: tuple[int, ...]
    peer: int
    reduce_op: int
    tag: int
    site: sites.Site = dataclasses.field(default_factory=sites.current)

    def op(self) -> Op:
        group, rank, _ = _members[self.group]
        if group.description == "default_pg" and (mesh_dim := c10d.default_group_mesh_dim()):
            group = _as_mesh_dim(group, mesh_dim)
        kind = KINDS[self.kind]
        other = group.ranks[self.peer] if self.peer >= 0 else None
        return Op(
            kind=kind,
            rank=rank,
            group=group,
            dtypes=tuple(map(dtype_name, self.dtypes)),
            input_shapes=self.input_shapes,
            output_shapes=self.output_shapes,
            sent_bytes=self.sent_bytes,
            received_bytes=self.received_bytes,
            input_splits=self.input_splits,
            output_splits=self.output_splits,
            root=other if kind in ROOTED else None,
            peer=None if kind in ROOTED else other,
            reduce_op=REDUCE_OPS[self.reduce_op] if self.reduce_op >= 0 else None,
            tag=self.tag,
            stack=self.site.stack,
            phase=self.site.phase,
        )


class Call(NamedTuple):
    number: int
    """It grows with each call of this process."""
    signature: Signature
    inputs: tuple[torch.Tensor, ...]
    outputs: tuple[torch.Tensor, ...]


class Listener:
    """Sees the calls that start while it listens. Only one for a device without memory writes.

    An event that no listener overrides costs nothing. A call is not made to keep its tensors alive,
    so after its start it may lack those that the caller has dropped.
    """

    def started(self, call: Call) -> None:
        """The call has passed its checks, and nothing has been written."""

    def completed(self, call: Call) -> None:
        """Its outputs hold the result, which the caller has yet to see. It is on any thread."""

    def waited(self, call: Call) -> None:
        """This thread's wait for it has returned. That may never happen, or happen again."""


class Recorder(Listener):
    def __init__(self) -> None:
        self.spool = Spool()

    def started(self, call: Call) -> None:
        self.spool.add(call.signature)


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Record the calls that any thread makes on any fakepg group inside the block."""
    with listening(recorder := Recorder()):
        yield Recording(Run(recorder.spool))


Tell = Callable[[Call], None] | None

events: tuple[Tell, Tell, Tell] = (None, None, None)
"""For each method of `Listener`, all that override it as one function."""
numbers = itertools.count(1)

_listeners: list[Listener] = []
_cores: list[Callable[[Tell, Tell, Tell], None]] = []
_members: list[tuple[Group, int, bool]] = []
_member_numbers: dict[tuple[Group, int, bool], int] = {}
_lock = threading.RLock()


def register_group(
    name: str, description: str, rank: int, ranks: Sequence[int], is_nccl: bool = False
) -> int:
    """The number by which calls refer to a backend of this group, and to this process's rank."""
    is_dim = description.startswith("mesh_") and description != "mesh_default"
    mesh_dim = description.removeprefix("mesh_") if is_dim else None
    member = (Group(name, description, mesh_dim, tuple(ranks)), ranks[rank], is_nccl)
    with _lock:
        if member not in _member_numbers:
            _member_numbers[member] = len(_members)
            _members.append(member)
        return _member_numbers[member]


def backend_of(number: int) -> tuple[Group, bool]:
    """Its group, and whether it follows NCCL's rules."""
    return _members[number][::2]


@functools.lru_cache(maxsize=16)
def _as_mesh_dim(group: Group, mesh_dim: str) -> Group:
    return dataclasses.replace(group, mesh_dim=mesh_dim)


def on_change(set_listeners: Callable[[Tell, Tell, Tell], None]) -> None:
    """Keep the core's copy of `events` up to date."""
    with _lock:
        _cores.append(set_listeners)
        _publish()


@contextlib.contextmanager
def listening(new: Listener) -> Iterator[None]:
    with _lock:
        _listeners.append(new)
        _publish()
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(new)
            _publish()


def _publish() -> None:
    global events
    events = (_as_one("started"), _as_one("completed"), _as_one("waited"))
    for set_listeners in _cores:
        set_listeners(*events)


def _as_one(event: str) -> Tell:
    # The backends follow only a call whose start they have told.
    idle = None if event == "started" else getattr(Listener, event)
    methods = [
        getattr(each, event) for each in _listeners if getattr(type(each), event) is not idle
    ]

    @cuda.skipped_by_dynamo  # A compiled function may make a call outside of its graphs.
    def tell_all(call: Call) -> None:
        for method in methods:
            method(call)

    return tell_all if methods else None
