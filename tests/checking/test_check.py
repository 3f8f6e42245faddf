"""`fxdp.check` finds real differences, raises no false alarm, and leaves no trace."""

import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import virtual
from fxdp.checking.noise import FixedNoise
from fxdp.checking.precision import without_tf32
from fxdp.runtime.shards import Split
from tests.support.noisy_models import NOISY, deep_network, every_noise
from tests.support.parity import layers, model_of


def checked(forward, devices, *args, members=None, capture="eager", **options):
    model = model_of(forward, **(members or {}))(devices[0])
    return fxdp.check(fxdp.parallelize(model, devices, capture=capture, **options), *(args or [torch.randn(7, 4)]))


def options_in(result):
    return [(advice.option, advice.value) for advice in result.advice]


def text(result):
    return " ".join(str(result).split())


def centred(self, x):
    hidden = self.a(x)
    return self.b(hidden - hidden.mean(0))


def test_a_sound_model_is_ok_and_really_ran_on_every_device(devices, capture):
    model = model_of(layers, unused=lambda _: nn.Linear(1, 1))(devices[0])
    net = fxdp.parallelize(model, devices, criterion=nn.CrossEntropyLoss(), capture=capture)
    virtual.products.clear()
    result = fxdp.check(net, torch.randn(7, 4, requires_grad=True), target=torch.randint(3, (7,)))
    assert result.ok and result and not result.not_compared and not result.advice
    assert {"loss", "a.weight", "unused.bias", "input x"} <= {found.name for found in result.comparisons}
    assert result.report.form == {"eager": "replica"}.get(capture, capture)
    assert all(virtual.products[device.index] for device in devices)
    assert text(result).startswith("OK") and "7 of 7 same" in text(result)


def test_batchnorm_is_traced_and_the_advice_works(devices, capture):
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Dropout(), nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(True)), nn.Linear(4, 2)
    )
    x = torch.randn(9, 4)
    result = fxdp.check(fxdp.parallelize(model, devices, capture=capture, sync_batchnorm=False), x)
    assert not result.ok and not result
    assert (result.layer, options_in(result)) == ("2.0", [("sync_batchnorm", True)])
    assert {found.part for found in result.differences} == {"outputs", "gradients", "buffers"}
    assert "2.0 (BatchNorm1d)" in text(result) and "Try sync_batchnorm=True" in text(result)
    assert fxdp.check(fxdp.parallelize(model, devices, capture=capture, sync_batchnorm=True), x).ok


def test_a_difference_before_or_behind_batchnorm_is_still_traced(devices):
    members = {"norm": lambda _: nn.BatchNorm1d(3)}
    assert checked(lambda self, x: self.norm(centred(self, x)), devices, members=members).layer == "b"

    def forward(self, x):
        return self.norm(torch.eye(3, device=x.device)).sum(0) + centred(self, x)

    assert checked(forward, devices, members=members).layer == "b"


def test_mixing_between_layers_is_traced_to_the_next_one(devices):
    result = checked(centred, devices)
    assert (result.layer, options_in(result)) == ("b", [("capture", "auto")])
    assert "its input differs" in result.finding


def test_a_batch_merged_behind_another_axis_is_not_blamed(devices):
    def forward(self, x):
        hidden = self.a(x.transpose(0, 1).reshape(-1, 4)).view(5, -1, 4).sum(0)
        return self.b(hidden.softmax(0))

    assert checked(forward, devices, torch.randn(7, 5, 4)).layer == "b"


def test_a_sum_that_was_averaged_gets_the_out_dims_that_cure_it(devices):
    def forward(self, x):
        return {"logits": layers(self, x), "total": layers(self, x).exp().sum()}

    result = checked(forward, devices)
    assert result.layer is None and options_in(result)[0] == ("out_dims", {"total": "sum"})
    assert checked(forward, devices, out_dims={"total": "sum"}).ok


def test_a_loss_that_skips_labels_is_sent_to_criterion(devices):
    labels = torch.tensor([0, -100, -100, 1, 2, 0, 1])
    result = checked(lambda self, x, y: F.cross_entropy(layers(self, x), y), devices, torch.randn(7, 4), labels)
    assert options_in(result)[0] == ("criterion", ...)


def test_a_table_that_was_split_gets_the_in_dims_that_cure_it(devices):
    def forward(self, x, table):
        return layers(self, x + table.sum(0))

    args = torch.randn(7, 4), torch.randn(7, 4)
    result = checked(forward, devices, *args)
    assert (result.layer, options_in(result)[0]) == ("a", ("in_dims", {"table": None}))
    assert checked(forward, devices, *args, in_dims={"table": None}).ok


def test_a_sequence_that_was_split_gets_the_dim_that_cures_it(devices):
    def forward(self, x):
        return self.b(self.rnn(x)[0])

    x, members = torch.randn(7, 8, 4), {"rnn": lambda _: nn.GRU(4, 4, 2, dropout=0.5)}
    result = checked(forward, devices, x, members=members)
    assert (result.layer, options_in(result)[0]) == ("rnn", ("dim", 1))
    assert checked(forward, devices, x, members=members, dim=1).ok


def test_roles_that_the_module_has_learnt_hold_in_the_check(devices):
    model = model_of(lambda self, x, table: layers(self, x + table.sum(0)))(devices[0])
    net, table = fxdp.parallelize(model, devices, capture="eager"), torch.randn(7, 4)
    net(torch.randn(8, 4), table)
    assert fxdp.check(net, torch.randn(7, 4), table).ok


def test_a_fault_in_backward_alone_is_traced(devices):
    def forward(self, x):
        hidden = self.a(x)
        return self.b(hidden + (hidden - hidden.detach()) / len(x))

    result = checked(forward, devices)
    assert result.layer == "a" and {found.name for found in result.differences} == {"a.weight", "a.bias"}


def test_a_gradient_that_should_be_none_is_a_difference(devices):
    result = checked(lambda self, x: self.b(x + 0 * self.a(x) if len(x) < 7 else x), devices)
    assert result.differences[0].remark == "float32[4, 4], but None on one device"


@pytest.mark.parametrize("registered", [True, False])
def test_state_that_follows_one_shard_is_a_difference(devices, registered):
    def forward(self, x):
        self.seen.add_(x.sum(0))
        return layers(self, x)

    def seen(module):
        zeros = torch.zeros(4, device=devices[0])
        return nn.Buffer(zeros) if registered else zeros

    result = checked(forward, devices, members={"seen": seen})
    assert [(found.part, found.name) for found in result.differences] == [("buffers", "seen")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_fault_in_fxdp_itself_is_found_even_beside_masked_entries(devices, monkeypatch, dtype):
    gather = Split.gather

    def faulty(split, parts, *args, **kwargs):
        return gather(split, [*parts[:-1], parts[-1] + 2e-3], *args, **kwargs)

    monkeypatch.setattr(Split, "gather", faulty)
    model = model_of(lambda self, x: F.pad(layers(self, x), (0, 1), value=-1e30))(devices[0]).to(dtype)
    with torch.no_grad():
        result = fxdp.check(fxdp.parallelize(model, devices), torch.randn(7, 4, dtype=dtype))
    assert not result.ok and "the fault may be in fxdp" in text(result) and "no gradients" in text(result)


def test_an_error_in_parallel_is_a_result_and_one_on_one_device_is_raised(devices):
    result = checked(lambda self, x: layers(self, x).view(7, 3), devices)
    assert not result.ok and isinstance(result.error, RuntimeError) and "in parallel raises" in text(result)
    with pytest.raises(RuntimeError, match="not due to fxdp"):
        checked(layers, devices, torch.randn(7, 5))
    with pytest.raises(fxdp.FxdpError, match="parallelize"):
        fxdp.check(nn.Linear(1, 1), torch.ones(2, 1))


def test_a_data_parallel_is_sent_to_parallelize(devices):
    net, x = fxdp.DataParallel(nn.Linear(4, 2).to(devices[0]), devices[:2]), torch.randn(4, 4)
    with pytest.raises(fxdp.FxdpError, match=r"fxdp.check\(fxdp.parallelize\(net\), x\)"):
        fxdp.check(net, x)
    result = fxdp.check(fxdp.parallelize(net), x)
    assert result.ok and len(result.report.devices) == 2


def test_a_counter_that_follows_one_shard_is_a_difference(devices):
    def forward(self, x):
        self.calls, self.seen = self.calls + 1, self.seen + len(x)
        return layers(self, x)

    result = checked(forward, devices, members={"calls": lambda _: 0, "seen": lambda _: 0})
    assert [(found.name, found.remark) for found in result.differences] == [("seen", "3, but 7 on one device")]


def test_a_call_that_splits_nothing_says_so(devices):
    assert "Nothing was split" in text(checked(layers, devices, torch.randn(1, 4)))


# --- Noise ---


def test_noise_gives_no_false_alarm(devices, capture):
    result = checked(lambda self, x: self.b(every_noise(self, x)), devices, members=NOISY, capture=capture)
    assert result.ok and not result.not_compared, result
    assert "dropout was switched off and noise was held fixed" in text(result)


def test_noise_hides_no_fault(devices):
    def forward(self, x):
        hidden = every_noise(self, x)
        return self.b(hidden - 0.01 * hidden.mean(0))

    result = checked(forward, devices, members=NOISY)
    assert not result.ok and result.layer == "b"


def test_noise_with_the_batch_on_its_last_axis_gives_no_false_alarm(devices):
    result = checked(lambda self, x: self.b(F.dropout(self.a(x).T, 0.3).T), devices)
    assert result.ok and not result.not_compared


def test_noise_that_cannot_be_held_is_named_and_the_rest_still_compared(devices):
    def forward(self, x, mixes=False):
        noise = torch.tensor(np.random.rand(2, len(x), 3).sum(0), dtype=x.dtype).to(x.device)
        return self.b(x) * noise, self.a(x.softmax(0) if mixes else x)

    result = checked(forward, devices)
    assert result.ok and {found.name for found in result.not_compared} == {"output[0]", "b.weight", "b.bias"}
    assert "3 of 6 values could not be compared" in text(result)
    assert {found.name for found in checked(forward, devices, torch.randn(7, 4), True).differences} >= {"output[1]"}


def test_other_threads_keep_their_random_numbers():
    drawn = []
    with FixedNoise().applied():
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(8)))
        thread.start()
        thread.join()
        drawn.append(torch.rand(8))
    assert [len(numbers.unique()) for numbers in (*drawn, torch.rand(8))] == [8, 1, 8]


# --- Rounding ---


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_in_a_deep_network_is_told_from_a_fault(dtype):
    model, x = deep_network(), torch.randn(8, 8, 16, 16)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        sound, faulty = (
            fxdp.check(fxdp.parallelize(model, ["cpu"] * 2, capture="eager", sync_batchnorm=sync), x)
            for sync in (True, False)
        )
    assert sound.ok, sound
    assert not faulty.ok and options_in(faulty) == [("sync_batchnorm", True)]


def test_autocast_inside_forward_is_noticed():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return layers(self, x).float()

    result = checked(forward, ["cpu"] * 3)
    assert result.ok and "in bfloat16" in text(result)


def test_nan_on_both_sides_is_not_called_a_match(devices):
    result = checked(layers, devices, torch.full((7, 4), torch.nan))
    assert {found.remark for found in result.not_compared} == {"NaN on one device too"}
    assert "4 of 5 values could not be compared" in text(result)


def test_tf32_is_off_during_a_check_and_then_as_it_was():
    def switches():
        cudnn = torch.backends.cudnn
        return torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.conv.fp32_precision == "tf32"

    torch.set_float32_matmul_precision("high")
    try:
        with without_tf32():
            assert switches() == (False, False, False)
        assert switches() == (True, True, True) and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


# --- No trace ---


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.scales, self.lock, self.calls, self.log = [torch.rand(4)], threading.Lock(), 0, []
        self.generator, self.counts = random.Random(0), np.zeros(1)
        self.project = lambda x: self.norm(self.fc(x)) * self.scales[0].to(x.device)
        self.forward = types.MethodType(Awkward.run, self)

    def run(self, x):
        with self.lock:
            self.calls += 1
            self.counts += 1
        self.log.append((self.generator.random(), random.random(), np.random.rand()))
        return self.drop(self.project(x))


def test_everything_is_left_as_it_was(devices):
    model, criterion, hooked = Awkward(), nn.Bilinear(4, 4, 1), []
    model.fc.register_forward_hook(lambda *_: hooked.append(1))
    net = fxdp.parallelize(model, devices, criterion=criterion, capture="eager", sync_batchnorm=True)
    gradient = model.fc.weight.grad = torch.ones_like(model.fc.weight)
    x, target = torch.randn(7, 4, device=devices[0]), torch.randn(7, 4, requires_grad=True)
    pending = model.fc(x.clone().requires_grad_()).sum()

    def state():
        tensors = [x, gradient, torch.get_rng_state(), *model.state_dict().values(), *criterion.parameters()]
        plain = model.calls, model.log, model.drop.p, model.counts, hooked, list(vars(model))
        generators = random.getstate(), model.generator.getstate(), np.random.get_state()[1:3]
        return [tensor.tolist() for tensor in tensors], repr(plain), repr(generators), fxdp.report(net)

    before = state()
    result = fxdp.check(net, x, target=target)
    assert result.ok and not result.not_compared, result
    assert {"fc.weight", "criterion.weight", "input target"} <= {found.name for found in result.comparisons}
    assert state() == before
    assert model.fc.weight.grad is gradient and model.fc.bias.grad is criterion.weight.grad is target.grad is None
    pending.backward()  # raises if a weight was written to


def test_an_input_that_the_model_writes_to_is_left_as_it_was(devices):
    x, notes = torch.ones(7, 4, device=devices[0]), []
    assert checked(
        lambda self, x, notes: notes.append(1) or layers(self, x.mul_(2)), devices, x, notes, capture="graph"
    )
    assert (x == 1).all() and not notes


def with_penalty(output, target):
    GLOBAL.norm(output)
    GLOBAL.touched = True
    return F.mse_loss(output, target) + GLOBAL.fc.weight.norm()


GLOBAL = None


def test_a_model_that_is_reached_through_a_global_is_put_back(devices, monkeypatch):
    model = nn.Sequential()
    model.fc, model.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
    monkeypatch.setitem(globals(), "GLOBAL", model)
    net = fxdp.parallelize(model, devices, criterion=with_penalty, sync_batchnorm=True)
    assert fxdp.check(net, torch.randn(7, 4), target=torch.randn(7, 4)).ok
    assert model.fc.weight.grad is None and not model.norm.running_mean.any() and not hasattr(model, "touched")


def test_lazy_layers_are_checked_and_stay_lazy(devices):
    model = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4))
    assert fxdp.check(fxdp.parallelize(model, devices, capture="eager"), torch.randn(7, 5)).layer == "1"
    assert model[0].has_uninitialized_params() and model(torch.randn(2, 6, device=devices[0])).shape == (2, 4)


def test_names_stay_text_and_the_table_fits(devices, monkeypatch):
    model = nn.Sequential()
    model.add_module("<b>\n\x1b[2J" + "long" * 30, nn.BatchNorm1d(4))
    result = fxdp.check(fxdp.parallelize(model, devices, capture="eager"), torch.randn(7, 4))
    assert (
        "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_() and "<table" in result._repr_html_()
    )
    for columns in (80, 160):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert "\x1b" not in str(result) and max(map(len, str(result).splitlines())) <= columns
