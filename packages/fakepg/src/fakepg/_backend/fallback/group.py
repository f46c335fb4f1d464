"""Mirror mode's process group in pure Python. Each method builds the `Arguments` for `_run`."""

# torch's overloads are one method each here.
# mypy: disable-error-code="override,assignment"

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fakepg._backend import BACKEND, listeners, sites
from fakepg._backend.fallback.rule import Arguments, Side, answer, check
from fakepg._backend.options import Options, open_forbidding_blocks
from fakepg._compat import c10d
from fakepg._model.op import KINDS, REDUCE_OPS

Tensors = Sequence[Tensor]


_interned = functools.lru_cache(maxsize=256)(listeners.Signature)


class PythonWork(c10d.PrivateWorkMethods):
    def __init__(self, results: list[Tensor], sequence_number: int, source: int = -1) -> None:
        super().__init__()
        self._results = results
        self._source = source
        self.sequence_number = sequence_number
        self.after_wait: list[Callable[[], None]] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        for tell in self.after_wait:
            tell()
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        devices = list({tensor.device for tensor in self._results} - {c10d.CPU})
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=[*devices])
        future.set_result(self._results)
        return future

    def source_rank(self) -> int:
        if self._source < 0:
            raise RuntimeError("only a completed receive has a source rank")
        return self._source


def _only(kind: str, entries: Any) -> Any:
    """The one entry of a list. A group's methods also take the tensor itself."""
    if isinstance(entries, Tensor):
        return entries
    if len(entries) != 1:
        Arguments(kind).refuse(f"expected a list of one, got {len(entries)}")
    return entries[0]


def _whole(kind: str, tensors: Tensors | Tensor) -> Side:
    return Side("whole", [_only(kind, tensors)])


def _listed(kind: str, lists: Any) -> Side:
    return Side("listed", lists if lists and isinstance(lists[0], Tensor) else _only(kind, lists))


def _pairs(kind: str, inputs: Tensors, outputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(inputs) != len(outputs):
        Arguments(kind).refuse(
            f"expected {len(inputs)} outputs, one for each input, got {len(outputs)}"
        )
    return list(zip(inputs, outputs, strict=True))


def _reduction(opts: Any) -> Any:
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return op if hasattr(op, "op") else dist.ReduceOp(op)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _bytes(tensor: Tensor) -> int:
    return c10d.sparse_bytes(tensor) if tensor.is_sparse else tensor.nbytes


class PythonGroup(c10d.PrivateBackendMethods):
    """Its own backend too, since torch cannot call a backend that is written in Python."""

    sequence_number = 0

    def __init__(
        self, store: dist.Store, rank: int, ranks: Sequence[int], options: Options, nccl_rules: bool
    ) -> None:
        c10d.PrivateBackendMethods.__init__(self, store, rank, len(ranks))
        self.options = Options(options.error_on_collective, options.reductions)
        self.supports_coalescing = nccl_rules
        self._ranks = ranks
        self._name = self._description = self._closed_by = ""
        self._batch: list[PythonWork] | None = None
        self._observed_as = -1

    def _run(self, call: Arguments) -> PythonWork:
        rank, size = self.rank(), self.size()
        collective = call.kind not in ("send", "recv")
        if self._closed_by:
            call.refuse(f"the group has been {self._closed_by}. Make a new one")
        if collective and open_forbidding_blocks:
            call.refuse("called inside fakepg.forbid_collectives()")
        if collective and self.options.error_on_collective:
            call.refuse("called with error_on_collective=True")
        check(call, rank, size)
        if any(given is None for given, _ in call.transfers):
            c10d.refuse_in_object_call()
        started, completed, waited = listeners.events
        if started:
            started(seen := self._describe(call))

        answer(call, rank, size, reduces=self.options.reductions == "mirror")
        self.sequence_number += collective
        held = [out or (None if call.kind == "gather" else given) for given, out in call.transfers]
        results = [tensor for side in held if side for tensor in side.tensors]
        source = (rank + 1) % size if call.peer is None else call.peer
        work = PythonWork(results, self.sequence_number, source if call.kind == "recv" else -1)
        if completed:
            completed(seen)
        if waited:
            work.after_wait.append(functools.partial(waited, seen))
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _describe(self, call: Arguments) -> listeners.Call:
        if self._observed_as < 0:
            self._observed_as = listeners.register_group(
                self._name, self._description, self.rank(), self._ranks
            )
        inputs = [given for given, _ in call.transfers if given]
        outputs = [output for _, output in call.transfers if output]
        sent = [tensor for side in inputs for tensor in side.tensors]
        received = [tensor for side in outputs for tensor in side.tensors]
        signature = _interned(
            kind=KINDS.index(call.kind),
            group=self._observed_as,
            site=sites.current(),
            dtypes=tuple(side.tensors[0].dtype for side in inputs or outputs),
            input_shapes=tuple(tuple(tensor.shape) for tensor in sent),
            output_shapes=tuple(tuple(tensor.shape) for tensor in received),
            sent_bytes=sum(map(_bytes, sent)),
            received_bytes=sum(map(_bytes, received)),
            input_splits=tuple(inputs[0].splits) if inputs else (),
            output_splits=tuple(outputs[0].splits) if outputs else (),
            peer=-1 if call.peer is None else call.peer,
            reduce_op=REDUCE_OPS.index(call.reduce_op) if call.reduce_op else -1,
            tag=call.tag,
        )
        return listeners.Call(next(listeners.numbers), signature, tuple(sent), tuple(received))

    def _list_on_root(self, kind: str, lists: Any, root: int) -> Side | None:
        if self.rank() == root:
            return _listed(kind, lists)
        if lists and len(lists[0]) and 0 <= root < self.size():
            Arguments(kind).refuse(
                f"expected a list of tensors only on the root, rank {root}, "
                f"got one on rank {self.rank()}"
            )
        return None

    def broadcast(self, tensors: Any, opts: Any = None) -> PythonWork:
        side, root = _whole("broadcast", tensors), _root(opts)
        transfer = (side, None) if self.rank() == root else (None, side)
        return self._run(Arguments("broadcast", [transfer], root))

    def allreduce(self, tensors: Any, opts: Any = None) -> PythonWork:
        return self.allreduce_coalesced([_only("all_reduce", tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> PythonWork:
        sides = [Side("whole", [tensor]) for tensor in tensors]
        return self._run(Arguments("all_reduce", [(s, s) for s in sides], None, _reduction(opts)))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> PythonWork:
        side, root = _whole("reduce", tensors), _root(opts)
        reduction = _reduction(opts if hasattr(opts, "reduceOp") else op)
        transfer = (side, side if self.rank() == root else None)
        return self._run(Arguments("reduce", [transfer], root, reduction))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> PythonWork:
        kind = "all_gather"
        return self._run(Arguments(kind, [(_whole(kind, inputs), _listed(kind, outputs))]))

    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = None) -> PythonWork:
        by_rank = [_pairs("all_gather", inputs, of_rank) for of_rank in outputs]
        transfers = [
            (Side("whole", [tensor]), Side("listed", [pairs[i][1] for pairs in by_rank]))
            for i, tensor in enumerate(inputs)
        ]
        return self._run(Arguments("all_gather", transfers))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> PythonWork:
        return self.all_gather_single_coalesced([output], [input])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> PythonWork:
        pairs = _pairs("all_gather", inputs, outputs)
        transfers = [(Side("whole", [given]), Side("packed", [out])) for given, out in pairs]
        return self._run(Arguments("all_gather", transfers))

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> PythonWork:
        root = _root(opts)
        transfer = (_whole("gather", inputs), self._list_on_root("gather", outputs, root))
        return self._run(Arguments("gather", [transfer], root))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> PythonWork:
        root = _root(opts)
        packed = Side("packed", [output]) if self.rank() == root else None
        return self._run(Arguments("gather", [(Side("whole", [input]), packed)], root))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> PythonWork:
        root = _root(opts)
        transfer = (self._list_on_root("scatter", inputs, root), _whole("scatter", outputs))
        return self._run(Arguments("scatter", [transfer], root))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> PythonWork:
        kind = "reduce_scatter"
        transfer = (_listed(kind, inputs), _whole(kind, outputs))
        return self._run(Arguments(kind, [transfer], None, _reduction(opts)))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> PythonWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> PythonWork:
        pairs = _pairs("reduce_scatter", inputs, outputs)
        transfers = [(Side("packed", [given]), Side("whole", [out])) for given, out in pairs]
        return self._run(Arguments("reduce_scatter", transfers, None, _reduction(opts)))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> PythonWork:
        return self._run(
            Arguments("all_to_all", [(Side("listed", inputs), Side("listed", outputs))])
        )

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: Any, input_splits: Any, opts: Any = None
    ) -> PythonWork:
        given = Side("packed", [input], [*map(int, input_splits)])
        taken = Side("packed", [output], [*map(int, output_splits)])
        return self._run(Arguments("all_to_all", [(given, taken)]))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> PythonWork:
        return self._run(Arguments("send", [(_whole("send", tensors), None)], dstRank, tag=tag))

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> PythonWork:
        return self._run(Arguments("recv", [(None, _whole("recv", tensors))], srcRank, tag=tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> PythonWork:
        return self.recv(tensors, None, tag)

    def barrier(self, opts: Any = None, timeout: Any = None) -> PythonWork:
        return self._run(Arguments("barrier"))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier()

    # The names of the same calls before torch 2.13.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> PythonWork:
        parts, self._batch = self._batch, None
        if parts is None:
            raise RuntimeError(
                "end of coalescing without a start. Arguments _start_coalescing first"
            )
        work = PythonWork([each for part in parts for each in part.result()], self.sequence_number)
        work.after_wait = [tell for part in parts for tell in part.after_wait]
        return work

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "PythonGroup | None":
        ranks = list(ranks) if c10d.SPLITS_KEEP_ORDER else sorted(ranks)
        if not ranks or len(set(ranks)) != len(ranks):
            raise RuntimeError(f"split_group: expected one or more distinct ranks, got {ranks}")
        if wrong := [rank for rank in ranks if not 0 <= rank < self.size()]:
            last = self.size() - 1
            raise RuntimeError(f"split_group: expected ranks from 0 to {last}, got {wrong[0]}")
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        store = dist.PrefixStore(f"{name}/", self.get_group_store())
        own, members = ranks.index(self.rank()), [self._ranks[rank] for rank in ranks]
        group = PythonGroup(store, own, members, self.options, self.supports_coalescing)
        group.setGroupName(name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def abort(self) -> None:
        self._closed_by = "aborted"

    def shutdown(self) -> None:
        self._closed_by = "destroyed"

    # torch's C++ looks these up by name.
    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
