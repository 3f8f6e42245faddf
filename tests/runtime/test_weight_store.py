"""Weights travel when they have changed, however they were changed, and not otherwise."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import costs
from fxdp.runtime.weights.fingerprint import Fingerprinter
from fxdp.runtime.weights.replica_weights import ReplicaWeights
from fxdp.runtime.weights.store import WeightStore
from fxdp.virtual import traffic
from tests.support.costs import change_costs, use_gpu_costs
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

WIDTH = 128


class Stack(nn.Module):
    def __init__(self, is_opened=False, calls_functions=False):
        super().__init__()
        self.layers, self.is_opened = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)), is_opened
        self.calls_functions = calls_functions

    def forward(self, x):
        for layer in self.layers:
            x = (x @ layer.weight.T + layer.bias if self.calls_functions else layer(x)).tanh()
            if self.is_opened and x.isnan().any():
                break
        return x


@pytest.fixture(params=["ungraphed", "graphed", "islands", "graphed islands", "islands of functions"])
def pair(request, devices):
    """A net, and a function that compares one call with one device and gives the share of the weights that moved."""
    if "graphed" in request.param.split():
        request.getfixturevalue("simulated_graphs")
    net = fxdp.parallelize(Stack("islands" in request.param, "functions" in request.param).to(devices[0]), devices)

    def call(backward=False):
        x = torch.randn(3, WIDTH).to(devices[0])
        traffic.clear()
        with torch.set_grad_enabled(backward):
            output = net(x)
            moved = traffic[2] / sum(weight.nbytes for weight in net.parameters())
            assert_same(output, net.module(x))
        if backward:
            output.sum().backward()
        return moved

    return net, call


@pytest.mark.parametrize("backward", [False, True], ids=["inference", "accumulation"])
def test_unchanged_weights_are_sent_once(pair, backward):
    net, call = pair
    assert call(backward) >= 1
    assert max(call(backward) for _ in range(3)) < 0.05
    assert fxdp.report(net).form in ("graph", "islands")


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    host = nn.Parameter(fxdp.virtual.memory.to_host(weight))  # fused kernels are the CPU's, on the same memory
    host.grad = torch.ones_like(host)
    torch.optim.AdamW([host], lr=0.1, fused=True).step()


def swap_rows(weight):
    weight.data[[0, 1]] = weight.data[[1, 0]]


EDITS = {
    "an optimizer": lambda weight: weight.detach().add_(0.1),
    "data": lambda weight: weight.data.mul_(2),
    "foreach": lambda weight: torch._foreach_mul_([weight.data], 2),
    "fused": fused_step,
    "a swap of rows": swap_rows,
    "a transposition": lambda weight: weight.data.copy_(weight.data.T.clone()),
    "signs": lambda weight: weight.data[:, 1::2].neg_(),
    "one number": lambda weight: weight.data[-1, -1].fill_(9),
    "other data": lambda weight: setattr(weight, "data", weight.data.flip(0)),
}


@pytest.mark.parametrize("is_frozen", [False, True])
def test_every_edit_is_seen(pair, is_frozen):
    net, call = pair
    weight = net.layers[2].weight.requires_grad_(not is_frozen)
    for _ in range(3):
        call()
    for name, edit in EDITS.items():
        edit(weight)
        assert call() > 0.3, name
        assert call() < 0.05, name


def test_a_training_step_sends_only_what_it_trains(pair):
    net, call = pair
    for layer in net.layers:
        layer.weight.requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(4):
        assert (call(backward=True) < 0.05) == (step > 0)
        optimizer.step()


def scale(subject, factor):
    for weight in subject.parameters():
        weight.data.mul_(factor)


def teacher(subject, x, has_gradient=False):
    """A call with other weights, which are swapped in and out again."""
    scale(subject, 0.5)
    with torch.set_grad_enabled(has_gradient):
        output = subject(x)
    scale(subject, 2)
    return output


def each_with_its_own_weights(subject, x):
    first, second = subject(x), teacher(subject, x, has_gradient=True)
    first.sum().backward()
    scale(subject, 0.5)
    second.sum().backward()
    scale(subject, 2)


def gradient_penalty(subject, x):
    (slope,) = torch.autograd.grad(subject(x.requires_grad_()).sum(), x, create_graph=True)
    teacher(subject, x.detach())
    slope.square().sum().backward()


def edit_before_backward(subject, x):
    output = subject(x)
    scale(subject, -1)
    output.square().sum().backward()


SWAPS = {
    "an edit that stays": edit_before_backward,
    "a teacher with a gradient": lambda subject, x: (subject(x) - teacher(subject, x, True)).square().sum().backward(),
    "a teacher": lambda subject, x: (subject(x) - teacher(subject, x)).square().sum().backward(),
    "a teacher with a graph": lambda subject, x: (
        (subject(x) - teacher(subject, x, True).detach()).square().sum().backward()
    ),
    "two backwards": each_with_its_own_weights,
    "a second derivative": gradient_penalty,
}


@pytest.mark.parametrize("script", SWAPS)
def test_other_weights_that_are_swapped_in_between_forward_and_backward(pair, devices, script):
    net, _ = pair
    twin = copy.deepcopy(net.module)
    for _ in range(4):
        x = torch.randn(6, WIDTH).to(devices[0])
        for subject in (net, twin):
            SWAPS[script](subject, x.clone())
        assert_same(gradients(net.module), gradients(twin))


def test_each_output_may_have_its_backward_after_a_swap(devices):
    def call(net, model, x):
        first, second = net(x)
        first.sum().backward()
        teacher(net, x)
        second.sum().backward()

    build = model_of(lambda self, x: (self.a(x), self.b(self.c(x))), c=lambda _: nn.Linear(4, 4))
    assert_trains_like_one_device(build, devices, call=call)


def test_a_backward_reads_the_memory_that_its_forward_did(devices, monkeypatch):
    use_gpu_costs(monkeypatch.setattr)  # under which small weights are not compared

    def call(net, model, x):
        first, _ = net(x), net(x)
        for weight in model.parameters():
            weight.data = weight.data * 2
        first.sum().backward()

    assert_trains_like_one_device(model_of(layers), devices, call=call)


def test_a_short_batch_leaves_no_replica_with_old_weights(devices):
    def edit(model, step):
        model.a.weight.data.mul_(1.5 if step % 2 else 1)

    assert_trains_like_one_device(model_of(layers), devices, rows=(7, 2, 7, 7, 2, 2, 7), between=edit)


def test_an_edit_that_an_opened_model_passes_on_to_backward_and_the_script_then_undoes(devices):
    def forward(self, x):
        out = layers(self, x)
        if out.isfinite().all():
            self.b.weight.data.mul_(2)
        return out

    def call(net, model, x):
        for _ in range(2):
            (out := net(x)).sum().backward(retain_graph=True)
            model.b.weight.data.div_(2)
        return out.detach()

    assert_trains_like_one_device(model_of(forward), devices, call=call, capture="auto")


def test_a_tensor_that_is_replaced_between_two_forwards_keeps_its_copy_for_backward(devices):
    def call(net, model, x):
        outputs = []
        for scale in (2.0, 3.0, 4.0):
            model.scale = torch.full_like(model.scale, scale)
            outputs.append(net(x))
        return outputs

    build = model_of(lambda self, x: self.b(self.a(x) * self.scale), scale=lambda m: nn.Buffer(torch.ones(4)))
    assert_trains_like_one_device(build, devices, call=call)


def test_copies_do_not_pile_up_when_old_weights_stay_alive(devices):
    net, kept = fxdp.parallelize(Stack().to(devices[0]), devices), []
    for _ in range(6):
        kept.append(net.layers[0].bias)
        net.layers[0].bias = nn.Parameter(torch.randn(WIDTH).to(devices[0]))
        net(torch.randn(3, WIDTH))
    assert len(net._dispatcher._resources.weights._known) <= 2


@pytest.mark.parametrize("end", ["del", "cpu", "half"])
def test_copies_go_with_the_net_or_its_weights(devices, end):
    model = Stack().to(devices[0])
    net = fxdp.parallelize(model, devices)
    net(torch.randn(3, WIDTH))
    copies = [weakref.ref(own) for own in net._dispatcher._resources.weights._kept.values()]
    gc.collect()
    if end == "del":
        del net
    else:
        getattr(model, end)()
    assert copies
    assert not any(own() for own in copies)


def count_fingerprints(monkeypatch):
    """A list that gets the ranks of the tensors of each fingerprint."""
    ranks, take = [], Fingerprinter.__call__
    monkeypatch.setattr(Fingerprinter, "__call__", lambda f, ts: ranks.append({t.dim() for t in ts}) or take(f, ts))
    return ranks


@pytest.mark.parametrize("block", ["plain", "checkpointed"])
def test_backward_checks_only_the_weights_that_it_reads(devices, simulated_graphs, monkeypatch, block):
    def body(self, x):
        return self.norm((x + 1) @ (2 * self.a.weight)).sin()  # as under autocast, backward reads a copy of the matrix

    def forward(self, x):
        return checkpoint(body, self, x, use_reentrant=False) if block == "checkpointed" else body(self, x)

    def call(net, model, x):
        output = net(x)
        scale(model, -1)
        compared.clear()
        output.sum().backward()
        seen.append(set().union(*compared))

    change_costs(monkeypatch.setattr, compared_bytes=1, large_stage_bytes=1)
    compared, seen = count_fingerprints(monkeypatch), []
    assert_trains_like_one_device(model_of(forward, norm=lambda _: nn.LayerNorm(4)), devices, call=call, rows=(5,) * 4)
    assert [ranks for ranks in seen if ranks][-1] == ({1, 2} if block == "checkpointed" else {1})


def mixed(self, x):
    """``a`` and ``conv`` are cast once. ``b`` is also read as it is, ``c`` is cast again in backward, ``d`` twice."""
    hidden = self.norm(self.a(self.conv(x[:, :, None, None]).flatten(1)).float())
    hidden = checkpoint(self.c, hidden.tanh(), use_reentrant=False)
    return self.b(self.d(self.d(hidden)).sin()).float() + self.b.weight.sum()


def in_autocast(net, x):
    with torch.autocast(x.device.type, torch.float16):
        return net(x)


def edit_and_call_again(net, model, x):
    first = in_autocast(net, x)
    scale(nn.ModuleList([model.a, model.b, model.c, model.conv]), -1)
    return first, in_autocast(net, x)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d], ids=["one stage", "a region"])
@pytest.mark.parametrize("call", [lambda net, model, x: in_autocast(net, x), edit_and_call_again])
def test_a_weight_that_is_only_cast_travels_in_that_type(graph_devices, monkeypatch, norm, call):
    change_costs(monkeypatch.setattr, compared_bytes=1, large_stage_bytes=1)
    members = {
        **dict.fromkeys("cd", lambda _: nn.Linear(4, 4)),
        "conv": lambda _: nn.Conv2d(4, 4, 1),
        "norm": lambda _: norm(4),
    }
    net = assert_trains_like_one_device(
        model_of(mixed, **members), graph_devices, call=call, rows=(16,) * 4, tolerance=0.04
    )
    kept = net._dispatcher._resources.weights._kept.values()
    halves = {address for own in kept if own.flats[1].dtype == torch.float16 for address in own.addresses}
    assert {name for name, weight in net.module.named_parameters() if weight.data_ptr() in halves} == {
        "a.weight",
        "conv.weight",
    }


def test_replicas_start_before_the_host_knows_that_their_weights_are_unchanged(devices, simulated_graphs):
    net, x, counts = fxdp.parallelize(Stack().to(devices[0]), devices), torch.randn(6, WIDTH).to(devices[0]), []
    for is_edited in (0, 0, 0, 1, 1, 0, 0):
        scale(net, 1 + is_edited)
        before = fxdp.report(net).graph_replays
        assert_same(net(x), net.module(x))
        counts.append(fxdp.report(net).graph_replays - before)
    assert counts == [0, 3, 3, 5, 3, 3, 3]  # two replicas run twice at the first edit, and wait at the second


def test_no_replica_starts_with_old_indices(devices, simulated_graphs, monkeypatch):
    def edit(model, step):
        model.table.data[3] = -9 if step < 3 else 3

    def inputs(rows):
        return (torch.full((rows,), 3 if next(calls) >= 6 else 1),)  # each step has one for each twin

    change_costs(monkeypatch.setattr, smallest_bucket_bytes=2**20)
    members = {"table": lambda _: nn.Buffer(torch.arange(4)), "embed": lambda _: nn.Embedding(4, 4)}
    build, calls = model_of(lambda self, x: self.b(self.embed(self.table[x])), **members), iter(range(99))
    assert_trains_like_one_device(build, devices, inputs, rows=(5,) * 5, between=edit)


def test_on_gpus_a_bucket_that_keeps_changing_is_seldom_compared(devices, monkeypatch):
    compared = count_fingerprints(monkeypatch)
    masters, replicas = [torch.ones(1024, device=devices[0])], {1: torch.device("cpu")}
    store = WeightStore([devices[0], replicas[1]], dataclasses.replace(costs.GPU, compared_bytes=1024))

    def is_sent():
        weights = ReplicaWeights(masters, replicas, store)
        outdated = weights.outdated()
        weights.mark_sent(0)
        return bool(outdated)

    assert all(masters[0].add_(1) is not None and is_sent() for _ in range(64))
    assert len(compared) == 8
    assert [is_sent() for _ in range(40)][-8:] == [False] * 8


@pytest.mark.gpu
def test_a_fingerprint_shows_each_single_bit_and_each_exchange(graph_devices):
    words = torch.randint(2**31, (192,), dtype=torch.int32)
    variants = [words, words.flip(0), words.roll(1), words.roll(64), words.view(3, 64).flip(0).flatten(), -words]
    for bit in range(32):
        for places in ([0], [191], [0, 1], [0, 64], [0, 1, 64, 65]):
            variants.append(changed := words.clone())
            changed[places] ^= torch.tensor(1 << bit).to(torch.int32)
    memory, fingerprint = words.to(graph_devices[0], copy=True), Fingerprinter()
    prints = [fingerprint([memory.copy_(variant)]).item() for variant in [*variants, words]]
    assert len(set(prints)) == len(variants)
    assert prints[0] == prints[-1]


@pytest.mark.gpu
@pytest.mark.parametrize(("start", "end", "step"), [(0, 16, 1), (3, 9, 1), (5, 2**17 + 11, 1), (1, 2**16 + 40, 3)])
def test_a_fingerprint_covers_a_tensor_to_its_ends_at_any_alignment(graph_devices, start, end, step):
    memory, fingerprint = torch.zeros(2**18, dtype=torch.uint8, device=graph_devices[0]), Fingerprinter()
    tensors = [memory[:0], memory[start:end:step], memory[-8:].view(torch.float32)[1]]
    first = fingerprint(tensors).item()
    memory[:start], memory[end:-4] = 1, 1
    assert fingerprint(tensors).item() == first
    places = range(start, end, step)
    for place in {*places[:20], *places[-20:], *places[2**16 - 20 : 2**16 + 20], -1}:
        memory[place] = 1
        assert fingerprint(tensors).item() != first, place
        memory[place] = 0


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_edits_are_seen_on_gpus_and_on_changing_streams(graph_devices, monkeypatch, cuda_graphs):
    if graph_devices[0].type != "cuda":
        pytest.skip("needs a GPU")
    change_costs(monkeypatch.setattr, compared_bytes=0)
    model = Stack().to(graph_devices[0])
    twin, net = copy.deepcopy(model), fxdp.parallelize(model, graph_devices, cuda_graphs=cuda_graphs)
    optimizers = [torch.optim.AdamW(own.parameters(), 0.01, eps=0.1, fused=True) for own in (model, twin)]
    for step in range(16):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if step % 4 == 3 else None):
            x = torch.randn(6, WIDTH, device=graph_devices[0])
            for subject, optimizer in zip((net, twin), optimizers, strict=True):
                subject(x).square().sum().backward()
                if step % 3 == 2:
                    optimizer.step()
            assert_same(gradients(model), gradients(twin), tolerance=1e-2)
