"""Reduces the gradients of replicated parameters, and guards the optimizer against the others."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from disttypes import _torch
from disttypes._autograd import collectives, ledger
from disttypes._autograd.ledger import LOCAL, MIXED, UNKNOWN, WHOLE, Account
from disttypes._interop import digests, experts, fsdp, modules, patching
from disttypes._spec import SUM, Axes, Axis, Spec
from disttypes._tensor import callers, first_use, meshes, numbers
from disttypes._tensor.meshes import ranks_of
from disttypes._tensor.typed import Typed, retyped, spec_of

# Those that were given to `leave_to_ddp`.
DDPS: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
# Those that were given to `reduce_gradients`. A weak reference to a parameter would stop its swap.
_REDUCED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def accounts_of(parameters: Iterable[torch.Tensor]) -> list[Account | None]:
    """The account of each parameter that has a type, also where FSDP has replaced it."""
    managers = fsdp.managers()
    return [
        fsdp.account_of(managers.get(id(each)))
        or (ledger.of(each) if isinstance(each, Typed) and each._type.replicated() else None)
        for each in parameters
    ]


def _named_accounts(
    module: nn.Module, find: Callable[[Iterable[torch.Tensor]], list[Account | None]] = accounts_of
) -> dict[str, Account]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
    named = {name: p for name, p in module.named_parameters() if p.requires_grad}
    found = zip(named, find(named.values()), strict=True)
    return {name: account for name, account in found if account is not None}


def _axes_to_reduce(account: Account) -> Axes:
    return tuple(a for a in account.spec.replicated() if account.entries[a.key].ddp is None)


def reduce_gradients(module: nn.Module) -> None:
    """Sum each replicated parameter's gradient, over every axis on which it met rank-local data.

    Every rank of a parameter's mesh must call it. A rank that has no gradient for such a parameter
    adds zeros. Gradients that are whole already are left alone.
    """
    typed = _named_accounts(module)
    accounts = typed | _named_accounts(module, experts.accounts_of)
    first_use.run_deferred()  # A module of DTensors may never give a type to a tensor.
    _REDUCED.add(module)
    for averaged in fsdp.averages_over(module.parameters()):
        for name, account in accounts.items():
            for axis in _axes_to_reduce(account):
                group, may_sum = account.group(axis), name in typed or account.kind(axis) == LOCAL
                if may_sum and group.size() > 1 and ranks_of(group) <= averaged:
                    raise RuntimeError(
                        f"the gradient of parameter {name!r} would be summed over {axis.name!r}, "
                        "where FSDP averages those of the module's other parameters. Give this one "
                        "to fully_shard too, or call set_gradient_divide_factor(1) on every FSDP "
                        "module and average the loss"
                    )
    _reduce(accounts, callers.users_line())


def complete(parameter: torch.Tensor) -> None:
    """Reduce one parameter's gradient, for code that is about to add another gradient to it.

    This is `__complete_gradient__`, which pipecomm calls on each copy of a tied parameter. One
    stage's gradient may be whole and another's partial, and their sum would then be neither.
    """
    if account := accounts_of([parameter])[0]:
        _reduce({f"tied, of shape {list(parameter.shape)}": account}, None)


def _reduce(accounts: dict[str, Account], where: str | None) -> None:
    by_axes: dict[tuple[str, ...], dict[str, Account]] = {}
    for name, account in accounts.items():
        require_reduced_by_fsdp(account, f"parameter {name!r}")
        if axes := _axes_to_reduce(account):
            by_axes.setdefault(tuple(axis.key for axis in axes), {})[name] = account
    due = [each for named in by_axes.values() for each in _agree_on_due(named)]
    earlier = [account.reduced_at for named in by_axes.values() for account in named.values()]
    if where and not due and any(earlier):
        raise RuntimeError(
            f"these gradients were reduced already, by {next(filter(None, earlier))}, and there "
            "has been no backward pass since. Remove one of the two calls"
        )
    gradients, terms = [], []
    for account, axes in due:
        counts_once = [axis for axis in axes if account.kind(axis) == WHOLE]
        gradient = account.gradient(fill=True)
        assert gradient is not None
        if any(account.group(axis).rank() for axis in counts_once):
            gradient.zero_()
        sent = gradient.to(account.device()).detach()
        gradients.append(gradient)
        groups = tuple(account.group(axis) for axis in axes)
        terms.append(retyped(sent, Spec(axes, (SUM,) * len(axes)), groups))
    totals = collectives.reduce_all(terms, None, False)
    for (account, _), gradient, total in zip(due, gradients, totals, strict=True):
        gradient.copy_(total)
        for axis in _axes_to_reduce(account):
            account.entries[axis.key].held = WHOLE
        account.reduced_at = where
        account.changed()


def _agree_on_due(named: dict[str, Account]) -> list[tuple[Account, Axes]]:
    """Ranks may have taken different branches, so they first count what each has."""
    first = next(iter(named.values()))
    axes, kinds = _axes_to_reduce(first), (LOCAL, WHOLE, MIXED, UNKNOWN)
    found = []
    for axis in axes:
        held = [account.kind(axis) for account in named.values()]
        counts = torch.tensor([[each == kind for kind in kinds] for each in held]).int()
        group = first.group(axis)
        dist.all_reduce(counts := counts.to(first.device()), group=group)
        counts[:, 1] %= group.size()  # A gradient is whole on all ranks of an axis, or on none.
        found.append(counts)
    verdicts = torch.stack(found, 1)
    # A rank with no gradient must learn of the axes on which ranks elsewhere on the mesh have one.
    for axis in axes if axes[1:] else ():
        dist.all_reduce(verdicts, op=dist.ReduceOp.MAX, group=first.group(axis))
    due = []
    for (name, account), rows in zip(named.items(), verdicts.tolist(), strict=True):
        for axis, (_, whole, mixed, unknown) in zip(axes, rows, strict=True):
            if mixed or unknown:
                raise _not_ready(account, axis, f"parameter {name!r}", MIXED if mixed else UNKNOWN)
            if whole:
                raise RuntimeError(
                    f"the gradient of parameter {name!r} is whole on {whole} of "
                    f"{account.group(axis).size()} ranks only{account.spec.over(axis)}. Every rank "
                    "must use a replicated parameter in the same replicated operations"
                )
        if local := tuple(axis for axis, row in zip(axes, rows, strict=True) if row[0]):
            due.append((account, local))
    return due


def leave_to_ddp(ddp: DistributedDataParallel) -> None:
    """Take the gradients that `ddp` has averaged to be replicated, on the axes that it covers."""
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"expected a DistributedDataParallel, got {type(ddp).__name__}. Wrap the module first"
        )
    averaged, entries = ranks_of(ddp.process_group), []
    for name, account in _named_accounts(ddp.module).items():
        if name in ddp.parameters_to_ignore:
            continue
        axes = account.spec.replicated()
        if not (covered := [axis for axis in axes if ranks_of(account.group(axis)) <= averaged]):
            raise ValueError(
                f"parameter {name!r} is replicated over {meshes.describe(account.group(axes[0]))}, "
                "and this DDP averages over other ranks. Call disttypes.reduce_gradients instead"
            )
        entries += [account.entries[axis.key] for axis in covered]
    for entry in entries:
        entry.ddp = weakref.ref(ddp)
    DDPS.add(ddp)


def _not_ready(account: Account, axis: Axis, which: str, kind: str) -> RuntimeError:
    entry, over = account.entries[axis.key], account.spec.over(axis)
    used = f"{entry.where or 'a line on another rank'} used it with rank-local data or a number"
    if entry.ddp is not None:
        problem = "has not been averaged by DDP. Run the last backward pass outside of no_sync()"
    elif kind == LOCAL:
        problem = (
            f"has not been reduced{over}: {used}, so each rank has one term of a sum. Call "
            "disttypes.reduce_gradients(module) after backward, or disttypes.leave_to_ddp(ddp) "
            "once. If that operand is the same on every rank, wrap it in ReplicatedTensor instead, "
            "or declare the number with disttypes.same_numbers"
        )
    elif kind == MIXED:
        problem = (
            f"is part whole and part rank-local{over}: {used}, and another line did not. Use the "
            "parameter's to_local() there, whose backward sums"
        )
    else:
        problem = (
            f"may differ by rank{over}: it was assigned, or came through a custom "
            "autograd.Function. Give such a function the parameter's to_local(), or assign a typed "
            "tensor to .grad"
        )
    return RuntimeError(f"the gradient of replicated {which} {problem}")


def require_reduced_by_fsdp(account: Account, which: str) -> None:
    if isinstance(account, fsdp.ShardAccount) and account.is_waiting():
        raise RuntimeError(
            f"the gradient of replicated {which} has not been reduced by FSDP. Call "
            "set_requires_gradient_sync(True) before the last backward pass"
        )


def require_whole(account: Account, which: str) -> None:
    require_reduced_by_fsdp(account, which)
    for axis in account.spec.replicated():
        if (kind := account.kind(axis)) is not None and kind != WHOLE:
            raise _not_ready(account, axis, which, kind)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """Refuse the whole step before it changes anything."""
    if torch.compiler.is_dynamo_compiling():
        return None
    typed: list[tuple[Account, str]] = []
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    accounts = iter(accounts_of(parameters))
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if (account := next(accounts)) is None:
                continue
            names = group.get("param_names")
            name = names[index] if names else getattr(account, "name", None)
            which = f"parameter {name!r}" if name else f"parameter of shape {list(parameter.shape)}"
            typed.append((account, which))
            if isinstance(parameter, Typed):
                _adopt_state(optimizer.state.get(parameter, {}), parameter, which)
    numbers.stepping.add(threading.get_ident())

    is_compared = digests.is_due(optimizer)
    is_ours = bool(typed) or (is_compared and _is_any_reduced(parameters))

    def check(loss: object = None) -> object:
        for account, which in typed:
            require_whole(account, which)
        if is_compared:
            experts.require_one_divisor(parameters)
        if is_compared and is_ours:
            others = zip(experts.accounts_of(parameters), parameters, strict=True)
            named = [(a, f"DTensor of shape {list(each.shape)}") for a, each in others if a]
            digests.require_equal([*typed, *named])
        return loss

    closure = kwargs.get("closure", args[1] if args[1:] else None)
    if not is_ours or not callable(closure):
        return check()
    # A closure makes the gradients later.
    if "closure" in kwargs:
        return args, {**kwargs, "closure": lambda: check(closure())}
    return (args[0], lambda: check(closure()), *args[2:]), kwargs


def _is_any_reduced(parameters: list[torch.Tensor]) -> bool:
    """DTensors that this package has nothing to do with are left to their owner."""
    reduced = {id(each) for module in _REDUCED for each in module.parameters()}
    return any(id(each) in reduced for each in parameters)


def _adopt_state(state: dict[str, Any], parameter: Typed, which: str) -> None:
    """State that was loaded, or filled with a number, lacks the type of its parameter."""
    for key, value in state.items():
        is_tensor = type(value) is torch.Tensor or isinstance(value, Typed)
        if is_tensor and not spec_of(value).implies(parameter._type) and value.dim():
            state[key] = modules.adopted(value, parameter, f"the optimizer's {key!r} for {which}")


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    patching.when_imported(  # Under FSDP2, a parameter is a DTensor.
        _torch.DTENSOR_MODULE,
        lambda module: setattr(module.DTensor, "__complete_gradient__", complete),
    )
