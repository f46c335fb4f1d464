"""What LSTM, GRU and the CTC loss use on a GPU without cuDNN."""

from typing import Any

import torch
from torch import Tensor

from fakepg._device.kernels.table import replaces

Maybe = Tensor | None


def _biased(gates: Tensor, bias: Maybe) -> Tensor:
    return gates if bias is None else gates + bias


@replaces("_thnn_fused_lstm_cell")
def lstm(
    of_x: Tensor, of_h: Tensor, cell: Tensor, x_bias: Maybe = None, h_bias: Maybe = None
) -> Any:
    i, f, g, o = (_biased(of_h, h_bias) + _biased(of_x, x_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


@replaces("_thnn_fused_lstm_cell_backward_impl")
def lstm_backward(
    of_h: Maybe, of_cell: Maybe, before: Tensor, after: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Maybe, Maybe, Maybe]:
    if of_h is None and of_cell is None:
        return None, None, None
    (i, f, g, o), squashed = gates.chunk(4, 1), after.tanh()
    of_h = torch.zeros_like(after) if of_h is None else of_h
    total = _biased(of_h * o * (1 - squashed**2), of_cell)
    parts = (total * g * i * (1 - i), total * before * f * (1 - f), total * i * (1 - g**2))
    of_gates = torch.cat([*parts, of_h * squashed * o * (1 - o)], 1)
    return of_gates, total * f, of_gates.sum(0) if has_bias else None


@replaces("_thnn_fused_gru_cell")
def gru(of_x: Tensor, of_h: Tensor, h: Tensor, x_bias: Maybe = None, h_bias: Maybe = None) -> Any:
    xr, xz, xn = _biased(of_x, x_bias).chunk(3, 1)
    hr, hz, hn = _biased(of_h, h_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return (h - n) * z + n, torch.cat([r, z, n, h, hn], 1)


@replaces("_thnn_fused_gru_cell_backward")
def gru_backward(gradient: Tensor, saved: Tensor, has_bias: bool) -> tuple[Maybe, ...]:
    r, z, n, h, hn = saved.chunk(5, 1)
    of_n = gradient * (1 - z) * (1 - n**2)
    of_r, of_z = of_n * hn * r * (1 - r), gradient * (h - n) * z * (1 - z)
    gates = (torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1))
    return (*gates, gradient * z, *(each.sum(0) if has_bias else None for each in gates))


@replaces("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor")
@replaces("_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor")
def has_vendor_ctc_loss(*args: object) -> bool:
    return False
