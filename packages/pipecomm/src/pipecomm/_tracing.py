"""A model's forward pass as a graph in which its modules are whole calls.

`torch.export` traces only the code between the modules, on a copy of the model that has no data.
The stages then call the user's own modules, so hooks, autocast, tensor parallelism and FSDP2 work
on them as they do in the whole model.
"""

import contextlib
import copy
import os
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from pipecomm import _layout, _torch
from pipecomm._calls import Call, SplitError, Template, first_line, taken_apart
from pipecomm._layout import Layout
from pipecomm._losses import added_losses
from pipecomm._recording import (
    BetweenModules,
    Needs,
    Recording,
    TraceAgain,
    active,
    keep_whole,
    put_aside,
    random_state,
    random_state_kept,
    require_constants,
    require_plain_backward,
)

ANCHOR = "<anchor>"  # In place of a parameter's name.


class Trace(NamedTuple):
    graph: fx.GraphModule
    calls: list[Call]  # A node of `CALL` has its index here.
    state: dict[str, str]  # The parameter or buffer that a placeholder stands for.
    constants: dict[str, torch.Tensor]
    result: Template
    accepts: Callable[[Sequence[int]], bool]  # Given the sizes of all inputs, in a row.


def _python_state(modules: Mapping[str, nn.Module]) -> dict[str, object]:
    """What a trace would freeze, by a description of each part."""
    python, numpy = random_state()
    state: dict[str, object] = {"draws from Python's random": python}
    state["draws from numpy.random"] = numpy and (numpy[1].tobytes(), numpy[2:])
    for prefix, module in modules.items():
        for name, value in vars(module).items():
            if isinstance(value, (int, float)):
                state[f"changes {f'{prefix}.{name}'.removeprefix('.')}"] = value
    return state


def _without_data(model: nn.Module) -> nn.Module:
    """A copy on the host, whose parameters take no memory, and none of which are tied."""
    state = [*model.parameters(), *model.buffers()]
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in state})
    for module in twin.modules():
        for name, p in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            empty = torch.empty((), dtype=p.dtype, device="cpu").expand(p.shape)
            module.register_parameter(name, nn.Parameter(empty, empty.is_floating_point()))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise SplitError(
                    f"the attribute {name!r} of {type(module).__name__} is a tensor on the meta "
                    "device, and no buffer, so nothing could give it a value. Register it as one"
                )
            if isinstance(value, torch.Tensor):
                vars(module)[name] = value.cpu()
    return twin


@contextlib.contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """A tensor that one pass leaves in an attribute must not reach the next."""
    before = [(vars(module), vars(module).copy()) for module in model.modules()]
    try:
        yield
    finally:
        for now, then in before:
            for name in [name for name, value in now.items() if isinstance(value, torch.Tensor)]:
                if name in then:
                    now[name] = then[name]
                else:
                    del now[name]


class _Flat(nn.Module):
    """The model, from tensors to tensors."""

    def __init__(
        self, model: nn.Module, opened: Collection[str], tree: _layout.Tree, kwargs: dict[str, Any]
    ) -> None:
        super().__init__()
        self.model, self.opened, self.tree, self.kwargs = model, opened, tree, kwargs
        self.anchor = nn.Parameter(torch.zeros((), device="cpu"))

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        recording: Recording = active.recording
        args, kwargs = _layout.build(self.tree, tensors)
        recording.anchor, recording.is_between_modules = self.anchor, True
        opened = {name: self.model.get_submodule(name) for name in self.opened}
        before = _python_state(opened)
        with BetweenModules(recording), added_losses() as losses, _attributes_kept(self.model):
            returned = self.model(*args, **kwargs, **self.kwargs)
        returned = recording.with_traced(returned)
        if recording.has_new_taps:
            raise TraceAgain
        if losses:
            raise SplitError(
                "a module that is cut calls add_loss, which a trace loses. Call it inside a module "
                "that is not cut, or return that loss from the model"
            )
        after = _python_state(opened)
        if changed := [what for what in before if after.get(what) != before[what]]:
            raise SplitError(
                f"a module that is cut {changed[0]}, which a trace would do only once. Do that "
                "inside a module that is not cut, or with tensors"
            )
        returned = _torch.pytree.tree_map_only(torch.SymInt, int, returned)
        recording.result, outputs, _ = taken_apart(returned)
        require_constants(recording.result, "the model returns")
        require_plain_backward(recording, outputs)
        return outputs


class Tracer:
    """Traces the modules named in `opened`. All others are called as they are."""

    def __init__(self, model: nn.Module, opened: Collection[str], kwargs: dict[str, Any]) -> None:
        self._model, self._opened, self._kwargs = _without_data(model), opened, kwargs
        for name, module in self._model.named_modules():
            if name not in opened:
                keep_whole(module, name)

    def trace(self, inputs: Layout, training: bool) -> Trace:
        """`inputs` describes (args, kwargs). Sizes stay symbolic wherever the model allows."""
        needs = Needs()
        trace = self._settled(inputs, training, needs, is_noisy=False)
        if needs.on_zeros:
            _require_same(trace, self._settled(inputs, training, needs, is_noisy=True))
        return trace

    def _settled(self, inputs: Layout, training: bool, needs: Needs, is_noisy: bool) -> Trace:
        while True:  # Each pass that is repeated has added to the needs, which are finite.
            with contextlib.suppress(TraceAgain):
                return self._trace(inputs, training, Recording(needs, is_noisy))

    def _refusal(self, error: Exception, inputs: Layout, recording: Recording) -> SplitError:
        if _torch.is_of_untraced_tensor(error):
            return put_aside(recording.leaked_by or "a module")
        names, where = {id(m): name for name, m in self._model.named_modules()}, "the model"
        for frame, number in traceback.walk_tb(error.__traceback__):
            name, path = names.get(id(frame.f_locals.get("self"))), frame.f_code.co_filename
            if name is not None and not path.startswith(os.path.dirname(torch.__file__) + os.sep):
                line = traceback.FrameSummary(path, number, "").line
                where = f"{name or 'the model'} at {os.path.basename(path)}:{number} ({line})"
        return SplitError(
            f"torch.export cannot trace the code between the modules of {where}, for the inputs "
            f"{inputs}: {first_line(error)}. Check the example. If that code depends on its data, "
            "turn off what makes it so, or move it into a module that is not cut"
        )

    def _trace(self, inputs: Layout, training: bool, recording: Recording) -> Trace:
        flat = _Flat(self._model.train(training), self._opened, inputs.tree, self._kwargs)
        active.recording = recording
        try:
            with _as_in_a_new_thread():
                tensors = [torch.empty(s.shape, dtype=s.dtype, device="cpu") for s in inputs.specs]
                fixed, auto = torch.export.Dim.STATIC, torch.export.Dim.AUTO
                sizes = tuple([auto if size > 1 else fixed for size in t.shape] for t in tensors)
                exported = torch.export.export(
                    flat, tuple(tensors), dynamic_shapes=(sizes,), strict=False
                )
        except (SplitError, TraceAgain):
            raise
        except Exception as error:
            raise self._refusal(error, inputs, recording) from error
        finally:
            del active.recording
        assert recording.result is not None
        _loosen(exported.graph_module)
        signature = exported.graph_signature
        state = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        lifted = signature.inputs_to_lifted_tensor_constants
        constants: dict[str, Any] = {node: exported.constants[key] for node, key in lifted.items()}
        inputs_seen = [
            node.meta["val"]
            for node in exported.graph.find_nodes(op="placeholder")
            if node.name in signature.user_inputs
        ]
        return Trace(
            exported.graph_module,
            recording.calls,
            {n: ANCHOR if key == "anchor" else key[len("model.") :] for n, key in state.items()},
            constants,
            recording.result,
            _torch.shape_guard([size for each in inputs_seen for size in each.shape]),
        )


def _frozen(trace: Trace) -> list[object]:
    """Every place where a trace can keep a Python value."""
    graphs = [each for each in trace.graph.modules() if isinstance(each, fx.GraphModule)]
    constants = [repr(each.tolist()) for each in trace.constants.values()]
    return [[each.code for each in graphs], constants, repr(trace.calls), repr(trace.result)]


def _require_same(on_zeros: Trace, on_noise: Trace) -> None:
    if _frozen(on_zeros) == _frozen(on_noise):
        return
    names = dict.fromkeys(call.module for call in on_zeros.calls if call.shapes is not None)
    first, *others = names
    raise SplitError(
        f"the code between the modules changes with the data of {first}"
        f"{' or of a later module that reads its data' if others else ''}, and a trace would "
        "freeze it. That module returns a number or a shape that depends on its data, or puts one "
        "aside, as in a list. Have it return a tensor of a fixed shape, or write the stages by hand"
    )


def _loosen(traced: fx.GraphModule) -> None:
    """Drop what the trace says of dtypes and strides, where the model's code does not say it."""
    aten = torch.ops.aten
    for graph in (each.graph for each in traced.modules() if isinstance(each, fx.GraphModule)):
        for node in list(graph.nodes):
            if node.target is _torch.assert_metadata:
                graph.erase_node(node)
            elif node.target is aten.view.default:
                node.target = aten.reshape.default
            elif node.target is aten.to.dtype_layout:  # As `x.to(device)` is traced.
                source = node.all_input_nodes[0].meta.get("val")
                if node.kwargs.get("dtype") == getattr(source, "dtype", None):
                    node.update_kwarg("dtype", None)


@contextlib.contextmanager
def _as_in_a_new_thread() -> Iterator[None]:
    """A trace is the same on every rank, whatever is in force around the call that needs it."""
    with (
        _torch.without_modes(),
        random_state_kept(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield
