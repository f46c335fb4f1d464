"""Attention and its backward, for tensors of [batch, head, position, feature]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fakepg._compat.cuda import aten

_FUSED = "_scaled_dot_product_flash_attention_for_cpu"


@dataclass(frozen=True)
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    dropout: float
    seed: int
    bias: Tensor | None = None
    window: tuple[int | None, int | None] = (None, None)
    """How far a query sees to its left and to its right, in keys."""
    ends_align: bool = False
    """Whether the last query is at the last key, and not the first at the first."""

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and each query's logsumexp."""
        if self._fits_cpu_kernel():
            is_causal, mask = self._for_cpu_kernel()
            output, lse = aten(_FUSED)(
                *self._inputs(), 0.0, is_causal, attn_mask=mask, scale=self.scale
            )
            return output, lse.float()
        scores = self._scores()
        lse = scores.logsumexp(-1)
        weights = self._dropped(_probabilities(scores, lse))
        return (weights @ self._repeated(self.value)).to(self.query.dtype), lse

    def backward(
        self, gradient: Tensor, output: Tensor, lse: Tensor, of_bias: bool = False
    ) -> list[Tensor]:
        """Of the query, the key and the value, and perhaps of the bias."""
        if self._fits_cpu_kernel() and not of_bias:
            is_causal, mask = self._for_cpu_kernel()
            saved = (*self._inputs(), output, lse, 0.0, is_causal)
            return [*aten(f"{_FUSED}_backward")(gradient, *saved, attn_mask=mask, scale=self.scale)]
        gradient, weights = gradient.float(), _probabilities(self._scores(), lse)
        of_weights = self._dropped(gradient @ self._repeated(self.value).mT)
        of_scores = weights * (of_weights - (gradient * output).sum(-1, keepdim=True))
        results = [
            of_scores @ self._repeated(self.key) * self._scale(),
            self._summed(of_scores.mT @ self.query.float() * self._scale()),
            self._summed(self._dropped(weights).mT @ gradient),
        ]
        return [each.to(self.query.dtype) for each in results + [of_scores] * of_bias]

    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def _fits_cpu_kernel(self) -> bool:
        is_empty = not (self.query.numel() and self.key.numel())
        return not (self.dropout or is_empty) and self.query.shape[-1] == self.value.shape[-1]

    def _shift(self) -> int:
        return self.key.shape[2] - self.query.shape[2] if self.ends_align else 0

    def _for_cpu_kernel(self) -> tuple[bool, Tensor | None]:
        if self.window == (None, 0) and not self._shift() and self.bias is None:
            return True, None
        return False, self._mask()

    def _mask(self) -> Tensor | None:
        left, right = self.window
        if left is None and right is None:
            return self.bias
        rows, columns = (torch.arange(x.shape[2], device="cpu") for x in (self.query, self.key))
        ahead = columns - rows[:, None] - self._shift()
        hidden = ahead > (math.inf if right is None else right)
        hidden |= -ahead > (math.inf if left is None else left)
        bias = self.query.new_zeros(()) if self.bias is None else self.bias
        return bias.masked_fill(hidden, -math.inf)

    def _scale(self) -> float:
        return float(self.query.shape[-1] ** -0.5 if self.scale is None else self.scale)

    def _scores(self) -> Tensor:
        scores: Tensor = self.query.float() @ self._repeated(self.key).mT * self._scale()
        return scores if (mask := self._mask()) is None else scores + mask

    def _repeated(self, x: Tensor) -> Tensor:
        """With a head for each of the query's."""
        groups = self.query.shape[1] // x.shape[1]
        return x.float().repeat_interleave(groups, 1) if groups > 1 else x.float()

    def _summed(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self.key.shape[1], -1)).sum(2)

    def _dropped(self, x: Tensor) -> Tensor:
        """The same entries each time, so that backward need keep only the seed."""
        if not self.dropout:
            return x
        kept = 1 - self.dropout
        generator = torch.Generator("cpu").manual_seed(self.seed)
        return x * x.new_empty(x.shape).bernoulli_(kept, generator=generator).div_(kept or 1)


def _probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    """A query that sees no key gets zeros."""
    return scores.sub_(lse.nan_to_num(math.nan, neginf=0)[..., None]).exp_()
