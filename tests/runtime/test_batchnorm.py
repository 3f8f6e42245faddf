"""BatchNorm uses the whole batch's statistics with no option set. On a GPU the kernels and the graphs are real."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import _torch
from fxdp.runtime.cuda_graphs import recording
from fxdp.runtime.ops.batchnorm import batch_norm
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, model_of, saved_and_loaded

pytestmark = pytest.mark.filterwarnings("error::fxdp.FxdpWarning")

ROWS = (7, 7, 7, 2, 7)  # the second call is captured, and two rows leave each shard one


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def images(rows):
    """The shards' statistics differ."""
    return (torch.randn(rows, 3, 4, 4) + torch.arange(rows).view(-1, 1, 1, 1),)


class NormThenActivation(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.3, self.eps).tanh()


NORMS = {
    "plain": nn.BatchNorm2d,
    "sync": nn.SyncBatchNorm,
    "subclass": NormThenActivation,
    "cumulative": lambda width: nn.BatchNorm2d(width, momentum=None),
    "cumulative sync": lambda width: nn.SyncBatchNorm(width, momentum=None),
    "no running statistics": lambda width: nn.BatchNorm2d(width, track_running_stats=False),
    "no weights": lambda width: nn.BatchNorm2d(width, affine=False),
}


class Block(nn.Module):
    def __init__(self, norm, dropout=0.0):
        super().__init__()
        self.conv, self.norm, self.dropout = nn.Conv2d(5, 5, 3, padding=1, bias=False), norm(5), nn.Dropout(dropout)

    def forward(self, x):
        out = self.dropout(self.norm(self.conv(x))) * 1
        out += x
        return F.leaky_relu_(out, 0.3)


def directly(block, x):
    return block(x)


class Residual(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d, depth=2, run=directly, **options):
        super().__init__()
        self.stem, self.head, self.run = nn.Conv2d(3, 5, 1), nn.Linear(5, 3), run
        self.blocks = nn.ModuleList(Block(norm, **options) for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x.mean((2, 3)))


def residual(*args, **options):
    return lambda device: Residual(*args, **options).to(device)


def uncapturable(block, x):
    return block(x) if x.isfinite().all() else x


@pytest.mark.parametrize("name", NORMS)
def test_each_kind_of_layer(devices, name):
    assert_trains_like_one_device(residual(NORMS[name]), devices, images, rows=(7, 2))


@pytest.mark.parametrize("name", NORMS)
def test_each_kind_of_layer_in_one_graph(graph_devices, name):
    net = assert_trains_like_one_device(residual(NORMS[name]), graph_devices, images, rows=ROWS, tolerance=1e-3)
    assert fxdp.report(net).graph_replays == 2 * 3


@pytest.mark.parametrize("name", ["plain", "cumulative"])
def test_in_islands(devices, name):
    net = assert_trains_like_one_device(residual(NORMS[name], run=uncapturable), devices, images, capture="auto")
    assert fxdp.report(net).form == "islands"


@pytest.mark.parametrize("run", [uncapturable, lambda block, x: block.norm(block.conv(x)) if x.isfinite().all() else x])
def test_each_shards_own_statistics_on_request(devices, run):
    model, (x,) = Residual(run=run).to(devices[0]), images(6)
    twin, x = copy.deepcopy(model), x.to(devices[0])
    output = fxdp.parallelize(model, devices, sync_batchnorm=False)(x)
    assert_same(output, torch.cat([twin(shard) for shard in x.chunk(3)]))


def test_on_the_input_with_uneven_shares_and_in_time_major_order(devices):
    build = model_of(
        lambda self, x: self.late(self.a(self.early(x).mT).permute(1, 2, 0)),
        early=lambda _: nn.BatchNorm1d(4),
        late=lambda _: nn.BatchNorm1d(4),
    )
    inputs = lambda rows: (torch.randn(rows, 4, 5).requires_grad_(),)  # noqa: E731
    assert_trains_like_one_device(build, devices, inputs, shares=[1, 3, 2], rows=(12, 3))


def test_channels_last_stays(graph_devices):
    def build(device):
        return nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)).to(device, memory_format=torch.channels_last)

    def call(net, model, x):
        output = net(x.contiguous(memory_format=torch.channels_last))
        return output, output.stride()

    assert_trains_like_one_device(build, graph_devices, images, rows=ROWS, call=call, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(graph_devices, dtype):
    def call(net, model, x):
        with torch.autocast(x.device.type, dtype):
            return net(x)

    assert_trains_like_one_device(residual(), graph_devices, images, rows=(16,) * 3, call=call, tolerance=0.15)


def test_half_precision_buffers_count_a_large_batch(graph_devices):
    model = nn.BatchNorm1d(2).to(graph_devices[0], torch.float16)
    twin, net, x = (
        copy.deepcopy(model),
        fxdp.parallelize(model, graph_devices),
        torch.randn(3, 2, 70_000).half().to(graph_devices[0]),
    )
    assert_same((net(x + 3), model.state_dict()), (twin(x + 3), twin.state_dict()), tolerance=1e-2)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("opened", [False, True])
def test_checkpointed_blocks_update_their_statistics_twice_as_on_one_device(graph_devices, is_reentrant, opened):
    def run(block, x):
        return checkpoint(block, x, use_reentrant=is_reentrant) if not opened or x.isfinite().all() else x

    with (
        pytest.warns(fxdp.FxdpWarning) if opened and graph_devices[0].type == "cuda" else torch.enable_grad()
    ):  # too small
        net = assert_trains_like_one_device(
            residual(run=run), graph_devices, images, rows=ROWS, capture="auto", tolerance=1e-3
        )
    assert net.module.blocks[0].norm.num_batches_tracked == 2 * len(ROWS)
    assert opened or fxdp.report(net).graph_replays == 2 * 3


def test_a_checkpointed_block_keeps_only_its_input(devices):
    def saved_bytes(run):
        sizes, net = [], fxdp.parallelize(Residual(run=run, depth=4), devices)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            net(*images(60))
        return sum(sizes)

    assert saved_bytes(lambda b, x: checkpoint(b, x, use_reentrant=False)) < saved_bytes(lambda b, x: b(x)) / 2


def test_second_derivatives(graph_devices):
    def penalty(net, model, x):
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).square().sum(), x, create_graph=True)
        return slope.square().sum()

    def inputs(rows):
        return (images(rows)[0].double(),)

    build = lambda device: Residual().to(device, torch.float64)  # noqa: E731
    assert_trains_like_one_device(build, graph_devices, inputs, rows=(7, 7, 7), call=penalty, tolerance=1e-8)


def test_features_that_are_returned_and_used_further(graph_devices):
    def forward(self, x):
        features = self.first(self.a(x))
        return features, self.second(self.b(features))

    def call(net, model, x):
        features, out = net(x)
        return features, out, torch.autograd.grad(out[0, 0], features, retain_graph=True)

    build = model_of(forward, first=lambda _: nn.BatchNorm1d(4), second=lambda _: nn.BatchNorm1d(3))
    assert_trains_like_one_device(build, graph_devices, rows=(7, 7, 7), call=call, tolerance=1e-3)
    net = assert_trains_like_one_device(build, graph_devices, rows=(7,) * 4, tolerance=1e-3)
    assert (
        fxdp.report(net).graph_replays == 1 + 2 * 2
    )  # the first backward is recomputed, as the features are in the loss


def test_backward_reads_a_weight_that_was_edited_through_data(graph_devices):
    def call(net, model, x):
        output = net(x)
        model.norm.weight.data.mul_(-1.5)
        return output

    build = model_of(lambda self, x: self.b(self.norm(self.a(x))), norm=lambda _: nn.BatchNorm1d(4))
    is_real = graph_devices[0].type == "cuda"  # a simulated capture records BatchNorm's formula, not its backward
    assert_trains_like_one_device(build, graph_devices, rows=(7,) * 3, call=call, tolerance=1e-3, cuda_graphs=is_real)


class Centre(nn.Module):
    """A reduction in mid-program that is no BatchNorm."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        mean = x.mean(0)
        self.level.data.mul_(0.5).add_(mean.detach().mean())
        return (x - mean) / (x.square().mean() + 1).sqrt()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, Centre])
@pytest.mark.parametrize("depth", [2, 6])
def test_a_step_is_two_launches_however_many_exchanges_it_has(graph_devices, norm, depth):
    build, criterion = residual(norm, depth), lambda: lambda out, target: F.cross_entropy(out, target)

    def inputs(rows):
        return {"x": images(rows)[0], "target": torch.randint(3, (rows,))}

    net = assert_trains_like_one_device(
        build, graph_devices, inputs, rows=(7,) * 4, criterion=criterion, tolerance=1e-3
    )
    assert fxdp.report(net).graph_replays == 2 * 3


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, Centre])
def test_where_no_graph_can_span_the_devices_the_result_is_the_same(graph_devices, monkeypatch, norm):
    monkeypatch.setattr(recording, "can_span", lambda devices: False)
    assert_trains_like_one_device(residual(norm), graph_devices, images, rows=(7, 7, 7), tolerance=1e-3)


@pytest.mark.parametrize("failing_call", [1, 2])
def test_a_joint_capture_that_fails_falls_back_and_updates_buffers_once(graph_devices, monkeypatch, failing_call):
    assert recording.can_span(tuple(dict.fromkeys(graph_devices)))
    capture, calls = recording.JointStream.capture, []

    def failing_capture(stream, work):
        def fail_at_the_end():
            calls.append(result := work())
            if len(calls) == failing_call:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return result

        return capture(stream, fail_at_the_end)

    monkeypatch.setattr(recording.JointStream, "capture", failing_capture)
    with pytest.warns(fxdp.FxdpWarning, match="could not capture CUDA graphs.*out of memory"):
        net = assert_trains_like_one_device(residual(), graph_devices, images, rows=(7, 7, 7, 5, 5, 5), tolerance=1e-3)
    assert fxdp.report(net).graph_replays >= 2 * 2


def test_twenty_optimizer_steps_follow_one_device(graph_devices):
    model = Residual(depth=3).to(graph_devices[0], torch.float64)
    twin, net = copy.deepcopy(model), fxdp.parallelize(model, graph_devices)
    optimizer = torch.optim.SGD([*model.parameters(), *twin.parameters()], 0.05, momentum=0.9)
    for _ in range(20):
        x, y = images(9)[0].double(), torch.randint(3, (9,), device=graph_devices[0])
        optimizer.zero_grad()
        (F.cross_entropy(net(x), y) + F.cross_entropy(twin(x.to(graph_devices[0])), y)).backward()
        optimizer.step()
    assert_same((model.state_dict(), gradients(model)), (twin.state_dict(), gradients(twin)), tolerance=1e-7)
    assert fxdp.report(net).graph_replays == 2 * 19


def test_dropout_in_one_graph_differs_between_devices_and_steps_and_follows_the_seed(graph_devices):
    def masks():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout())
        net, found = fxdp.parallelize(model, graph_devices), []
        for _ in range(5):
            x = torch.randn(8, 64, device=graph_devices[0], requires_grad=True)
            (output := net(x)).square().sum().backward(retain_graph=True)
            (again,) = torch.autograd.grad(output.square().sum(), x)  # with the same masks
            assert_same(again, x.grad, tolerance=1e-3)
            found += [str(shard.tolist()) for tensor in (output, x.grad) for shard in (tensor == 0).chunk(2)]
        assert fxdp.report(net).graph_replays == 3 * 4 - 2  # the first two that keep their activations are recomputed
        return found

    first = masks()
    assert len(set(first)) == len(first) and masks() == first


def test_the_replica_form_synchronises_only_when_asked(devices):
    model, x = Residual(run=lambda b, x: checkpoint(b, x, use_reentrant=False)).to(devices[0]), images(6)[0]
    x, twin = x.to(devices[0]), copy.deepcopy(model)
    assert_same(fxdp.parallelize(model, devices, capture="eager")(x), torch.cat([twin(part) for part in x.chunk(3)]))
    assert_trains_like_one_device(residual(), devices, images, capture="eager", sync_batchnorm=True)


@pytest.mark.parametrize("options", [{}, {"sync_batchnorm": False}, {"capture": "eager"}])
def test_a_pickle_keeps_its_meaning(options):
    net, (x,) = fxdp.parallelize(Residual(), ["cpu", "cpu"], **options), images(8)
    assert_same(saved_and_loaded(net)(x), net(x))


@pytest.mark.parametrize("training", [True, False])
def test_the_result_for_a_transposed_input_can_be_viewed(training):
    build = model_of(lambda self, x: self.norm(self.a(x).transpose(1, 2)), norm=lambda _: nn.BatchNorm1d(4))
    model, x = build("cpu").train(training), torch.randn(7, 3, 4)
    assert_same(fxdp.parallelize(model, ["cpu"] * 3)(x).view(7, -1), model(x).view(7, -1))


def test_an_empty_sequence_leaves_the_running_statistics_alone():
    build = model_of(lambda self, x: self.norm(self.a(x)[:, :, None][:, :, 1:]), norm=lambda _: nn.BatchNorm1d(4))
    model = build("cpu")
    fxdp.parallelize(model, ["cpu"] * 3)(torch.randn(7, 4))
    assert_same(model.norm.running_mean, torch.zeros(4))


def test_batchnorm_refuses_mixed_types_as_on_one_device():
    model = model_of(lambda self, x: self.norm(self.a(x).double()), norm=lambda _: nn.BatchNorm1d(4))("cpu")
    for subject in (model, fxdp.parallelize(model, ["cpu"] * 3)):
        with pytest.raises(RuntimeError, match="dtype"):
            subject(torch.randn(7, 4))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("other_rows", [5, 0])
def test_a_process_without_rows_answers_the_others(graph_devices, monkeypatch, other_rows):
    home, sent = graph_devices[0], []
    norm, twin = nn.BatchNorm2d(3).to(home), nn.BatchNorm2d(3).to(home)
    twin(others := torch.randn(other_rows, 3, 2, 2, device=home))

    def all_gather(messages, message, group):
        sent.append(message.tolist())
        messages[0].copy_(message)
        messages[1].zero_()
        if other_rows:
            variance, mean = torch.var_mean(others, (0, 2, 3), correction=0)
            messages[1].copy_(torch.cat([mean, (variance + norm.eps).rsqrt(), mean.new_tensor([4 * other_rows])]))

    monkeypatch.setattr(_torch, "process_group", lambda name: name)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_backend", lambda group: "gloo")
    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "all_reduce", lambda message, group: sent.append(message.tolist()))
    x, statistics = torch.empty(0, 3, 2, 2, device=home, requires_grad=True), (norm.running_mean, norm.running_var)
    batch_norm(x, *statistics, norm.weight, norm.bias, True, norm.momentum, norm.eps, "both").sum().backward()
    assert sent == [[0] * 7, [0] * 6]
    assert_same(statistics, (twin.running_mean, twin.running_var))
    assert x.grad.shape == x.shape and norm.weight.grad.tolist() == norm.bias.grad.tolist() == [0] * 3
