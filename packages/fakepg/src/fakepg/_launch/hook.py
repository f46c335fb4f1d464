"""Runs in each process of a command, at the end of `import torch`."""

import contextlib
import functools
import os
import sys
from typing import Any

from fakepg._backend import registration
from fakepg._compat import cpython, internals
from fakepg._compat.patching import Patch, apply
from fakepg._device import switch
from fakepg._launch import capture, unseen
from fakepg._launch.attached import AttachedMember
from fakepg._launch.order import Order
from fakepg._rank import life
from fakepg._sandbox import uploads


def install() -> None:
    if (order := Order.inherited()) is None:
        return
    if notes := os.environ.get(uploads.VARIABLE):
        uploads.block(notes)
    cpython.keep_for_ever(stack := contextlib.ExitStack())
    if order.purpose == "watch":
        apply(unseen.patches(order), stack)
        return
    registration.register()
    if order.purpose == "capture":
        apply(capture.begin(order), stack)
        stack.enter_context(switch.running(order.config))
        return
    cpython.keep_sockets_in(order.folder)
    nodes = Patch(*internals.LAUNCH_AGENT, _warning_of_nodes, "It would wait", is_lazy=True)
    apply([*unseen.patches(order), nodes], stack)
    life.begin(AttachedMember(order.config, order.address), switch.running(order.config), (), stack)


def _warning_of_nodes(real: Any) -> Any:
    @functools.wraps(real)
    def launch_agent(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.min_nodes > 1:
            print(
                f"fakepg: this torchrun waits until the command has started {config.min_nodes} "
                f"of them. `fakepg run --nnodes {config.min_nodes}` plays every node at once",
                file=sys.stderr,
            )
        return real(config, *args, **kwargs)

    return launch_agent
