"""Models that cannot be captured whole give one device's result with no option set, and their parts are spread."""

import copy
import functools
import math
import pickle
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import virtual
from tests.support.costs import SPREAD_ALL, change_costs, use_gpu_costs
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, labelled, layers, model_of

pytestmark = pytest.mark.filterwarnings("error::fxdp.FxdpWarning")

trains = functools.partial(assert_trains_like_one_device, capture="auto")


def opened(forward):
    """``forward`` behind a branch on the data."""

    def checked(self, x, *args, **kwargs):
        if x.isnan().any():
            raise ValueError("NaN")
        return forward(self, x, *args, **kwargs)

    return checked


def islands_of(net):
    return [row.location for row in fxdp.report(net).rows if row.done.startswith("an island")]


def buffer(name, value):
    return {f"has_{name}": lambda model: model.register_buffer(name, value.clone())}


# --- The user's Python runs once, on the whole batch ---


def predictions(self, x):
    self.seen.extend((out := layers(self, x)).argmax(1).tolist())
    return out


def queue(self, x):
    query = F.normalize(self.a(x), dim=1)
    out, self.queue = query @ self.queue.T, torch.cat([query.detach(), self.queue])[:24]
    return out


def initialises_itself(self, x):
    if self.ready.item() == 0:
        self.a.bias.data.copy_(-x.mean(0))
        self.ready.fill_(1)
    return layers(self, x)


def histogram(self, x):
    np.add.at(self.seen, (out := layers(self, x)).argmax(1).cpu().numpy(), 1)
    return out


def mixup(self, x):
    share = np.random.beta(2, 2)
    return layers(self, share * x + (1 - share) * x.roll(1, 0)), share


def grad_cam(self, x):
    (hidden := self.a(x)).register_hook(lambda grad: setattr(self, "seen", grad))
    return self.b(hidden)


def binarized(self, x):
    real = self.b.weight.data.clone()
    self.b.weight.data.sign_()
    out = layers(self, x)
    self.b.weight.data.copy_(real)
    return out


def rounds_after_use(self, x):
    hidden = self.squash(x)
    out = self.b(hidden)
    hidden.data.round_()
    return out


def new_layer(self, x):
    self.a = nn.Linear(4, 4).to(x.device)
    return layers(self, x)


EFFECTS = {
    "a list of predictions": (predictions, {"seen": lambda _: []}),
    "a queue": (opened(queue), buffer("queue", torch.ones(24, 4))),
    "initialising from the batch": (initialises_itself, buffer("ready", torch.tensor(0))),
    "a NumPy histogram": (histogram, {"seen": lambda _: np.zeros(3)}),
    "mixup": (mixup, {}),
    "a tensor hook": (grad_cam, {}),
    "a summed loss": (opened(lambda self, x: layers(self, x).square().sum()), {}),
    "centring": (opened(lambda self, x: self.b((h := self.a(x)) - h.mean(0))), {}),
    "layerdrop": (lambda self, x: self.b(self.a(x) if random.random() < 0.5 else x), {}),
    "weight noise": (opened(lambda self, x: F.linear(x, self.a.weight + torch.randn_like(self.a.weight))), {}),
    "a weight that is restored after its use": (opened(binarized), {}),
    "a result that is edited after its use": (
        opened(rounds_after_use),
        {"squash": lambda _: nn.Sequential(nn.Linear(4, 4), nn.Tanh())},
    ),
    "a layer that is replaced": (opened(new_layer), {}),
    "a call of forward": (opened(lambda self, x: self.b.forward(self.a.forward(x))), {}),
    "a plain list": (opened(lambda self, x: self.path[1](self.path[0](x))), {"path": lambda m: [m.a, m.b]}),
    "a closure": (opened(lambda self, x: self.head(x)), {"head": lambda m: lambda x: layers(m, x)}),
    "a compiled child": (opened(layers), {"a": lambda m: torch.compile(m.a, backend="eager")}),
}


def reseed(model, step):
    random.seed(step)
    np.random.seed(step)


def seen(model):
    value = getattr(model, "seen", None)
    return value.tolist() if isinstance(value, np.ndarray) else copy.copy(value)


@pytest.mark.parametrize("name", EFFECTS)
def test_plain_python_between_islands(devices, name):
    forward, members = EFFECTS[name]
    net = trains(model_of(forward, **members), devices, between=reseed, observe=seen)
    assert fxdp.report(net).form == "islands"


@pytest.fixture
def everything_pays(monkeypatch):
    change_costs(monkeypatch.setattr, **SPREAD_ALL)


@pytest.mark.parametrize("name", ["a weight that is restored after its use", "a result that is edited after its use"])
def test_edits_through_data_reach_cuda_graphs(graph_devices, everything_pays, name):
    forward, members = EFFECTS[name]
    assert fxdp.report(trains(model_of(forward, **members), graph_devices, rows=(6,) * 4)).graph_replays


def test_a_dict_argument_is_the_callers_own(devices):
    def forward(self, x, batch):
        batch["features"] = self.a(x)
        return self.b(batch["features"])

    def inputs(rows):
        return torch.randn(rows, 4), {"mask": torch.ones(rows)}

    trains(model_of(opened(forward)), devices, inputs, call=lambda net, _, x, batch: (net(x, batch), batch))


def test_a_gradient_at_a_returned_activation(devices):
    def call(net, model, x):
        hidden, out = net(x)
        return torch.autograd.grad(out.square().sum(), hidden, create_graph=True)

    trains(model_of(opened(lambda self, x: (h := self.a(x), self.b(h)))), devices, call=call)


@pytest.mark.parametrize("return_outputs", [False, True])
def test_with_a_criterion(devices, return_outputs):
    def inputs(rows):
        given = labelled(rows)
        given["target"][rows // 2 :] = -100
        return given

    trains(model_of(opened(layers)), devices, inputs, criterion=nn.CrossEntropyLoss, return_outputs=return_outputs)


@pytest.mark.parametrize("is_model_opened", [False, True])
@pytest.mark.parametrize("is_criterion_opened", [False, True])
def test_a_criterion_with_work_of_its_own_is_spread(devices, is_model_opened, is_criterion_opened):
    def compare(self, out, target):
        return (self.wide(out) - self.wide(target)).square().mean()

    def criterion():
        return model_of(opened(compare) if is_criterion_opened else compare, wide=lambda _: nn.Linear(3, 99))("cpu")

    def inputs(rows):
        return {"x": torch.randn(rows, 4), "target": torch.randn(rows, 3)}

    net = trains(model_of(opened(layers) if is_model_opened else layers), devices, inputs, criterion=criterion)
    assert fxdp.report(net).spread == 1


def test_another_method(devices):
    model, x = model_of(layers)(devices[0]), torch.randn(9, 4, device=devices[0])
    model.encode = types.MethodType(opened(lambda self, x: self.a(x).softmax(0)), model)
    net = fxdp.parallelize(model, devices)
    assert_same(net.run("encode", x), model.encode(x))
    assert islands_of(net) == ["a"]


def test_an_encoder_in_inference_zeroes_its_padding_as_on_one_device():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    model = model_of(lambda self, x, mask: self.b(encoder(x, src_key_padding_mask=mask)), encoder=lambda _: encoder)
    model, x, mask = model("cpu").eval(), torch.randn(6, 5, 4), torch.arange(5) > torch.randint(4, (6, 1))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        assert_same(fxdp.parallelize(model, ["cpu", "cpu"])(x, mask), model(x, mask))


# --- Arguments that need no option ---


def test_lists_of_images_and_of_label_dicts(devices):
    def forward(self, images, labels):
        batch = torch.stack([F.interpolate(image[None], (4, 4))[0] for image in images])
        scores = self.b(self.a(batch)).mean((1, 2))
        return sum(score[label["classes"]].sum() for score, label in zip(scores, labels, strict=True))

    for sides in ([4] * 9, range(2, 11)):
        for channels in (1, 3):

            def inputs(rows, sides=sides, channels=channels):
                labels = [{"classes": torch.randint(3, (1 + row % 3,))} for row in range(rows)]
                return [torch.rand(channels, side, side) for side in sides[:rows]], labels

            trains(model_of(forward), devices, inputs, rows=(7, 6))


def test_a_flat_table_of_patches(devices):
    def forward(self, x, patches, counts):
        return self.b(x + torch.stack([part.mean(0) for part in self.a(patches).split(counts.tolist())]))

    def inputs(rows):
        counts = torch.randint(1, 5, (rows,))
        return torch.randn(rows, 4), torch.randn(int(counts.sum()), 4), counts

    trains(model_of(forward), devices, inputs)


def test_a_batch_of_graphs_in_one_object(devices):
    def forward(self, data):
        hidden = self.a(data.x)
        hidden = hidden.index_add(0, data.edges[1], hidden[data.edges[0]])
        return self.b(hidden.new_zeros(int(data.batch.max()) + 1, 4).index_add(0, data.batch, hidden))

    def inputs(rows):
        nodes = torch.arange(3 * rows)
        return torch.randn(3 * rows, 4), torch.stack([nodes, nodes // 3 * 3 + (nodes + 1) % 3]), nodes // 3

    def call(net, model, x, edges, batch):
        return net(types.SimpleNamespace(x=x, edges=edges, batch=batch))

    trains(model_of(forward), devices, inputs, call=call)


@pytest.mark.parametrize("kind", [nn.GRU, functools.partial(nn.LSTM, num_layers=2, bidirectional=True, proj_size=2)])
@pytest.mark.parametrize("packs_inside", [False, True])
def test_packed_sequences(devices, kind, packs_inside):
    def pack(x, lengths):
        return rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)

    def forward(self, *given):
        out, state = self.rnn(pack(*given) if packs_inside else given[0])
        return self.b(rnn.pad_packed_sequence(out, batch_first=True)[0]), state

    def inputs(rows):
        return torch.randn(rows, 5, 4), torch.randint(2, 6, (rows,))

    call = None if packs_inside else lambda net, _, *given: net(pack(*given))
    trains(model_of(forward, rnn=lambda _: kind(4, 4)), devices, inputs, call=call, shares=[2, 2, 3], rows=(9, 2))


@pytest.mark.parametrize("is_opened", [False, True])
def test_time_major_input_is_split_by_sample(devices, is_opened):
    def forward(self, x, mask):
        return self.layer(x, mask)

    def inputs(rows):
        return torch.randn(6, rows, 4), torch.full((6, 6), -1e4).triu(1)

    layer = lambda _: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)  # noqa: E731
    net = trains(model_of(opened(forward) if is_opened else forward, layer=layer), devices, inputs, rows=(6, 7, 4))
    assert fxdp.report(net).spread == 1 and not any("may mix" in row.found for row in fxdp.report(net).rows)


LOOKALIKES = {
    "a table": (lambda self, x, table: (self.a(x) @ table.T).softmax(1) @ table, lambda rows: torch.randn(6, 4)),
    "class weights": (lambda self, x, gains: self.wide(x) * gains, lambda rows: torch.rand(6)),
    "a mask for each head": (
        lambda self, x, mask: self.b(self.a(x).view(-1, 2) * mask @ self.a.weight[:2]),
        lambda rows: torch.rand(2 * rows, 2),
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.parametrize("comes_first", [False, True])
def test_an_argument_whose_length_misleads(devices, name, comes_first):
    forward, other = LOOKALIKES[name]
    order = slice(None, None, -1 if comes_first else 1)
    build = model_of(lambda self, *given: forward(self, *given[order]), wide=lambda _: nn.Linear(4, 6))
    with warnings.catch_warnings(action="ignore", category=fxdp.FxdpWarning):
        trains(build, devices, lambda rows: (torch.randn(rows, 4), other(rows))[order], rows=(6, 9), spread=False)


def test_a_graph_that_leaves_an_argument_whole_gives_way_to_islands(devices):
    def forward(self, x, images):
        return self.b(x + torch.stack(list(self.a(images))).mean(0))

    net = trains(model_of(forward), devices, lambda rows: (torch.randn(rows, 4), torch.randn(rows, 4)))
    assert islands_of(net) == ["a", "b"]


# --- Checkpoints ---


class Recomputed(torch.autograd.Function):
    """A checkpoint as libraries write their own."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x, ctx.states = block, x.detach(), torch.get_rng_state()
        ctx.cuda_state = x.is_cuda and torch.cuda.get_rng_state()
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad(), torch.random.fork_rng([0] * ctx.x.is_cuda):
            torch.set_rng_state(ctx.states)
            if ctx.x.is_cuda:
                torch.cuda.set_rng_state(ctx.cuda_state)
            ctx.block(ctx.x.requires_grad_()).backward(grad)
        return None, ctx.x.grad


CHECKPOINTS = {
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "nested": lambda block, x: checkpoint(
        lambda y: CHECKPOINTS["plain"](block, y) * y.exp() / y.exp(), x, use_reentrant=False
    ),
    "a library's own": Recomputed.apply,
}


def checkpointed(name, dropout=0.0):
    def block(self, x):
        self.runs += 1
        return self.inner(x) if x.isfinite().all() else x

    def inner(_):
        return nn.Sequential(nn.Linear(4, 32, bias=False), nn.Dropout(dropout), nn.Linear(32, 4, bias=False))

    def forward(self, x):
        return CHECKPOINTS[name](functools.partial(block, self), x)

    return model_of(forward, inner=inner, runs=lambda _: 0)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_an_island_under_a_checkpoint_is_spread_in_backward_too(devices, name):
    inputs = lambda rows: (torch.randn(rows, 4, requires_grad=True),)  # noqa: E731
    net = trains(checkpointed(name), devices, inputs, observe=lambda model: model.runs, spread=name != "nested")
    assert islands_of(net) == ["inner"] and virtual.products[1] > virtual.products[0] / 3


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("is_outside", [False, True])
def test_an_island_under_a_checkpoint_draws_the_same_again(graph_devices, everything_pays, name, is_outside):
    net = fxdp.parallelize(checkpointed(name, dropout=0.5)(graph_devices[0]), graph_devices)
    call = functools.partial(CHECKPOINTS[name], net) if is_outside else net
    for _ in range(3):
        xs = [torch.randn(8, length, 4, device=graph_devices[0], requires_grad=True) for length in (3, 5)]
        outputs = [call(x) for x in xs]
        sum(output.sum() for output in outputs).backward()
        for x, output in zip(xs, outputs, strict=True):  # with its mask fixed, the block is linear
            assert_same((x * x.grad).sum((1, 2)), output.sum((1, 2)), tolerance=1e-3)


# --- Traces ---


def stack_of(depth):
    return lambda _: nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(depth))


@opened
def through_the_stack(self, x):
    for layer in self.stack:
        x = x + layer(x)
    return x


class Proposals(nn.Module):
    """Picks its rows by their values and without regard to the samples, as a detector's second stage does."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 64)

    def forward(self, x):
        return self.layer(x.flatten()[torch.nonzero(x.flatten() > -1.5).flatten()][:, None].expand(-1, 4).sin())


def test_a_part_whose_work_has_a_size_that_follows_the_data_is_opened_after_one_trace(devices):
    build = model_of(lambda self, x: self.head(x) if x.isfinite().all() else x, head=lambda _: Proposals())
    net = assert_trains_like_one_device(build, devices, lambda rows: (torch.randn(rows, 5, 3),), capture="auto")
    assert fxdp.report(net).traces == 2


def test_like_layers_share_one_trace(devices):
    net = trains(
        model_of(through_the_stack, stack=stack_of(24)), devices, lambda n: (torch.randn(n, 4).requires_grad_(),)
    )
    assert len(islands_of(net)) == 24 and fxdp.report(net).traces == 1


def test_cuda_graphs_replay_for_each_island_and_each_of_its_calls(graph_devices, everything_pays):
    build = model_of(lambda self, x: through_the_stack(self, through_the_stack(self, x)), stack=stack_of(3))
    net = trains(build, graph_devices, rows=(6,) * 3)
    assert fxdp.report(net).graph_replays == 2 * (2 * 3) * len(graph_devices) * 2


def test_the_cap_on_graph_memory_covers_all_islands(graph_devices, everything_pays):
    build = model_of(through_the_stack, stack=stack_of(4))
    held = fxdp.report(trains(build, graph_devices, rows=(6,) * 3)).graph_bytes
    with pytest.warns(fxdp.FxdpWarning, match="max_graph_bytes allows"):
        assert (
            0
            < fxdp.report(trains(build, graph_devices, rows=(6,) * 3, max_graph_bytes=held // 2)).graph_bytes
            <= held // 2
        )


def annealed(self, x):
    self.step += 1
    return self.b((h := self.a(x)) - h.mean(0)) * math.exp(-self.step / 1000)


def remembering(self, x):
    self.kept.append((out := layers(self, x)).detach().mean())
    return out * len(self.kept)


@pytest.mark.parametrize("forward", [annealed, remembering])
def test_a_model_that_keeps_changing_is_not_traced_without_end(devices, forward):
    net = trains(model_of(forward, step=lambda _: 0, kept=lambda _: []), devices, rows=(6,) * 60)
    traces, x = fxdp.report(net).traces, torch.randn(6, 4).to(devices[0])
    for _ in range(300):
        net(x)
    assert fxdp.report(net).traces == traces <= 12 and fxdp.report(net).form == "islands"


def test_on_gpus_a_small_cell_in_a_loop_stays_on_one_device(devices, monkeypatch):
    use_gpu_costs(monkeypatch.setattr)
    change_costs(monkeypatch.setattr, island_multiply_adds=1000)

    def forward(self, x):
        for _ in range(20):
            x = self.a(x).tanh()
        return self.wide(x)

    net = trains(model_of(opened(forward), wide=lambda _: nn.Linear(4, 999)), devices)
    assert islands_of(net) == ["wide"]
    assert ("a", "too little work to pay for spreading") in [row[1:3] for row in fxdp.report(net).rows]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_on_gpus_a_layer_that_shrinks_a_large_batch_stays_where_that_lies(devices, monkeypatch, is_sharded):
    use_gpu_costs(monkeypatch.setattr, island_multiply_adds=1000, island_bytes=100, plain_bytes=1000)

    def forward(self, x):
        hidden = self.wide(x)
        return self.narrow(hidden if is_sharded else hidden.flip(0))

    build = model_of(opened(forward), wide=lambda _: nn.Linear(4, 999), narrow=lambda _: nn.Linear(999, 1))
    assert islands_of(trains(build, devices)) == ["wide", "narrow"][: 1 + is_sharded]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("is_module", [False, True])
def test_on_gpus_a_grouped_convolution_is_spread_with_fewer_multiply_adds(devices, monkeypatch, groups, is_module):
    use_gpu_costs(monkeypatch.setattr, island_multiply_adds=1000, ungraphed_penalty=1)

    def forward(self, x):
        x = x[:, :, None].expand(-1, -1, 4)
        return self.conv(x) if is_module else F.conv1d(x, self.conv.weight, groups=groups)

    build = model_of(opened(forward), conv=lambda _: nn.Conv1d(4, 4, 1, groups=groups))
    with warnings.catch_warnings(action="ignore"):
        net = trains(build, devices, rows=(7, 7), spread=False)
    assert len(islands_of(net)) == (groups > 1)


# --- The report ---


def test_the_report_names_what_was_opened_and_why_in_plain_words(devices):
    def middle(self, x):
        print(end="")
        return self.a(x) @ torch.eye(4, device=x.device)[:, :, None].sum(2)

    build = model_of(lambda self, x: self.b(self.middle(x)), middle=lambda m: model_of(middle)(m.a.weight.device))
    report = fxdp.report(net := trains(build, devices))
    reason = f"a call of print cannot be traced (test_islands.py:{middle.__code__.co_firstlineno + 1})"
    assert (report.form, report.reason) == ("islands", reason)
    assert [row[1:3] for row in report.rows if row.done.startswith("opened")] == [("model", reason), ("middle", reason)]
    assert islands_of(net) == ["middle.a", "matmul", "b"] and "island_0_middle_a" in net.code
    assert fxdp.Report.from_json(report.to_json()) == report


def test_the_spread_is_the_work_that_ran_on_other_devices(devices):
    def forward(self, x):
        return layers(self, x) + self.wide(self.a.weight[0]).sum()

    net = fxdp.parallelize(model_of(opened(forward), wide=lambda _: nn.Linear(4, 500))(devices[0]), devices)
    with pytest.warns(fxdp.FxdpWarning, match="can spread only"):
        for rows in (9, 30):
            virtual.products.clear()
            net(torch.randn(rows, 4))
            assert fxdp.report(net).spread == pytest.approx(3 * virtual.products[2] / virtual.products.total())


@pytest.mark.parametrize("forward", [lambda self, x: x.cumsum(0), opened(lambda self, x: x + 1), lambda self, x: x])
def test_a_call_on_one_device_says_so_once(devices, forward):
    net, x = fxdp.parallelize(model_of(forward)(devices[0]), devices), torch.randn(6, 4)
    with pytest.warns(fxdp.FxdpWarning, match="first device alone") as caught:
        net(x), net(x)
    assert len(caught) == 1 and (fxdp.report(net).form, fxdp.report(net).spread) == ("single", 0)
    result = fxdp.check(net, x)
    assert not result.ok and not result.is_parallel and str(result).startswith("NOT PARALLEL")


def test_a_single_row_is_reported_without_a_warning(devices):
    net = trains(model_of(layers), devices, rows=(7, 1))
    assert fxdp.report(net).form == "single"


# --- Modules that are made anew in each call, or differ only by their hooks ---


def batch(devices):
    return torch.randn(12, 4).to(devices[0])


def child(forward, **members):
    return lambda parent: model_of(forward, **members)(parent.a.weight.device)


def opened_parts(net):
    return [row.location for row in fxdp.report(net).rows if row.done.startswith("opened")]


def test_a_slice_of_a_sequential_with_dropout_under_a_checkpoint(devices):
    forward = opened(lambda self, x: checkpoint(lambda x: self.c[:2](x), x, use_reentrant=False))
    model = model_of(forward, c=lambda _: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4)))(devices[0])
    net = fxdp.parallelize(model, devices)
    for _ in range(4):
        model.zero_grad()
        (out := net(batch(devices))).sum().backward()
        assert_same(model.c[0].bias.grad, 2.0 * (out != 0).sum(0))


def test_a_slice_that_keeps_changing_is_not_traced_at_each_call(devices):
    def decaying(self, x):
        self.step += 1
        return self.a(x) * math.exp(-self.step / 1000)

    stack = lambda model: nn.Sequential(child(decaying, step=lambda _: 0)(model), nn.Tanh())  # noqa: E731
    net = fxdp.parallelize(model_of(opened(lambda self, x: self.c[:1](x)), c=stack)(devices[0]), devices)
    for _ in range(40):
        net(batch(devices))
    assert fxdp.report(net).traces < 30


def test_cuda_graphs_replay_for_a_slice(graph_devices, everything_pays):
    build = model_of(opened(lambda self, x: self.c[:2](x)), c=lambda _: nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    assert fxdp.report(trains(build, graph_devices, rows=(6,) * 6)).graph_replays > 0


def watch(layer, args, out):
    if out.isnan().any():
        raise ValueError("NaN")


def in_turn(self, x):
    for block in self.blocks:
        x = block(x)
    return x


def blocks(count):
    return lambda _: nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count))


def test_a_hook_on_one_layer_does_not_open_its_like(devices):
    model = model_of(in_turn, blocks=blocks(4))(devices[0])
    model.blocks[0].register_forward_hook(watch)
    (net := fxdp.parallelize(model, devices))(batch(devices))
    assert opened_parts(net) == ["model", "blocks.0"]


def test_a_hook_that_was_removed_is_not_blamed_for_ever(devices):
    model = model_of(layers)(devices[0])
    net = fxdp.parallelize(model, devices)
    with model.a.register_forward_hook(watch):
        net(batch(devices))
    for _ in range(2):
        net(batch(devices))
    assert fxdp.report(net).form == "graph"


# --- Edits and errors that reach across islands ---


def test_an_edit_through_data_in_a_later_island(devices):
    def clip(self, x):
        self.others[0].weight.data.mul_(2)
        return self.a(x)

    def forward(self, x):
        out = layers(self, x)
        return out, self.c(x)

    trains(model_of(opened(forward), c=lambda model: child(clip, others=lambda _: [model.b])(model)), devices)


def test_an_edit_through_data_that_was_taken_before_the_island(devices):
    def forward(self, x):
        weight = self.b.weight.data
        out = layers(self, x)
        weight.mul_(2)
        return out

    trains(model_of(opened(forward)), devices)


def test_an_except_in_an_island_that_has_changed_its_input(devices):
    def guarded(self, x):
        hidden = self.b(x.relu_())
        try:
            return hidden[:, x[0].long() + 17]
        except IndexError:
            return hidden

    trains(model_of(opened(lambda self, x: self.c(self.a(x))), c=child(guarded)), ["cpu"] * 3, spread=False)


@pytest.mark.parametrize(
    "function",
    [torch.linalg.matmul, lambda x, w: torch.tensordot(x, w, 1), lambda x, w: torch.cdist(x, w.T)],
    ids=["linalg.matmul", "tensordot", "cdist"],
)
def test_the_spread_counts_all_products_of_plain_code(devices, function):
    forward = opened(lambda self, x: function(self.a(x), self.w))
    net = fxdp.parallelize(model_of(forward, w=lambda _: nn.Parameter(torch.randn(4, 500)))(devices[0]), devices)
    virtual.products.clear()
    net(batch(devices))
    work = [virtual.products[device.index] for device in devices]
    assert fxdp.report(net).spread == pytest.approx(3 * min(work) / sum(work), abs=0.1)


def test_layers_under_save_on_cpu_are_spread(devices):
    def forward(self, x):
        with torch.autograd.graph.save_on_cpu():
            return layers(self, x)

    (net := fxdp.parallelize(model_of(forward)(devices[0]), devices))(batch(devices))
    assert islands_of(net) == ["a", "b"]


# --- Nothing of fxdp stays, or shows ---


def traces_of_fxdp(model):
    modules = [*model.modules()]
    own = [sorted(vars(module)) for module in modules], [module._compiled_call_impl for module in modules]
    return own, [dict(vars(type(module))) for module in modules], torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_an_opened_module_leaves_the_model_as_one_device_would(devices, error):
    def forward(self, x):
        self.calls += 1
        hidden = self.norm(self.a(x))
        if (x < 0).any():
            raise error
        self.calls += 10
        return self.b(hidden)

    build = model_of(forward, calls=lambda _: 0, norm=lambda _: nn.BatchNorm1d(4))
    model = model_of(lambda self, x: self.inner(x), inner=lambda _: build(devices[0]))(devices[0])
    twin, net, x = copy.deepcopy(model), fxdp.parallelize(model, devices), torch.rand(9, 4, device=devices[0])
    before = traces_of_fxdp(model), dict(vars(nn.Module))["_compiled_call_impl"]
    for _ in range(2):
        for subject in (net, twin):
            with pytest.raises(error):
                subject(-x)
        assert (traces_of_fxdp(model), dict(vars(nn.Module))["_compiled_call_impl"]) == before
        assert_same((model.inner.calls, model.state_dict()), (twin.inner.calls, twin.state_dict()))
        (net(x).square().sum() + twin(x).square().sum()).backward()
        assert_same(gradients(model), gradients(twin))


def test_neither_a_copy_nor_another_thread_sees_an_island(devices):
    def look(model, x):
        before = virtual.products.copy()
        model.a(x)
        found.extend([traces_of_fxdp(model), set(virtual.products - before)])

    def forward(self, x):
        hidden = self.a(x)
        (thread := threading.Thread(target=look, args=(self, x))).start()
        thread.join()
        found.extend([sorted(vars(copy.copy(self.b))), b"fxdp" in pickle.dumps(copy.deepcopy(self.b).cpu())])
        return self.b(hidden)

    model, found = model_of(forward)(devices[0]), []
    copy.copy(model), copy.copy(model.b)  # which gives their classes a cache
    fxdp.parallelize(model, devices)(torch.randn(6, 4).to(devices[0]))
    assert found == [traces_of_fxdp(model), {0}, sorted(vars(model.b)), False]
