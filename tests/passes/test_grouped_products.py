"""A mixture of experts that sorts its rows by expert is spread, and replayed."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import fxdp
from fxdp.runtime.ops.grouped import grouped_product, groups_of_rows
from tests.support.costs import change_costs
from tests.support.parity import assert_same, assert_trains_like_one_device, model_of

ENDS = {"even": [8, 16, 24], "empty groups": [0, 24, 24], "ragged": [1, 10, 24], "rows left over": [3, 3, 17]}


@pytest.fixture(autouse=True)
def few_rows_pay(monkeypatch):
    change_costs(monkeypatch.setattr, rows_per_matrix=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("ends", ENDS)
def test_the_product_and_its_gradients(graph_devices, ends, is_transposed, dtype):
    def by_rows(x, matrices, groups):
        return (x[:, None] @ matrices[groups.clamp(max=2)])[:, 0]

    home, found = graph_devices[0], []
    groups = groups_of_rows(torch.tensor(ENDS[ends], dtype=torch.int32, device=home), 24)
    x, weight = (torch.randn(shape, device=home, dtype=dtype, requires_grad=True) for shape in [(24, 16), (3, 16, 16)])
    for product in (grouped_product, by_rows):
        result = product(x, weight.mT if is_transposed else weight, groups)[: ENDS[ends][-1]]
        of_x, of_weight = torch.autograd.grad(result.sin().sum(), [x, weight])
        found.append([result, of_x[: len(result)], of_weight])
    assert_same(*found, tolerance=1e-4 if dtype == torch.float32 else 0.1)


def test_second_derivatives():
    groups = groups_of_rows(torch.tensor([1, 1, 6]), 7)
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(7, 2), (3, 2, 3)]]
    assert torch.autograd.gradcheck(lambda *given: grouped_product(*given, groups), operands)
    assert torch.autograd.gradgradcheck(lambda *given: grouped_product(*given, groups), operands)


def routed(self, x):
    experts, order = x[:, 0].gt(0).long().sort(stable=True)
    offsets = (experts[:, None] <= torch.arange(2, device=x.device)).sum(0, dtype=torch.int32)
    return F.grouped_mm(x[order].repeat(1, 4).bfloat16(), self.matrices.bfloat16(), offs=offsets)[
        order.argsort()
    ].float()


def test_torchs_own_function(graph_devices):
    build = model_of(routed, matrices=lambda _: nn.Parameter(torch.randn(2, 16, 16)))
    net = assert_trains_like_one_device(build, graph_devices, rows=(9,) * 3, tolerance=0.03)
    assert fxdp.report(net).spread == 1


def test_mixtral_is_one_replay_each_way(graph_devices):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MixtralConfig(**sizes, **heads, initializer_range=0.3, use_cache=False)

    def call(net, model, tokens):
        return net(input_ids=tokens, labels=tokens).loss

    net = assert_trains_like_one_device(
        lambda device: hf.MixtralForCausalLM(config).to(device),
        graph_devices,
        lambda rows: (torch.randint(32, (rows, 5)),),
        call=call,
        rows=(6,) * 4,
        tolerance=1e-3,
    )
    assert fxdp.report(net).spread > 0.99
    assert fxdp.report(net).graph_replays == 3 * 2
