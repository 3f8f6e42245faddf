"""`parallelize`, the module that it returns, and its report."""

import copy
import json
import subprocess
import sys
import warnings

import pytest
import torch
from torch import fx, nn

import fxdp
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of, saved_and_loaded

CPUS = ["cpu", "cpu"]


def test_importing_registers_and_starts_nothing():
    code = """
import torch
before = torch.autograd._engine_run_backward, dict(vars(torch.nn.Module)), dict(vars(torch.Tensor))
import fxdp
[getattr(fxdp, name) for name in fxdp.__all__]
assert before == (torch.autograd._engine_run_backward, dict(vars(torch.nn.Module)), dict(vars(torch.Tensor)))
assert torch._C._get_privateuse1_backend_name() == "privateuseone" and not torch.cuda.is_initialized()
import sys
assert "torch._dynamo" not in sys.modules, "importing Dynamo patches torch"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ["tpu:0"]}, "'tpu:0', which is not a device. Choose from vdev:0"),
        ({"devices": [0, 7]}, "device 7, but 3 accelerators are visible. Choose from"),
        ({"devices": [0, "cuda:1"]}, "'cuda:1', which this process cannot see. Choose from"),
        ({"devices": [0, -1]}, "device -1"),
        ({"devices": [0, None]}, "None, which is not a device"),
        ({"devices": []}, r"devices is empty.*devices=\[0, 1\]"),
        ({"devices": 2}, r"must be a list.*devices=\[0, 1\]"),
        ({"output_device": 9}, "output_device names device 9"),
        ({"criterion": "mse"}, "cannot be called.*nn.CrossEntropyLoss"),
        ({"criterion": nn.MSELoss}, r"Pass an instance: MSELoss\(\)"),
        ({"criterion": lambda output: output}, r"cannot be called with \(output, target\)"),
        ({"criterion": nn.Module()}, "has no forward"),
        ({"return_outputs": True}, "needs criterion="),
        ({"shares": [1, 0, 1]}, "one positive number for each of the 3 devices"),
        ({"in_dims": {"y": 0}}, r"in_dims names 'y'.*\['x'\]"),
        ({"in_dims": {"x": "all"}}, r"in_dims\['x'\] is 'all'. Give an axis"),
        ({"out_dims": ("avg",)}, r"out_dims\[0\] is 'avg'"),
        ({"capture": "fast"}, "Choose"),
        ({"example_inputs": torch.ones(2, 4)}, r"as in \(x,\)"),
    ],
)
def test_bad_options_name_the_fix_and_leave_the_model_alone(devices, options, message):
    model = model_of(layers)("cpu")
    with pytest.raises(fxdp.FxdpError, match=message):
        fxdp.parallelize(model, **{"devices": devices, **options})
    assert model.a.weight.is_cpu


@pytest.mark.parametrize(("model", "message"), [("model", "needs a torch.nn.Module"), (nn.ReLU, "Pass an instance")])
def test_non_module(model, message):
    for function in (fxdp.parallelize, fxdp.lower):
        with pytest.raises(fxdp.FxdpError, match=message):
            function(model)


def test_default_devices_are_all_accelerators(devices):
    assert fxdp.report(fxdp.parallelize(nn.Linear(2, 2))).devices == ("vdev:0", "vdev:1", "vdev:2")


@pytest.mark.parametrize("names", [["vdev:1", "vdev:0"], ["vdev:0", "cpu", "vdev:0"], ["cpu", "vdev:1"], ["vdev:2"]])
def test_any_order_repeats_and_mixed_types(devices, capture, names):
    build = model_of(
        lambda self, x: layers(self, x + torch.ones(4, device=self.device)), device=lambda m: m.a.bias.device
    )
    assert_trains_like_one_device(build, names, capture=capture, spread=False)


def test_code_reads_in_order_and_is_what_runs(devices, capture):
    net = fxdp.parallelize(model_of(layers)(devices[0]), devices, criterion=nn.MSELoss(), capture=capture)
    x, y = torch.randn(6, 4), torch.randn(6, 3)
    loss = net(x, target=y)
    assert isinstance(net, fx.GraphModule)
    words = ["scatter", "self.replica_0(", "self.replica_1(", "self.replica_2(", "criterion"]
    positions = [net.code.index(word) for word in words + ["gather"] * (capture == "graph")]
    assert positions == sorted(positions)
    assert [net.get_submodule(f"replica_{index}").device for index in range(3)] == devices

    output = net.graph.output_node()
    result = output.all_input_nodes[0]
    with net.graph.inserting_before(output):
        output.replace_input_with(result, net.graph.call_function(torch.neg, (result,)))
    net.recompile()
    assert_same(net(x, target=y), -loss)


def test_before_any_call_the_replica_form_is_shown(devices):
    net = fxdp.parallelize(model_of(layers, masks=lambda _: [torch.ones(2)])(devices[0]), devices)
    assert "replica_2" in net.code
    assert "gather" in net.code
    assert fxdp.report(net).form == "replica"
    assert ("lower attributes", "masks[0]") in [row[:2] for row in fxdp.report(net).rows]


def test_example_inputs_compile_without_running_the_model(devices):
    def forward(self, x):
        self.calls += 1
        return self.norm(x)

    model = model_of(forward, calls=lambda _: 0, norm=lambda _: nn.BatchNorm1d(4))(devices[0])
    net = fxdp.parallelize(model, devices, example_inputs={"x": torch.randn(6, 4)})
    assert fxdp.report(net).form == "graph"
    assert (model.calls, model.norm.num_batches_tracked) == (0, 0)


def branching(self, x):
    self.calls += 1
    return layers(self, x) if x.abs().sum() > 0 else x


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_falling_back_names_the_line_and_repeats_no_side_effect(devices):
    line = branching.__code__.co_firstlineno + 2
    build = model_of(branching, calls=lambda _: 0)
    net = assert_trains_like_one_device(build, devices, capture="auto", observe=lambda model: model.calls)
    assert fxdp.report(net).form == "islands" and f"test_api.py:{line})" in fxdp.report(net).reason


def test_capture_graph_raises_instead(devices):
    net = fxdp.parallelize(model_of(branching, calls=lambda _: 0)(devices[0]), devices, capture="graph")
    with pytest.raises(fxdp.CaptureError, match='capture="auto"'):
        net(torch.randn(6, 4))
    assert net.calls == 0


def test_a_loop_over_rows_runs_on_one_device(devices):
    build = model_of(lambda self, x: torch.stack([layers(self, row) for row in x]))
    with pytest.warns(fxdp.FxdpWarning, match=r"ties the batch size to 7 \(test_api.py:"):
        net = assert_trains_like_one_device(build, devices, capture="auto", spread=False)
    assert fxdp.report(net).form == "single"


def test_with_two_inputs_the_warning_still_names_the_users_line(devices):
    model = model_of(lambda self, x, y: y + sum(x[row] for row in range(len(x))))(devices[0])
    with pytest.warns(fxdp.FxdpWarning, match=r"ties the batch size to 7 \(test_api.py:"):
        fxdp.parallelize(model, devices)(*torch.randn(2, 7, 4))


def test_a_model_that_needs_a_new_trace_for_every_call_goes_on_in_islands(devices):
    build = model_of(lambda self, x: layers(self, x) * len(self.name), name=lambda _: "")
    between = lambda model, step: setattr(model, "name", "n" * (step + 1))  # noqa: E731
    net = assert_trains_like_one_device(build, devices, capture="auto", between=between, rows=(6,) * 12)
    assert fxdp.report(net).form == "islands" and "keeps needing new traces" in fxdp.report(net).reason


def test_the_models_own_error_arrives_as_it_is_and_the_next_call_is_captured(devices):
    net = fxdp.parallelize(model_of(layers)(devices[0]), devices)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxdp.FxdpWarning)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            net(torch.randn(6, 5))
        net(torch.randn(6, 4))
    assert fxdp.report(net).form == "graph"


def test_inputs_carry_no_mark_into_the_users_own_compilation():
    x = torch.randn(6, 4)
    fxdp.parallelize(model_of(layers)("cpu"), CPUS, capture="graph")(x)
    assert vars(x) == {}
    assert torch._dynamo.config.recompile_limit == 8


class Named(nn.Sequential):
    heat = 1.0

    def describe(self):
        return f"heat {self.heat}"


def test_net_stands_for_the_model():
    model = Named(nn.Linear(4, 3), nn.BatchNorm1d(3))
    net = fxdp.parallelize(model, CPUS)
    net(torch.randn(6, 4))
    assert net.module is model
    assert [id(p) for p in net.parameters()] == [id(p) for p in model.parameters()]
    assert list(net.state_dict()) == list(model.state_dict())
    net.heat = 2.0
    assert (model.heat, net.describe()) == (2.0, "heat 2.0")
    assert net.eval() is net
    assert not (net.training or model[1].training)
    assert net.double()(torch.randn(6, 4).double()).dtype == torch.float64
    with pytest.raises(fxdp.FxdpError, match="cannot move to meta"):
        net.to("meta")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_stay_parallel_and_have_their_own_weights(duplicate):
    net, x = fxdp.parallelize(Named(nn.Linear(4, 3)), CPUS, shares=[1, 2]), torch.randn(6, 4)
    expected = net(x)
    other = duplicate(net)
    nn.init.zeros_(net.module[0].weight)
    assert_same(other(x), expected)
    assert fxdp.report(other).form == "graph"


def test_report_has_rows_from_every_named_pass(devices):
    def forward(self, x):
        return self.head(self.a(x) * self.masks[0] + torch.ones(4, device=self.device)).softmax(0)

    members = {
        "masks": lambda m: [m.a.bias.detach() + 1],
        "head": lambda m: lambda x: m.b(x),
        "device": lambda m: devices[0],
    }
    net = fxdp.parallelize(model_of(forward, **members)(devices[0]), devices, criterion=nn.MSELoss())
    net(torch.randn(6, 4), target=torch.randn(6, 3))
    report, line = fxdp.report(net), f"test_api.py:{forward.__code__.co_firstlineno + 1}"
    assert {row[:3] for row in report.rows} >= {
        ("lower attributes", "masks[0]", "tensor [4] in a list"),
        ("lower attributes", "device", "stored device vdev:0"),
        ("lower bound methods", "head", "lambda that holds part of the model"),
        ("criterion", "criterion", "mse_loss with reduction='mean'"),
        ("batch analysis", line, "softmax may mix samples"),
        ("pin devices", line, "ones on vdev:0"),
    }
    assert report.rows[-1].pass_name == "emit"
    document = json.loads(report.to_json())
    assert (document["version"], document["form"], len(document["rows"])) == (1, "graph", len(report.rows))


def test_odd_attribute_names_stay_text_in_code_and_table(devices):
    name = "x'); raise SystemExit #\n\x1b[2J"
    build = model_of(lambda self, x: layers(self, x * self.table[name]), table=lambda m: {name: m.a.bias.detach() + 1})

    def with_odd_attribute(device):
        model = build(device)
        setattr(model, name, torch.device(device))
        return model

    table = str(fxdp.report(assert_trains_like_one_device(with_odd_attribute, devices)))
    assert "\x1b" not in table
    assert max(map(len, table.splitlines())) <= 120
