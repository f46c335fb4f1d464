"""Stands in for the packages flash-attn 2 and 3, whether or not they are installed."""

import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import math
import re
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fakepg._shapes import costs

_library = torch.library.Library("fakepg", "FRAGMENT")
_SHARED = "Tensor query, Tensor key, Tensor value, str kernel, float density"
_library.define(f"fused_attention({_SHARED}) -> (Tensor, Tensor)")
_library.define(f"fused_attention_backward(Tensor gradient, {_SHARED}) -> (Tensor, Tensor, Tensor)")


def _forward(query: Tensor, key: Tensor, value: Tensor, kernel: str, density: float) -> Any:
    batch, heads, length, _ = query.shape
    output = query.new_ones(batch, length, heads, value.shape[-1]).transpose(1, 2)
    return output, query.new_ones(batch, heads, length, dtype=torch.float32)


def _backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Any:
    return tuple(map(torch.ones_like, (query, key, value)))


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.settings = inputs[3:]


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> Any:
    backward = torch.ops.fakepg.fused_attention_backward
    return *backward(gradient, *ctx.saved_tensors[:3], *ctx.settings), None, None


_library.impl("fused_attention", _forward, "CompositeExplicitAutograd")
_library.impl("fused_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_autograd(
    "fakepg::fused_attention", _differentiate, setup_context=_keep, lib=_library
)


def _attend(kernel: str, q: Tensor, k: Tensor, v: Tensor, density: float) -> Tensor:
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    output: Tensor = torch.ops.fakepg.fused_attention(*heads_first, kernel, density)[0]
    return output.transpose(1, 2)


def _functions(kernel: str) -> dict[str, Any]:
    """transformers reads their signatures, to learn which settings they take."""

    def flash_attn_func(
        q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: Any = None,
        causal: bool = False, window_size: Any = (-1, -1), softcap: float = 0.0, **_: object,
    ) -> Tensor:  # fmt: skip
        window = None if window_size[0] < 0 else window_size[0]
        return _attend(kernel, q, k, v, costs.density(q.shape[1], k.shape[1], causal, window))

    def flash_attn_varlen_func(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: Any = None,
        causal: bool = False, window_size: Any = (-1, -1), softcap: float = 0.0, **_: object,
    ) -> Tensor:  # fmt: skip
        """Every sequence counts as the longest."""
        window, keys = None if window_size[0] < 0 else window_size[0], max(int(max_seqlen_k), 1)
        density = costs.density(int(max_seqlen_q), keys, causal, window) * keys / len(k)
        return _attend(kernel, q[None], k[None], v[None], density)[0]

    def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        q, k, v = qkv.unbind(-3)
        return flash_attn_func(q, k, v, *args, **kwargs)

    def flash_attn_with_kvcache(*args: object, **kwargs: object) -> None:
        raise NotImplementedError("flash_attn_with_kvcache needs a GPU and real tensors")

    found = (flash_attn_func, flash_attn_varlen_func, flash_attn_qkvpacked_func)
    return {each.__name__: each for each in (*found, flash_attn_with_kvcache)}


def index_first_axis(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor[indices]


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Any = None) -> Any:
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    ends = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, ends, int(lengths.max()), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(math.prod((batch, seqlen)), *hidden_states.shape[1:])
    return torch.unflatten(padded.index_put_((indices,), hidden_states), 0, (batch, seqlen))


_MODULES: dict[str, Any] = {
    "flash_attn": {**_functions("flash2"), "__version__": "2.8.3"},
    "flash_attn.flash_attn_interface": _functions("flash2"),
    "flash_attn.bert_padding": {f.__name__: f for f in (index_first_axis, unpad_input, pad_input)},
    "flash_attn_interface": _functions("flash3"),
}
_DISTRIBUTIONS = {
    "flash_attn": ("flash_attn", "2.8.3"),
    "flash_attn_3": ("flash_attn_interface", "3.0.0"),
}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        module, version = _DISTRIBUTIONS[name]
        self._files = {"METADATA": f"Name: {name}\nVersion: {version}\n", "top_level.txt": module}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _MODULES:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name == "flash_attn")

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        asked = (getattr(context, "name", None) or "").replace("-", "_")
        return (_Distribution(name) for name in _DISTRIBUTIONS if asked in ("", name))


def is_named_in(texts: Iterable[bytes]) -> bool:
    """A library that only looks for these packages must not find them, or it would use them."""
    return any(re.search(rb"flash_attn|flash_attention_[23]", each) for each in texts)


@functools.cache
def install() -> None:
    sys.meta_path.insert(0, _Finder())
