"""The fused recurrent cells that ``nn.LSTM`` and ``nn.GRU`` ask of an accelerator, and the CPU lacks.

They are built from differentiable operators, so the workspace that each returns for backward is empty.
"""

from torch import Tensor


def lstm_cell(
    x_gates: Tensor, h_gates: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, forget, candidate, emit = (_biased(x_gates, x_bias) + _biased(h_gates, h_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(
    x_gates: Tensor, h_gates: Tensor, hidden: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_update, x_candidate = _biased(x_gates, x_bias).chunk(3, 1)
    h_reset, h_update, h_candidate = _biased(h_gates, h_bias).chunk(3, 1)
    candidate = (x_candidate + (x_reset + h_reset).sigmoid() * h_candidate).tanh()
    return candidate + (x_update + h_update).sigmoid() * (hidden - candidate), hidden.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
