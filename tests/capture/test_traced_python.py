"""The graph form follows the code exactly or leaves it to plain Python, and common constructs stay in one graph."""

import copy
import functools
import logging
import os
import random
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import virtual
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")

trains = functools.partial(assert_trains_like_one_device, capture="auto")


# --- Custom autograd functions ---


def scaling_backward(factor):
    def forward(ctx, x, owner=None):
        ctx.owner = owner
        return x.clone()

    methods = {"forward": forward, "backward": lambda ctx, grad: (grad * factor(ctx, grad), None)}
    return type("Scaled", (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()})


@pytest.mark.parametrize("factor", [lambda _, g: 1 / len(g), lambda _, g: g.size(0), lambda _, g: 1 / g.numel()])
def test_a_backward_that_reads_the_batch_size(devices, factor):
    class PerRow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * factor(ctx, grad)

    assert_trains_like_one_device(model_of(lambda self, x: self.b(PerRow.apply(self.a(x)))), devices)


class Schedule:
    factor = 1.0


SETTINGS = {"factor": 1.0}
LATE_READS = {
    "an argument": lambda ctx, grad: ctx.owner.factor,
    "a class": lambda ctx, grad: Schedule.factor,
    "a global": lambda ctx, grad: SETTINGS["factor"],
}


@pytest.mark.parametrize("name", LATE_READS)
def test_a_backward_that_reads_a_setting_sees_it_as_it_is_then(devices, name):
    function = scaling_backward(LATE_READS[name])

    def call(net, model, x):
        model.factor = Schedule.factor = SETTINGS["factor"] = 1.0
        output = net(x)
        model.factor = Schedule.factor = SETTINGS["factor"] = -2.0
        return output

    build = model_of(lambda self, x: self.b(function.apply(self.a(x), self if name == "an argument" else None)))
    trains(build, devices, call=call)


# --- State that Dynamo does not follow ---


def test_an_environment_variable_that_a_helper_reads(devices, monkeypatch):
    def setting(name):
        return int(os.getenv(name, "1"))

    build = model_of(lambda self, x: layers(self, x) * setting("GA" + "IN".lower().upper()))
    assert_trains_like_one_device(build, devices, between=lambda _, step: monkeypatch.setenv("GAIN", str(step + 2)))


def test_a_dict_whose_items_are_its_attributes(devices):
    class Settings(dict):
        def __init__(self, **entries):
            super().__init__(**entries)
            self.__dict__ = self

    def forward(self, x):
        self.config.step += 1
        return layers(self, x) * self.config["step"]

    trains(model_of(forward, config=lambda _: Settings(step=1)), devices)


def test_a_cached_table_is_drawn_once(devices):
    table = lambda _: functools.lru_cache(lambda n: torch.randn(n, n, device=devices[0]))  # noqa: E731
    trains(model_of(lambda self, x: layers(self, x @ self.table(4)), table=table), devices)


def test_a_cached_number_stays_in_the_graph_until_it_would_be_stale(devices):
    def build(device):
        model = model_of(lambda self, x: layers(self, x) * self.gains[0](2), base=lambda _: 3)(device)
        model.gains = [functools.lru_cache(lambda n: n * model.base)]
        return model

    assert_trains_like_one_device(build, devices)
    trains(build, devices, between=lambda model, step: setattr(model, "base", 3 + step))


def test_a_weight_that_is_restored_after_its_use(devices):
    def forward(self, x):
        real = self.b.weight.data.clone()
        self.b.weight.data.sign_()
        out = layers(self, x)
        self.b.weight.data.copy_(real)
        return out

    trains(model_of(forward), devices, spread=False)


def test_results_share_memory_as_on_one_device(devices):
    def forward(self, x):
        scores = layers(self, x).detach()
        return x.view(-1, 2, 2), scores, scores[:, 0]

    def call(net, model, x):
        view, scores, column = net(x)
        view.zero_(), column.zero_()
        return x, scores

    assert_trains_like_one_device(model_of(forward), devices, call=call)


# --- Errors ---


def test_a_failing_operation_runs_the_finally_and_only_the_effects_before_it(devices):
    def forward(self, x, y):
        self.began += 1
        real = self.a.weight.data.clone()
        self.a.weight.data.sign_()
        try:
            loss = F.cross_entropy(layers(self, self.first(x)), y)
        finally:
            self.a.weight.data.copy_(real)
        self.ended += 1
        return loss + self.second(x).mean()

    def call(net, model, x, y):
        try:
            return net(x, y).detach()
        except (IndexError, RuntimeError) as error:
            return type(error)

    def inputs(rows):
        return torch.randn(rows, 4), torch.arange(rows) % (9 if rows == 5 else 3)

    members = dict.fromkeys(("began", "ended"), lambda _: 0) | dict.fromkeys(
        ("first", "second"), lambda _: nn.BatchNorm1d(4)
    )
    options = {"call": call, "observe": lambda model: (model.began, model.ended), "spread": False}
    assert_trains_like_one_device(model_of(forward, **members), devices, inputs, rows=(6, 5, 6), **options)


def test_an_except_catches_what_an_operation_raises(devices):
    def forward(self, x, ids):
        noise = torch.randn(4, device=x.device) + random.uniform(0, 1)
        try:
            extra = self.table(ids)
        except IndexError:
            extra = self.table(ids.clamp(max=6))
        return layers(self, x + extra + noise)

    build, inputs = (
        model_of(forward, table=lambda _: nn.Embedding(7, 4)),
        lambda n: (torch.randn(n, 4), torch.arange(n)),
    )
    options = {"between": lambda _, step: random.seed(step), "spread": False}
    assert fxdp.report(trains(build, devices, inputs, rows=(7, 9, 6), **options)).form == "graph"
    assert fxdp.report(trains(build, devices, inputs, rows=(9,) * 6, **options)).form == "islands"


DISTRIBUTIONS = {
    "scale": lambda h, x: torch.distributions.Normal(h, x).log_prob(x),
    "probs": lambda h, x: torch.distributions.Bernoulli(x).entropy() * h,
    "logits": lambda h, x: torch.distributions.Categorical(logits=h + x.log()).entropy(),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions_check_their_arguments_in_a_graph(devices, name, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile turns it off
    model = model_of(lambda self, x: DISTRIBUTIONS[name](self.a(x), x))(devices[0])
    net, x = fxdp.parallelize(model, devices, capture="graph"), torch.rand(6, 4, device=devices[0]) / 2 + 0.1
    assert_same(net(x), model(x))
    with pytest.raises(ValueError, match=f"Expected parameter {name}"):
        net(-x)


def test_a_call_leaves_the_checks_of_distributions_on():
    script = """
import torch, fxdp
fxdp.parallelize(torch.nn.Linear(2, 2), ["cpu", "cpu"], capture="graph")(torch.ones(4, 2))
torch.distributions.Normal(0.0, -1.0)
"""
    assert (
        "ValueError: Expected parameter scale"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


# --- Messages ---


LOG = logging.getLogger("model")


def logs_a_buffer(self, x):
    LOG.warning("step %s", self.step)
    self.step.add_(1)
    return layers(self, x)


def logs_a_list(self, x):
    LOG.warning("done: %s", done := ["a"])
    done.append("b")
    return layers(self, x)


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
@pytest.mark.parametrize("forward", [logs_a_buffer, logs_a_list])
def test_a_record_shows_its_values_as_they_were_at_its_line(forward, monkeypatch):
    seen, handler = [], logging.Handler()
    handler.emit = lambda record: seen.append(record.getMessage())
    monkeypatch.setattr(LOG, "handlers", [handler])
    build = model_of(forward, step=lambda _: torch.tensor(0))
    build("cpu")(torch.randn(6, 4))
    fxdp.parallelize(build("cpu"), ["cpu"] * 2)(torch.randn(6, 4))
    assert seen[1] == seen[0]


def test_log_records_and_warnings_come_from_their_own_lines(devices, caplog):
    log = logging.getLogger("model")

    def forward(self, x):
        log.warning("got %d rows", len(x))
        log.debug("hidden")
        logging.error(f"of width {x.shape[1]}")
        warnings.warn("old", FutureWarning, stacklevel=1)
        return layers(self, x)

    def messages(subject):
        caplog.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for rows in (6, 6, 9):
                subject(torch.randn(rows, 4, device=devices[0]))
        records = [
            (r.getMessage(), r.levelname, r.pathname, r.lineno, r.funcName)
            for r in caplog.records
            if r.name in ("model", "root")
        ]
        return records, [(str(w.message), w.filename, w.lineno) for w in caught if w.category is FutureWarning]

    model = model_of(forward)(devices[0])
    net, expected = fxdp.parallelize(model, devices, capture="graph"), messages(model)
    assert messages(net) == expected and list(map(len, expected)) == [6, 3]
    assert fxdp.report(net).traces == 1


# --- Checkpoints ---


def counting_block(self, h):
    self.runs += 1
    return h.tanh()


BLOCKS = {
    "side effects": lambda self, h: checkpoint(functools.partial(counting_block, self), h, use_reentrant=False),
    "gradient mode": lambda self, h: checkpoint(lambda y: y * (1 + torch.is_grad_enabled()), h, use_reentrant=True),
    "a list out": lambda self, h: h + checkpoint(lambda y: (y * 2, [y.sin()]), h, use_reentrant=True)[1][0],
    "a list in": lambda self, h: checkpoint(lambda y, rest: y * rest[0], h, [self.a.bias], use_reentrant=True),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs_twice_as_on_one_device(devices, name):
    build = model_of(lambda self, x: self.b(BLOCKS[name](self, self.a(x))), runs=lambda _: 0)
    trains(build, devices, observe=lambda model: model.runs)


def test_a_checkpoint_around_a_net_with_side_effects(devices):
    build = model_of(lambda self, x: self.b(counting_block(self, self.a(x))), runs=lambda _: 0)
    trains(build, devices, observe=lambda m: m.runs, call=lambda net, _, x: checkpoint(net, x, use_reentrant=False))


# --- Whole capture ---


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_returned", [False, True])
def test_requires_grad_on_an_intermediate(devices, is_reentrant, is_returned):
    def forward(self, x):
        hidden = self.a(x)
        out = checkpoint(self.b, hidden, use_reentrant=is_reentrant)
        return (out, hidden) if is_returned else (out,)

    def freeze(model):
        model.a.requires_grad_(False).register_forward_hook(
            lambda layer, args, out: (out.requires_grad_(True), None)[1]
        )

    def call(net, model, x):
        (results := net(x))[0].square().sum().backward()
        return [(result.is_leaf, result.is_leaf and result.grad) for result in results]

    assert_trains_like_one_device(model_of(forward, frozen=freeze), devices, call=call)


@pytest.mark.parametrize("is_in_block", [False, True])
def test_an_assignment_to_requires_grad(devices, is_in_block):
    def block(self, x):
        bias = torch.zeros(1, 4, device=x.device)
        bias.requires_grad = True
        return self.b(x + bias), bias

    def forward(self, x):
        out, bias = checkpoint(block, self, self.a(x), use_reentrant=False) if is_in_block else block(self, self.a(x))
        return out + bias.sum(), bias

    def call(net, model, x):
        out, bias = net(x)
        out.square().sum().backward()
        return out.detach(), bias.is_leaf, bias.grad

    assert_trains_like_one_device(model_of(forward), devices, call=call)


class Config:
    def __init__(self):
        self.gains, self.names, self.inner = [1.0, 2.0], {"act": "tanh"}, None


def test_a_deep_copy_of_a_config(devices):
    def forward(self, x):
        config = copy.deepcopy(self.config)
        config.gains[0] += 1
        return layers(self, x) * config.gains[0] * len(config.names["act"]), config

    def edit(model, step):
        model.config.gains[0] = 1.0 + step

    build = model_of(forward, config=lambda _: Config())
    assert_trains_like_one_device(build, devices, between=edit, observe=lambda model: list(model.config.gains))


def test_a_deep_copy_of_an_edited_copy(devices):
    def forward(self, x):
        first = copy.deepcopy(self.config)
        first.depth = 3
        del first.inner
        second = copy.deepcopy(first)
        second.depth += 1
        return layers(self, x) * (first.depth + 10 * second.depth + 100 * hasattr(second, "inner")), vars(second)

    net = assert_trains_like_one_device(model_of(forward, config=lambda _: Config()), devices, rows=(7,) * 4)
    assert fxdp.report(net).traces == 1


def test_a_deep_copy_of_a_copy_with_changed_contents_is_not_traced_in_each_call(devices):
    def forward(self, x):
        first = copy.deepcopy(self.config)
        first.gains.append(3.0)
        return layers(self, x) * sum(copy.deepcopy(first).gains)

    build = model_of(forward, config=lambda _: Config())
    assert fxdp.report(assert_trains_like_one_device(build, devices, capture="auto", rows=(7,) * 6)).traces < 4


CONTEXT = Config()


@pytest.mark.parametrize("is_restored", [True, False])
def test_a_checkpointed_block_that_sets_a_global_context(devices, is_restored):
    def block(self, x):
        outer, CONTEXT.inner = CONTEXT.inner, {"gain": 1 + (CONTEXT.inner or {"gain": 0})["gain"]}
        try:
            return layers(self, x) * CONTEXT.inner["gain"]
        finally:
            if is_restored:
                CONTEXT.inner = outer

    def call(net, model, x):
        CONTEXT.inner = None
        (output := net(x)).sum().backward()
        return output.detach(), CONTEXT.inner

    build = model_of(lambda self, x: checkpoint(block, self, x, use_reentrant=False))
    net = assert_trains_like_one_device(build, devices, call=call, capture="auto")
    assert fxdp.report(net).form == ("graph" if is_restored else "islands")


def test_a_checkpoint_within_a_block_that_has_set_a_global_context_is_not_captured(devices):
    def block(self, x):
        CONTEXT.inner = {}
        try:
            return checkpoint(layers, self, x, use_reentrant=False)
        finally:
            CONTEXT.inner = None

    CONTEXT.inner = None
    build = model_of(lambda self, x: checkpoint(block, self, x, use_reentrant=False))
    assert fxdp.report(assert_trains_like_one_device(build, devices, capture="auto")).form == "islands"


SKIPS = {
    "torch": lambda p: torch.rand([]) < p,
    "swapped": lambda p: p > torch.rand(1),
    "kept": lambda p: not torch.rand(1)[0] >= p,
    "item": lambda p: torch.rand(1).item() < p,
    "random": lambda p: random.random() < p,
    "uniform": lambda p: random.uniform(0, 1) < p,
}


@pytest.mark.parametrize("name", SKIPS)
def test_layerdrop_at_zero_stays_in_the_graph_and_still_draws(devices, name):
    build = model_of(lambda self, x: self.b(x if SKIPS[name](self.rate) else self.a(x)), rate=lambda _: 0.0)
    options = {"observe": lambda _: (torch.rand(1), random.random()), "rows": (7,) * 5}
    capture = "auto" if name in ("random", "uniform") and torch.__version__ < "2.14" else "graph"
    assert_trains_like_one_device(build, devices, between=lambda _, step: random.seed(step), capture=capture, **options)
    trains(build, devices, between=lambda m, step: (random.seed(step), setattr(m, "rate", step / 4)), **options)


RECURRENT = {
    "lstm": functools.partial(nn.LSTM, num_layers=2, batch_first=True),
    "projected, both ways": functools.partial(nn.LSTM, proj_size=2, bidirectional=True, num_layers=2),
    "gru": functools.partial(nn.GRU, num_layers=3, batch_first=True, bias=False),
    "time-major gru": nn.GRU,
    "relu": functools.partial(nn.RNN, nonlinearity="relu", batch_first=True),
}


def recurrent_model(name):
    def forward(self, x, state=None):
        out, state = self.rnn(x, state)
        return self.b(out), state

    return model_of(forward, rnn=lambda _: RECURRENT[name](4, 4))


def sequences(name):
    is_batch_first = RECURRENT[name](4, 4).batch_first
    return lambda rows: (torch.randn(*(rows, 2 * rows - 9)[:: 1 if is_batch_first else -1], 4),)


def two_chunks(net, model, x):
    return net(x, net(x)[1])


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_takes_any_length_in_two_traces(devices, name):
    options = {"dim": int(not RECURRENT[name](4, 4).batch_first), "rows": (6, 7, 8, 10, 11)}
    assert (
        fxdp.report(assert_trains_like_one_device(recurrent_model(name), devices, sequences(name), **options)).traces
        == 2
    )


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_with_its_state_needs_no_option(devices, name):
    net = assert_trains_like_one_device(
        recurrent_model(name), devices, sequences(name), call=two_chunks, rows=(6, 7, 8)
    )
    assert fxdp.report(net).spread == 1


@pytest.mark.filterwarnings("error:RNN module weights", "error::fxdp.FxdpWarning")
@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_recurrent_layer_in_cuda_graphs(graph_devices, monkeypatch, name, dtype):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # simulated graphs cannot replay its workspace

    def call(net, model, x):
        with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
            return net(x)

    options = {"call": call, "rows": (7,) * 3, "tolerance": 5e-2 if dtype else 2e-3}
    assert fxdp.report(
        assert_trains_like_one_device(recurrent_model(name), graph_devices, sequences(name), **options)
    ).graph_replays


def test_dropout_between_recurrent_layers_differs_between_replicas_and_steps(graph_devices):
    net = fxdp.parallelize(nn.GRU(4, 32, 2, dropout=0.5, batch_first=True), graph_devices, capture="graph")
    with torch.no_grad():
        rows = [tuple(row.tolist()) for _ in range(4) for row in net(torch.ones(4, 3, 4))[0][:, -1]]
    assert len(set(rows)) == len(rows)


# --- The analysis ---


def definite(h):
    return h[:, :, None] * h[:, None] + torch.eye(4, device=h.device) * torch.arange(1, 5, device=h.device)


LINALG = {
    "inv": lambda m, h: torch.linalg.inv(m).sum(1),
    "cholesky": lambda m, h: torch.linalg.cholesky(m).sum(1),
    "solve": lambda m, h: torch.linalg.solve(m, h),
    "solve matrices": lambda m, h: torch.linalg.solve(m, m.sin()).sum(1),
    "solve_triangular": lambda m, h: torch.linalg.solve_triangular(m, h[..., None], upper=True)[..., 0],
    "cholesky_solve": lambda m, h: torch.cholesky_solve(h[..., None], m.tril())[..., 0],
    "det": lambda m, h: h * torch.linalg.det(m)[:, None],
    "slogdet": lambda m, h: h * torch.linalg.slogdet(m)[1][:, None],
    "eigvalsh": lambda m, h: torch.linalg.eigvalsh(m),
    "eigh": lambda m, h: torch.linalg.eigh(m)[1].square()[:, 0],
    "svdvals": lambda m, h: torch.linalg.svdvals(m),
    "svd": lambda m, h: torch.linalg.svd(m)[0].square()[:, 0],
    "qr": lambda m, h: torch.linalg.qr(m)[1].sum(1),
    "matrix_exp": lambda m, h: torch.linalg.matrix_exp(m / 9).sum(1),
    "pinv": lambda m, h: torch.linalg.pinv(m).sum(1),
    "matrix_norm": lambda m, h: h * torch.linalg.matrix_norm(m, "nuc")[:, None],
}


@pytest.mark.parametrize("name", LINALG)
def test_batched_linear_algebra_is_spread(name):
    build = model_of(lambda self, x: self.b(LINALG[name](definite(h := self.a(x)), h)))
    net = assert_trains_like_one_device(build, ["cpu"] * 3, rows=(12, 7, 5), tolerance=1e-3)
    assert not [row for row in fxdp.report(net).rows if "may mix" in row.found] and fxdp.report(net).form == "graph"


@pytest.mark.parametrize("function", [lambda h: torch.linalg.qr(h)[0], lambda h: torch.linalg.pinv(h).T])
def test_linear_algebra_across_the_batch_is_not(function):
    trains(model_of(lambda self, x: self.b(function(self.a(x)))), ["cpu"] * 3, rows=(12, 7), tolerance=1e-3)


ROW_NUMBERS = {
    "on the host": lambda x, k: torch.arange(len(x)).view(-1, 1).repeat(1, k).view(-1),
    "on the device": lambda x, k: torch.arange(len(x), device=x.device).view(-1, 1).repeat([1, k]).view(-1).long(),
    "moved": lambda x, k: torch.arange(len(x)).to(x.device).repeat_interleave(k),
    "cast": lambda x, k: torch.arange(len(x), device=x.device).float()[:, None].expand(-1, k).reshape(-1).int().long(),
}


@pytest.mark.parametrize("name", ROW_NUMBERS)
@pytest.mark.parametrize("is_order_on_host", [False, True])
def test_an_index_made_from_row_numbers_moves_no_activation(devices, name, is_order_on_host):
    def forward(self, x):
        for _ in range(2):
            x = self.a(x)[ROW_NUMBERS[name](x, 500), self.order.repeat(len(x))].view(len(x), -1, 4)
        return x.mean(1)

    order = lambda model: torch.randperm(500).to("cpu" if is_order_on_host else model.a.weight.device)  # noqa: E731
    build, inputs = model_of(forward, order=order), lambda rows: (torch.randn(rows, 500, 4),)
    net = assert_trains_like_one_device(build, devices, inputs)
    virtual.traffic.clear()
    net(*inputs(9)).sum().backward()
    assert virtual.traffic[0] < 500 * 4 * 4


def test_row_numbers_in_blocks_and_as_the_target_of_a_write(devices):
    def forward(self, x):
        rows, hidden = torch.arange(len(x), device=x.device).repeat(2), self.a(x)
        picked = hidden[rows].view(2, len(x), 4)
        hidden = hidden.index_put((rows, torch.zeros_like(rows)), picked[..., 1].flatten(), accumulate=True)
        return self.b(picked * hidden)

    assert_trains_like_one_device(model_of(forward), devices)
