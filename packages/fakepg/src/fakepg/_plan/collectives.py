"""The planner's listener. It times each call, and follows which of its values are stand-ins."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch

from fakepg._backend.listeners import Call, Listener
from fakepg._compat import dispatcher
from fakepg._plan.dispatch import Accounting
from fakepg._plan.memory import COMMUNICATION
from fakepg._plan.relay import Key, Relay
from fakepg._plan.storage import Block, block_of


@contextlib.contextmanager
def _unplanned() -> Iterator[None]:
    with dispatcher.no_function_modes(), dispatcher.no_dispatch_modes():
        yield


def _blocks(*tensors: torch.Tensor) -> list[Block]:
    return [*filter(None, map(block_of, tensors))]


class Collectives(Listener):
    def __init__(self, accounting: Accounting, relay: Relay) -> None:
        self._accounting, self._relay = accounting, relay

    @_unplanned()
    def started(self, call: Call) -> None:
        # A value that is still to come from another stage may be what this call sends on.
        self._accounting.wait_for([b for b in _blocks(*call.inputs, *call.outputs) if b.on_ready])

    @_unplanned()
    def completed(self, call: Call) -> None:
        tensors = (*call.outputs, *call.inputs)
        end, blocks = self._accounting.gpu.communicate(call.signature), _blocks(*tensors)
        is_made_up = any(block.is_made_up for block in blocks)
        for block in blocks:
            block.is_made_up = is_made_up
            block.tag.mark(COMMUNICATION)
        for tensor in call.outputs if call.signature.received_bytes else ():
            if tensor.layout is torch.strided:
                self._accounting.tracked(tensor).ready = end
        if tensors and tensors[0].layout is torch.strided:
            op, block = end.cause.op, self._accounting.tracked(tensors[0])
            key = self._relay.pass_on(op, tensors[0], block.is_real and not block.is_made_up)
            if key is not None and block.is_real:
                # Weakly, or the storage would keep itself alive.
                block.on_ready = functools.partial(self._fetch, key, weakref.ref(tensors[0]))
            elif op.kind == "recv":
                block.is_made_up = True

    @_unplanned()
    def waited(self, call: Call) -> None:
        self._accounting.wait_for([*_blocks(*call.outputs or call.inputs)])

    @_unplanned()
    def _fetch(self, key: Key, into: "weakref.ref[torch.Tensor]") -> bool:
        tensor = into()
        return tensor is not None and self._relay.fetch(key, tensor)
