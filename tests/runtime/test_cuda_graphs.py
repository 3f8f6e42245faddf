"""Replayed graphs give one device's results, or step aside. On a GPU these are real; elsewhere they are simulated."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import costs
from fxdp.runtime.cuda_graphs import recording
from tests.support.costs import change_costs
from tests.support.parity import (
    assert_same,
    assert_trains_like_one_device,
    gradients,
    hooked,
    labelled,
    layers,
    model_of,
    saliency,
)

REPEATED = (7,) * 5


def replays(net):
    return fxdp.report(net).graph_replays


def follows_with_replays(build, graph_devices, *args, rows=REPEATED, **options):
    net = assert_trains_like_one_device(build, graph_devices, *args, rows=rows, **options)
    assert replays(net) > 0
    return net


def normalised():
    return model_of(lambda self, x: self.b(self.norm(self.a(x)).relu_()), norm=lambda _: nn.BatchNorm1d(4))


def test_a_shape_is_captured_the_second_time_it_is_seen(graph_devices):
    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices)
    counts = []
    for rows in (6, 5, 6, 6):
        net(torch.randn(rows, 4)).sum().backward()
        counts.append(replays(net))
    assert counts == [0, 0, 4, 8]  # a forward and a backward graph on each of two replicas


def test_can_be_turned_off(graph_devices):
    assert (
        replays(assert_trains_like_one_device(model_of(layers), graph_devices, rows=REPEATED, cuda_graphs=False)) == 0
    )


def test_criterion_and_changing_shapes(graph_devices):
    follows_with_replays(
        model_of(layers), graph_devices, labelled, rows=(7, 4, 7, 4, 2, 7, 4), criterion=nn.CrossEntropyLoss
    )


def test_one_replica(graph_devices):
    follows_with_replays(model_of(layers), graph_devices[:1], lambda rows: (torch.randn(rows, 4, requires_grad=True),))


def test_several_stages(graph_devices):
    follows_with_replays(normalised(), graph_devices, sync_batchnorm=True, tolerance=1e-3)


def test_outputs_and_gradients_do_not_alias_static_memory(graph_devices):
    model = model_of(layers)(graph_devices[0])
    net, kept = fxdp.parallelize(model, graph_devices), []
    for _ in range(5):
        x = torch.randn(6, 4, device=graph_devices[0], requires_grad=True)
        out = net(x)
        found = [out.detach(), *torch.autograd.grad(out.square().sum(), [x, *model.parameters()])]
        kept.append((found, [tensor.clone() for tensor in found]))
    assert replays(net) > 0
    for found, copies in kept:
        assert_same(found, copies, tolerance=0)


def test_gradients_accumulate(graph_devices):
    def call(net, model, x):
        for scale in (1, 2):
            net(x * scale).square().sum().backward()
        return net(x)

    follows_with_replays(model_of(layers), graph_devices, call=call)


def test_second_forward_before_the_first_backward(graph_devices):
    follows_with_replays(
        model_of(layers), graph_devices, call=lambda net, model, x: net(x) * net(x.flip(0)) * net(2 * x)
    )


@pytest.mark.parametrize("build", [model_of(layers), normalised()], ids=["one stage", "a region"])
@pytest.mark.parametrize("count", [2, 3, 6])
def test_each_of_several_forwards_before_one_backward_is_replayed(graph_devices, build, count):
    def call(net, model, x):
        return [net(x.roll(shift, 1)) for shift in range(count)]

    net = follows_with_replays(build, graph_devices, call=call, tolerance=1e-3)
    x, counts = torch.randn(7, 4, device=graph_devices[0]), [replays(net)]
    for outputs in (lambda: [net(x)], lambda: call(net, None, x)):
        sum(outputs()).sum().backward()
        counts.append(replays(net))
    assert counts[2] - counts[1] == min(count, costs.GPU.pending_calls) * (counts[1] - counts[0]) > 0


def test_backwards_of_replayed_forwards_in_any_order(graph_devices):
    def call(net, model, x):
        first, second = net(x), net(x.flip(1))
        first.square().sum().backward()
        third = net(2 * x)  # in the memory of the first
        second.cos().sum().backward()
        return first.detach(), second.detach(), third

    follows_with_replays(model_of(layers), graph_devices, call=call)


def test_every_length_of_a_padded_batch_is_replayed(graph_devices):
    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices)
    for _ in range(3):
        before = replays(net)
        for length in range(5, 45):
            x = torch.randn(4, length, 4, device=graph_devices[0])
            with torch.no_grad():
                assert_same(net(x), net.module(x))
    assert replays(net) - before == 40 * 2


def count_warm_ups(monkeypatch):
    calls, warm_up = [], recording.ReplicaStream.warm_up
    monkeypatch.setattr(recording.ReplicaStream, "warm_up", lambda *args: calls.append(1) or warm_up(*args))
    return calls


def of_lengths(*lengths):
    remaining = iter([length for length in lengths for _ in range(2)])  # once for each twin
    return lambda rows: (torch.randn(rows, next(remaining), 4),)


def test_once_lengths_repeat_a_new_one_is_captured_at_once_and_without_a_warm_up(graph_devices, monkeypatch):
    def call(net, model, x):
        first, _ = net(x)
        model.b.weight.data.neg_()  # backward must know that it reads this one
        return first

    warm_ups, lengths = count_warm_ups(monkeypatch), (9, 3, 4, 5, 6, 3, 3, 7, 8, 10)
    build = model_of(lambda self, x: (self.b(hidden := self.a(x).tanh()), hidden.sin()))
    net = follows_with_replays(build, graph_devices, of_lengths(*lengths), rows=(5,) * len(lengths), call=call)
    assert len(warm_ups) == 2
    assert replays(net) == 2 + 4 * 4  # the first backward finds an output outside the loss, and is recomputed


def test_shapes_that_do_not_come_again_are_soon_left_uncaptured(graph_devices):
    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices)
    for length in (3, *[4] * 50, *range(5, 65)):
        with torch.no_grad():
            net(torch.randn(4, length, 4))
    assert replays(net) < 2 * (50 + 25)


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_a_capture_that_fails_without_a_warm_up_is_tried_again_with_one(graph_devices, monkeypatch):
    capture, warm_ups, failures = recording.ReplicaStream.capture, count_warm_ups(monkeypatch), []

    def fail_once(stream, work):
        if warm_ups and replays(net) == 4 and not failures:
            failures.append(stream)
            return capture(stream, lambda: waits_for_the_device(torch.ones(1, device=stream.device)))
        return capture(stream, work)

    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices)
    monkeypatch.setattr(recording.ReplicaStream, "capture", fail_once)
    for rows in (6, 6, 4, 4, 4):
        x = torch.randn(rows, 4, device=graph_devices[0])
        assert_same(output := net(x), net.module(x))
        output.sum().backward()
    assert (len(failures), len(warm_ups), replays(net)) == (1, 4, 8)


def test_forward_without_gradients_between_forward_and_backward(graph_devices):
    def call(net, model, x):
        student = net(x)
        with torch.no_grad():
            teacher = net(x.flip(0))
        return student * teacher

    follows_with_replays(model_of(layers), graph_devices, call=call)


def test_an_output_that_never_gets_its_backward_does_not_block_replays_for_good(graph_devices):
    model = model_of(layers)(graph_devices[0])
    net, x = fxdp.parallelize(model, graph_devices), torch.randn(6, 4, device=graph_devices[0])
    net(x).sum().backward()
    forgotten = net(x)
    before = replays(net)
    for _ in range(24):
        net(torch.randn(6, 4)).sum().backward()
    assert replays(net) > before
    weights = list(model.parameters())
    assert_same(torch.autograd.grad(forgotten.sum(), weights), torch.autograd.grad(model(x).sum(), weights))


@pytest.mark.parametrize("build", [model_of(layers), normalised()], ids=["one stage", "two stages"])
def test_retain_graph(graph_devices, build):
    def call(net, model, x):
        out = net(x)
        out.square().sum().backward(retain_graph=True)
        return out

    follows_with_replays(build, graph_devices, call=call, sync_batchnorm=True, tolerance=1e-3)


def test_second_backward_without_retain_graph_raises(graph_devices):
    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices)
    for _ in range(3):
        loss = net(torch.randn(6, 4)).sum()
        loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_create_graph_with_a_weight_tied_across_stages(graph_devices):
    def forward(self, x):
        hidden = self.a(x).tanh()
        return self.a(hidden - hidden.mean(0)).tanh()

    def penalty(net, model, x):
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).square().sum(), x, create_graph=True)
        return slope.square()

    follows_with_replays(model_of(forward), graph_devices, call=penalty)


def test_an_output_outside_the_loss_leaves_its_weights_without_gradient(graph_devices):
    net = follows_with_replays(
        model_of(lambda self, x: (self.a(x), self.b(x))), graph_devices, call=lambda net, model, x: net(x)[0]
    )
    before = replays(net)
    net(torch.randn(7, 4))[0].sum().backward()
    assert net.b.weight.grad is None
    assert replays(net) == before + 4


def test_the_hooks_of_a_weight_outside_the_loss_are_called_only_if_it_gets_a_gradient_elsewhere(graph_devices):
    def add_hooks(model):
        seen = []
        for name, weight in model.named_parameters():
            weight.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
            weight.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
        torch.autograd.graph.register_multi_grad_hook(list(model.parameters()), lambda _: seen.append("all"))
        return seen

    def observe(model):
        return sorted(model.seen), [
            [type(hook).__name__ for hook in w._backward_hooks.values()] for w in model.parameters()
        ]

    build = model_of(lambda self, x: (self.a(x), self.b(x)))

    def hooked_build(device):
        model = build(device)
        model.seen = add_hooks(model)
        return model

    follows_with_replays(
        hooked_build, graph_devices, call=lambda net, model, x: net(x)[0] + model.b.bias.sum(), observe=observe
    )


def test_gradient_at_a_hooked_layer(graph_devices):
    follows_with_replays(model_of(layers, store=hooked), graph_devices, call=saliency)


def test_capture_does_not_advance_buffers(graph_devices):
    graphed, plain = (
        fxdp.parallelize(m, graph_devices, cuda_graphs=on) for m, on in twins(normalised()(graph_devices[0]))
    )
    for _ in range(4):
        x = torch.randn(8, 4)
        for net in (graphed, plain):
            net(x).square().sum().backward()
    assert replays(graphed) > 0
    assert graphed.norm.num_batches_tracked == 4
    assert_same(graphed.state_dict(), plain.state_dict())


def twins(model):
    return (model, True), (copy.deepcopy(model), False)


def test_dropout_is_that_of_the_ungraphed_path_even_when_backward_recomputes(graph_devices):
    model = model_of(lambda self, x: self.b(F.dropout(self.a(x))))(graph_devices[0])
    runs = []
    for net in (fxdp.parallelize(m, graph_devices, cuda_graphs=on) for m, on in twins(model)):
        torch.manual_seed(1)
        outputs = []
        for _ in range(4):
            outputs.append(net(torch.ones(64, 4)))
            outputs[-1].sum().backward(retain_graph=True)
            outputs[-1].square().sum().backward()
        runs.append((outputs, gradients(net), replays(net) > 0))
    assert_same(runs[0][:2], runs[1][:2])
    outputs, _, was_replayed = runs[0]
    assert was_replayed
    assert not torch.equal(outputs[-1], outputs[-2])
    assert not torch.equal(outputs[-1][:32], outputs[-1][32:])


def test_checkpointed_block(graph_devices):
    follows_with_replays(model_of(lambda self, x: checkpoint(layers, self, x, use_reentrant=False)), graph_devices)


DRAWS = {
    "dropout": F.dropout,
    "fused dropout": lambda h: torch.native_dropout(h.mT, 0.3, True)[0].mT.view(len(h), -1).view_as(h),
    "in place": lambda h: F.dropout(h * 2, inplace=True),
    "attention": lambda h: F.scaled_dot_product_attention(*[h.repeat(1, 1, 4)[:, None]] * 3, dropout_p=0.4)[
        :, 0, :, :4
    ],
    "drop path": lambda h: h * h.new_empty(len(h), 1, 1).bernoulli_(0.5).div_(0.5),
    "noise": lambda h: h * torch.randn_like(h).mul_(2),
    "rrelu": lambda h: F.rrelu(h, training=True),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_in_a_checkpointed_block_are_those_of_its_forward(graph_devices, draw):
    def block(self, x):
        return self.b(DRAWS[draw](self.a(DRAWS[draw](x)).tanh()))

    model = model_of(lambda self, x: checkpoint(block, self, self.a(x), use_reentrant=False))(graph_devices[0])
    x, runs = torch.randn(8, 5, 4), []
    for net in (fxdp.parallelize(m, graph_devices, cuda_graphs=on) for m, on in twins(model)):
        torch.manual_seed(1)
        outputs = []
        for _ in range(4):
            outputs.append(net(x))
            outputs[-1].square().sum().backward()
        runs.append((outputs, gradients(net), replays(net)))
    assert_same(runs[0][:2], runs[1][:2])
    outputs, _, count = runs[0]
    assert count >= 3 * 2 * 2  # forward and backward on each replica, from the second step on
    assert not torch.equal(outputs[-1], outputs[-2])


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, step: model.a.weight.data.mul_(1.1),
        lambda model, step: step == 3 and setattr(model.a.weight, "data", model.a.weight.data + 1),
        lambda model, step: model.a.requires_grad_(step < 3),
        lambda model, step: setattr(model, "heat", 1.0 + step // 2),
        lambda model, step: model.masks.__setitem__(0, model.masks[0] + 1),
    ],
    ids=["through data", "new memory", "frozen", "number", "hidden tensor"],
)
def test_edits_between_replays(graph_devices, edit):
    build = model_of(
        lambda self, x: layers(self, x * self.masks[0]) / self.heat,
        heat=lambda _: 1.0,
        masks=lambda model: [torch.ones_like(model.a.bias).detach()],
    )
    follows_with_replays(build, graph_devices, between=edit, rows=(7,) * 8)


def test_weight_changed_between_forward_and_backward_raises_as_on_one_device(graph_devices):
    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices)
    for _ in range(3):
        net(torch.randn(6, 4)).sum().backward()
    loss = net(torch.randn(6, 4)).sum()
    with torch.no_grad():
        net.b.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_grad_and_inference_mode_beside_training(graph_devices):
    def call(net, model, x):
        with torch.inference_mode():
            inferred = net(x)
        with torch.no_grad():
            evaluated = net(x)
        return inferred.clone(), evaluated, net(x)

    follows_with_replays(model_of(layers), graph_devices, call=call)


@pytest.mark.parametrize("has_grad", [True, False])
def test_forward_mode_tangents_are_not_replayed_away(graph_devices, has_grad):
    def call(net, model, x):
        with torch.set_grad_enabled(has_grad):
            plain = net(x).detach()
            with forward_ad.dual_level():
                return plain, forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos()))).tangent

    follows_with_replays(model_of(layers), graph_devices, call=call)


def test_recordings_are_bounded_when_shapes_keep_changing(graph_devices, monkeypatch):
    change_costs(monkeypatch.setattr, graphed_shapes=3)
    net = follows_with_replays(model_of(layers), graph_devices, rows=[rows for rows in range(2, 10) for _ in range(2)])
    assert replays(net) == 3 * 4


@pytest.mark.parametrize("failing_call", [1, 2, 3, 5, 7])
def test_running_out_of_memory_in_capture_falls_back(graph_devices, monkeypatch, failing_call):
    capture, calls = recording.ReplicaStream.capture, []

    def failing_capture(stream, work):
        def fail_at_the_end():
            result = work()
            calls.append(stream)
            if len(calls) == failing_call:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return result

        return capture(stream, fail_at_the_end)

    monkeypatch.setattr(recording.ReplicaStream, "capture", failing_capture)
    with pytest.warns(fxdp.FxdpWarning, match="could not capture CUDA graphs.*out of memory"):
        build = model_of(lambda self, x: self.b((hidden := self.a(x)) - hidden.mean(0)))
        follows_with_replays(build, graph_devices, rows=(7, 7, 7, 5, 5, 5), tolerance=1e-3)


def waits_for_the_device(x):
    return x * (x.sum().item() != 0.5)


def test_an_operator_that_breaks_the_capture_falls_back(graph_devices, monkeypatch):
    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices)
    x = torch.randn(6, 4, device=graph_devices[0])
    net(x)
    forward = net.replica_1.body.forward
    monkeypatch.setattr(net.replica_1.body, "forward", lambda *args: tuple(map(waits_for_the_device, forward(*args))))
    with pytest.warns(fxdp.FxdpWarning, match="could not capture CUDA graphs"):
        assert_same(net(x), net.module(x))
    monkeypatch.delattr(net.replica_1.body, "forward")
    before = replays(net)
    for _ in range(3):
        assert_same(net(x[:4]), net.module(x[:4]))
    assert replays(net) > before


def test_sparse_gradients_take_the_ungraphed_path(graph_devices):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)).to(graph_devices[0])
    twin, net = copy.deepcopy(model), fxdp.parallelize(model, graph_devices)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxdp.FxdpWarning)
        for _ in range(3):
            words = torch.randint(9, (6,), device=graph_devices[0])
            for module in (net, twin):
                module(words).square().sum().backward()
    assert model[0].weight.grad.is_sparse
    assert_same(model[0].weight.grad.to_dense(), twin[0].weight.grad.to_dense())


def test_dropping_the_net_frees_its_graphs(graph_devices):
    net = follows_with_replays(model_of(layers), graph_devices)
    pool = weakref.ref(net._dispatcher._resources.graphs._pool)
    del net
    gc.collect()
    assert pool() is None


def test_graph_memory_stays_under_the_cap(graph_devices):
    uncapped = follows_with_replays(model_of(layers), graph_devices)
    cap = fxdp.report(uncapped).graph_bytes
    with pytest.warns(fxdp.FxdpWarning, match="max_graph_bytes allows"):
        net = follows_with_replays(
            model_of(layers), graph_devices, rows=(7, 7, 900, 900, 7, 7, 900), max_graph_bytes=cap
        )
    assert 0 < fxdp.report(net).graph_bytes <= cap


def test_lengths_that_vary_share_a_trace_and_the_graphs_memory(graph_devices):
    net = follows_with_replays(model_of(layers), graph_devices, of_lengths(*[3, 9, 5, 7] * 4), rows=(6,) * 16)
    assert fxdp.report(net).traces == 2


def test_a_selection_by_mask_leaves_the_stages_before_it_graphed(graph_devices):
    def masked(out, target):
        return F.cross_entropy(out[target > 0], target[target > 0])

    follows_with_replays(model_of(layers), graph_devices, labelled, criterion=lambda: masked, rows=(9,) * 5)
    follows_with_replays(model_of(lambda self, x: self.b(self.a(x)[x[:, 0] > 0])), graph_devices)


def test_the_callers_batch_may_be_refilled_before_a_recomputed_backward(graph_devices):
    def call(net, model, x):
        batch = x.clone()
        out = net(batch)
        batch.zero_()
        (slope,) = torch.autograd.grad(out.square().sum(), model.a.weight, create_graph=True)
        return slope

    follows_with_replays(model_of(lambda self, x: layers(self, x + 1)), graph_devices, call=call)


@pytest.mark.filterwarnings("ignore:.*scalar")
@pytest.mark.parametrize("rows", [2, 7, 8])
def test_data_parallel_replays_each_shards_own_work(graph_devices, rows, request):
    if graph_devices[0].type == "cpu":
        graph_devices = request.getfixturevalue("devices")[:2]

    def forward(self, x, target):
        logits = self.b(self.norm(self.a(x - x.mean(0))[:, :, None] * self.ramp).sum(2))
        return {"loss": F.cross_entropy(logits, target), "logits": logits}

    def build(device):
        torch.manual_seed(0)
        model = model_of(forward, norm=lambda _: nn.BatchNorm1d(4))(device)
        model.register_buffer("ramp", torch.arange(3.0, device=device))
        return model

    ids = [device.index for device in graph_devices]
    ours, stock = fxdp.DataParallel(build(graph_devices[0]), ids), nn.DataParallel(build(graph_devices[0]), ids)
    found = {ours: [], stock: []}
    for _ in range(5):
        batch = labelled(rows)
        for net, steps in found.items():
            net.zero_grad()
            output = net(**batch)
            output["loss"].mean().backward()
            steps.append((output, gradients(net), net.module.norm.running_mean.clone()))
    assert_same(found[ours], found[stock], tolerance=1e-3)
    assert replays(ours) > 0
