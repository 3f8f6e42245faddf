"""Splitting the arguments and joining the results."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import fxdp
from fxdp.runtime.shards import Split
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore:fxdp could not capture")


@dataclasses.dataclass(frozen=True)
class Sample:
    values: torch.Tensor
    tag: str

    def to(self, device):
        return Sample(self.values.to(device), self.tag)


Result = collections.namedtuple("Result", "scores note")


def randn(*shapes):
    return lambda rows: tuple(torch.randn([rows if size == "rows" else size for size in shape]) for shape in shapes)


CALLS = {
    "nested": (
        lambda s, x, pair, *, gain: layers(s, x + pair[0] * pair[1]["y"]) * gain,
        lambda n: {"x": torch.randn(n, 4), "pair": (torch.randn(n, 4), {"y": torch.randn(n, 4)}), "gain": 2},
    ),
    "list of batches": (lambda s, views: layers(s, views[0] * views[1]), lambda n: ([*torch.randn(2, n, 4)],)),
    "one-row and 0-dim": (lambda s, x, shift, gain: layers(s, x + shift) * gain, randn(("rows", 4), (1, 4), ())),
    "input with gradient": (layers, lambda n: (torch.randn(n, 4, requires_grad=True),)),
    "dataclass": (lambda s, x: Sample(layers(s, x.values), x.tag), lambda n: (Sample(torch.randn(n, 4), "a"),)),
    "numbers and strings": (
        lambda s, x: {"result": Result(layers(s, x), "text"), "k": 11, "no": None},
        randn(("rows", 4)),
    ),
    "batch on another axis": (lambda s, x: torch.stack([layers(s, x), s.b(x)] * 4), randn(("rows", 4))),
    "rows of tokens": (lambda s, x: layers(s, x).flatten(0, 1), randn(("rows", 5, 4))),
    "a weight": (lambda s, x: (layers(s, x), s.b.weight), randn(("rows", 4))),
}


@pytest.mark.parametrize("name", CALLS)
def test_structures(devices, capture, name):
    forward, inputs = CALLS[name]
    assert_trains_like_one_device(model_of(forward), devices, inputs, capture=capture, rows=(7, 9, 6, 2, 1))


def test_call_without_a_tensor_runs_once(devices, capture):
    build = model_of(lambda self, count: layers(self, torch.ones(count, 4, device=self.a.weight.device)))
    assert_trains_like_one_device(build, devices, lambda rows: (rows,), capture=capture, spread=False)


def test_empty_batch(devices, capture):
    assert_trains_like_one_device(model_of(layers), devices, capture=capture, rows=(0, 6, 0))


def test_inputs_on_any_device_and_output_device(devices, capture):
    model = model_of(lambda self, x, y: layers(self, x + y))(devices[0])
    net = fxdp.parallelize(model, devices, capture=capture, output_device=devices[2])
    x, y = torch.randn(2, 7, 4)
    expected = model(x.to(devices[0]), y.to(devices[0])).to(devices[2])
    for first, second in [("cpu", "cpu"), (devices[1], devices[2]), (devices[0], "cpu"), ("cpu", devices[1])]:
        assert_same(net(x.to(first), y.to(second)), expected)


def test_dim(devices, capture):
    build = model_of(lambda self, x, gain: layers(self, x).cumsum(0) * gain[:, None])
    assert_trains_like_one_device(build, devices, randn((5, "rows", 4), ("rows",)), capture=capture, dim=1)


@pytest.mark.parametrize(
    ("rows", "shares", "least", "sizes"),
    [
        (9, [1] * 4, 1, (3, 2, 2, 2)),
        (2, [1] * 4, 1, (1, 1)),
        (10, [1, 2, 2], 1, (2, 4, 4)),
        (3, [100, 1, 1], 1, (1, 1, 1)),
        (5, [1] * 4, 2, (3, 2)),
        (3, [1] * 4, 2, (3,)),
    ],
)
def test_shard_sizes(rows, shares, least, sizes):
    assert Split.of(rows, [torch.device("cpu")] * len(shares), shares, least).sizes == sizes


def test_shares(devices, capture):
    assert_trains_like_one_device(model_of(layers), devices, capture=capture, shares=[1, 2, 3], rows=(12,))
    assert [fxdp.virtual.products[index] / fxdp.virtual.products[0] for index in range(3)] == [1, 2, 3]


def test_role_is_kept_when_a_short_batch_is_as_long_as_a_table(devices, capture):
    build = model_of(lambda self, x, table: self.a(x) @ table.T)
    assert_trains_like_one_device(build, devices, randn(("rows", 4), (5, 4)), capture=capture, rows=(1, 7, 5))


def test_in_dims_and_out_dims_with_a_recurrent_state(devices):
    build = model_of(lambda self, x, state: self.rnn(x, state), rnn=lambda _: nn.GRU(4, 4, 2, batch_first=True))
    options = {"in_dims": {"state": 1}, "out_dims": (0, 1), "capture": "auto"}
    assert_trains_like_one_device(build, devices, randn(("rows", 5, 4), (2, "rows", 4)), rows=(6, 7), **options)


def test_in_dims_whole(devices, capture):
    build = model_of(lambda self, table, x: self.a(x) @ table.T)
    inputs = randn((7, 4), ("rows", 4))
    assert_trains_like_one_device(build, devices, inputs, capture=capture, in_dims={"table": None})


def test_items_and_strings(devices):
    build = model_of(
        lambda self, clouds, names: [layers(self, c).mean(0) * len(n) for c, n in zip(clouds, names, strict=True)]
    )
    inputs = lambda rows: ([torch.randn(row + 2, 4) for row in range(rows)], ["n" * row for row in range(rows)])  # noqa: E731
    assert_trains_like_one_device(build, devices, inputs, capture="auto", rows=(7, 6, 1))


def test_functions_in_in_dims_and_out_dims(devices):
    options = {
        "in_dims": {"flat": lambda flat, sizes: flat.split([4 * size for size in sizes])},
        "out_dims": {
            "best": lambda parts: torch.stack([part.to(devices[0]) for part in parts]).amax(0),
            "total": "sum",
        },
    }
    build = model_of(lambda s, x, flat: {"best": layers(s, x).amax(0), "total": s.a(flat.view(-1, 4)).sum()})
    inputs = lambda rows: (torch.randn(rows, 4), torch.randn(rows * 4))  # noqa: E731
    assert_trains_like_one_device(build, devices, inputs, capture="auto", **options)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_packed_sequence(devices, is_sorted):
    def inputs(rows):
        lengths = torch.randint(3, 7, (rows,)).tolist()
        lengths = sorted(lengths, reverse=True) if is_sorted else lengths
        return (pack_sequence([torch.randn(length, 4) for length in lengths], enforce_sorted=is_sorted),)

    build = model_of(lambda self, packed: self.rnn(packed)[0], rnn=lambda _: nn.GRU(4, 4))
    assert_trains_like_one_device(build, devices, inputs, capture="auto")


@pytest.mark.parametrize("batch_on_cpu", [False, True])
def test_lengths_stay_on_the_cpu(devices, batch_on_cpu):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=x.size(1))[0]

    model = model_of(forward, rnn=lambda _: nn.GRU(4, 4))(devices[0])
    net = fxdp.parallelize(model, devices)
    for rows in (7, 1):
        x, lengths = torch.randn(rows, 5, 4), torch.randint(1, 6, (rows,))
        assert_same(net(x if batch_on_cpu else x.to(devices[0]), lengths), model(x.to(devices[0]), lengths))


def test_batch_encoding_in_and_model_output_with_a_cache_out(devices, capture):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt = transformers.GPT2LMHeadModel(config)

        def forward(self, encoding):
            return self.gpt(encoding.input_ids, attention_mask=encoding["attention_mask"], use_cache=True)

    def inputs(rows):
        ids = torch.randint(20, (rows, 5))
        return (transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)}),)

    assert_trains_like_one_device(
        lambda device: Reader().eval().to(device), devices, inputs, capture=capture, rows=(7, 6)
    )


@pytest.mark.parametrize(
    "views", [[*torch.randn(4, 4, 4)], [*torch.rand(5, 3, 4, 4)], [torch.ones(2, 4), torch.ones(3, 4)]]
)
def test_a_list_that_reads_both_ways_needs_in_dims_only_in_the_replica_form(views):
    model = model_of(lambda self, views: [self.a(view) for view in views])("cpu")
    assert_same(fxdp.parallelize(model, ["cpu", "cpu"])(views), model(views))
    net = fxdp.parallelize(model, ["cpu", "cpu"], capture="eager")
    with pytest.raises(fxdp.FxdpError, match=r"in_dims=\{'views': 'items'\}.*in_dims=\{'views': 0\}"):
        net(views)


def test_in_dims_that_does_not_fit_the_argument():
    net = fxdp.parallelize(model_of(lambda self, x, state: x)("cpu"), ["cpu", "cpu"], in_dims={"state": 1})
    with pytest.raises(fxdp.FxdpError, match=r"in_dims gives 1 for state, but it has shape \[6, 2\]"):
        net(torch.ones(6, 4), torch.ones(6, 2))


@pytest.mark.parametrize(
    "statistic",
    [lambda x: x @ x.T, lambda x: x.sum(0), lambda x: (x > 0).sum(), lambda x: f"{len(x)} rows"],
    ids=["pairs", "sum", "count", "text"],
)
def test_shards_that_cannot_be_joined_name_the_output_and_the_option(devices, statistic):
    net = fxdp.parallelize(model_of(lambda self, x: {"extra": statistic(x)})(devices[0]), devices, capture="eager")
    with pytest.raises(fxdp.FxdpError, match=r"output\['extra'\].*out_dims=\{'extra': "):
        net(torch.rand(7, 4))


def test_a_scalar_from_a_replica_is_averaged_by_shard_size_with_one_warning(devices):
    build = model_of(lambda self, x: {"loss": layers(self, x).square().mean()})
    with pytest.warns(fxdp.FxdpWarning, match=r"output\['loss'\].*out_dims") as caught:
        assert_trains_like_one_device(build, devices, capture="eager")
    assert len(caught) == 1
    assert caught[0].filename.endswith("parity.py")


def test_batch_size_comes_from_the_signatures_first_tensor(devices, capture):
    inputs = lambda rows: {"table": torch.randn(5, 4), "x": torch.randn(rows, 4)}  # noqa: E731
    assert_trains_like_one_device(model_of(lambda s, x, table: s.a(x) @ table.T), devices, inputs, capture=capture)


def attention(batch_first):
    def forward(self, x, mask=None, padding=None):
        return self.attend(x, x, x, attn_mask=mask, key_padding_mask=padding, need_weights=False)[0]

    return model_of(forward, attend=lambda _: nn.MultiheadAttention(4, 2, batch_first=batch_first))


def test_attention_mask_as_long_as_the_batch(devices):
    assert_trains_like_one_device(attention(True), devices, randn(("rows", 7, 4), (7, 7)))


def test_padding_mask_beside_sequence_first_inputs(devices, capture):
    inputs = lambda rows: {"x": torch.randn(5, rows, 4), "padding": torch.randn(rows, 5)}  # noqa: E731
    assert_trains_like_one_device(attention(False), devices, inputs, capture=capture, dim=1)


def test_float_output_beside_a_tensor_left_on_the_cpu(devices):
    model = model_of(lambda self, x: (layers(self, x * self.masks[0]), self.b.bias.sum().item()))("cpu")
    model.masks, x = [torch.rand(4)], torch.randn(7, 4)
    out, number = model(x)
    assert_same(fxdp.parallelize(model, devices)(x), (out.to(devices[0]), number))
