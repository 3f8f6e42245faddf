"""``torch.compile`` around a model that is parallel in place, and the exporters around each way to call fxdp."""

from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn
from torch.nn.attention.flex_attention import flex_attention

import fxdp
from fxdp import virtual
from fxdp.model.exporting import DYNAMO_KNOWS_EXPORT
from tests.support import torchscript
from tests.support.compiling import skip_kernels, watch_compilations
from tests.support.parity import assert_same, gradients
from tests.test_in_place import Model, assert_agree, batch, pair

pytestmark = [pytest.mark.usefixtures("released"), pytest.mark.filterwarnings("error::fxdp.FxdpWarning")]


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + 1


# --- torch.compile ---


def compiled_in_place(model):
    model.compile()
    return model


# Each makes what the script calls from a model and `parallelize_`, and says whether the model is then compiled.
COMPILED = {
    "afterwards": (lambda model, spread: torch.compile(spread(model), fullgraph=True), True),
    "before": (lambda model, spread: spread(torch.compile(model)), True),
    "method afterwards": (lambda model, spread: compiled_in_place(spread(model)), True),
    "method before": (lambda model, spread: spread(compiled_in_place(model)), True),
    "holder": (lambda model, spread: torch.compile(Holder(spread(model))), True),
    "part": (lambda model, spread: torch.compile(spread(model).encoder), False),
    "disabled": (lambda model, spread: torch.compiler.disable(spread(model)), False),
}


@pytest.mark.parametrize("how", COMPILED)
def test_torch_compile_means_the_option(how, monkeypatch):
    """Inductor is left out here, and has tests of its own."""
    compiled, (make, compiles) = watch_compilations(monkeypatch), COMPILED[how]
    skip_kernels(monkeypatch)
    model, twin = Model(), Model()
    subject = make(model, lambda model: fxdp.parallelize_(model, ["cpu", "cpu"]))
    plain = {"holder": Holder(twin), "part": twin.encoder}.get(how, twin)
    for _ in range(3):
        x = batch("cpu")
        assert_same(subject(x), plain(x))
    assert bool(compiled) == compiles and fxdp.report(model).spread == 1


def test_a_compiled_model_trains_on_all_devices_and_keeps_the_wrappers_hooks(devices):
    model, twin = pair(devices)
    compiled = torch.compile(model)
    assert_agree(model, twin, lambda module, x: (compiled if module is model else twin)(x), devices)
    compiled.register_forward_hook(lambda module, args, output: output * 2)
    twin.register_forward_hook(lambda module, args, output: output * 2)
    assert_agree(model, twin, lambda module, x: (compiled if module is model else twin)(x), devices)
    assert fxdp.report(compiled).form == "graph" and fxdp.release(compiled) is compiled
    with pytest.raises(fxdp.FxdpError, match="report needs"):
        fxdp.report(model)


def test_a_compiled_model_whose_forward_was_replaced_keeps_it_and_is_spread(devices):
    model, twin = pair(devices)
    compiled = torch.compile(model, backend="eager")
    compiled.forward = lambda x, inner=compiled.forward: inner(x) * 2
    assert_agree(model, twin, lambda module, x: compiled(x) if module is model else twin(x) * 2, devices)


def holding(model):
    return SimpleNamespace(models={"student": model})


# Each makes the function that a script compiles, and the arguments that it takes before the batch.
FUNCTIONS = {
    "closure": lambda model: (lambda x: model(x).square(), ()),
    "argument": lambda model: (lambda given, x: given(x).square(), (model,)),
    "attribute": lambda model: (lambda state, x: state.models["student"](x).square(), (holding(model),)),
    "forward": lambda model: (model.forward, ()),
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("how", FUNCTIONS)
def test_a_compiled_function_spreads_the_model_that_it_calls(devices, how, fullgraph):
    def call(module, x):
        function, given = FUNCTIONS[how](module)
        return (torch.compile(function, backend="eager", fullgraph=fullgraph) if module is model else function)(
            *given, x
        )

    model, twin = pair(devices)
    assert_agree(model, twin, call, devices)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(16, 16), nn.Linear(16, 16)

    def biased(self, score, row, head, query, key):
        return score + self.left.bias[key]


def test_fullgraph_does_not_raise_for_a_function_that_only_reads_the_weights():
    model = fxdp.parallelize_(Branches(), ["cpu", "cpu"])
    penalty = torch.compile(lambda given: given.left.weight.norm(), backend="eager", fullgraph=True)
    assert_same(penalty(model), model.left.weight.norm())


def test_the_branches_of_torch_cond_get_their_gradients():
    model, twin, x = fxdp.parallelize_(Branches(), ["cpu", "cpu"]), Branches(), torch.rand(4, 16, requires_grad=True)
    for module in (model, twin):
        torch.cond(x.sum() > 0, module.left, module.right, (x,)).sum().backward()
    assert twin.left.weight.grad.any()
    assert_same(gradients(model), gradients(twin))


@torch.no_grad()
def test_flex_attention_is_compiled_although_it_gets_a_method_of_the_model():
    model, twin, x = fxdp.parallelize_(Branches(), ["cpu", "cpu"]), Branches(), torch.rand(2, 1, 4, 16)
    graphs = []
    attend = torch.compile(flex_attention, backend=lambda graph, _: graphs.append(graph) or graph)
    actual = attend(x, x, x, model.biased)
    assert graphs
    assert_same(actual, attend(x, x, x, twin.biased))


def test_other_functions_are_still_compiled_and_so_is_one_whose_model_is_released(devices):
    (model, twin), graphs, x = pair(devices), [], batch(devices[0])
    call = torch.compile(lambda given: given(x), backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(call(model), twin(x))
    assert not graphs
    assert_same(call(twin), twin(x))
    assert len(graphs) == 1
    virtual.products.clear()
    call(model)  # although Dynamo's guards would take it for its twin
    assert set(virtual.products) == {0, 1, 2}
    virtual.products.clear()
    call(fxdp.release(model))
    assert set(virtual.products) == {0}


def test_torch_compile_serves_a_model_that_has_left_its_devices(devices):
    model, graphs = fxdp.parallelize_(Model(), devices).cpu(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(compiled(x := batch("cpu")), Model()(x))
    assert len(graphs) == 1


# --- Export ---


def export(module, x, **options):
    return torch.export.export(module, (x,), **options).module()


ANY_ROWS = {"dynamic_shapes": {"x": {0: torch.export.Dim("rows")}}}
ALLOW_TORCHSCRIPT = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@ALLOW_TORCHSCRIPT
@pytest.mark.parametrize(
    "exporter",
    [
        export,
        lambda net, x: export(net, x, strict=True),
        lambda net, x: export(net, x, **ANY_ROWS),
        lambda net, x: torchscript.script(net),
        lambda net, x: fx.symbolic_trace(net),
        lambda net, x: fx.symbolic_trace(nn.Sequential(net)),
    ],
    ids=["export", "strict", "any rows", "script", "symbolic", "symbolic and held"],
)
def test_an_exporter_that_cannot_take_a_net_names_its_module(exporter):
    net, x = fxdp.parallelize(Model().eval(), ["cpu", "cpu"]), batch("cpu")
    expected = net(x)
    with pytest.raises(fxdp.FxdpError, match=r"Use net\.module"):
        exporter(net, x)
    assert_same((exporter(net.module, x)(x), net(x)), (expected, expected))


@ALLOW_TORCHSCRIPT
def test_torchscripts_tracer_records_the_model_of_a_net():
    net = fxdp.parallelize(Model().eval(), ["cpu", "cpu"])
    traced, x = torchscript.trace(net, batch("cpu")), batch("cpu", rows=3)
    assert_same(traced(x), net.module(x))


@ALLOW_TORCHSCRIPT
def test_onnx_exports_the_model_of_a_net_or_names_it(tmp_path):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    pytest.importorskip("onnxscript")
    net, path = fxdp.parallelize(Model().encoder.eval(), ["cpu", "cpu"]), str(tmp_path / "model.onnx")
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"Use net\.module"):
        torch.onnx.export(net, (batch("cpu"),), path, **options)
    torch.onnx.export(net, (batch("cpu"),), path, dynamo=False, **options)
    x = batch("cpu", rows=3)
    assert_same(torch.tensor(evaluator(path).run(None, {"x": x.numpy()})[0]), net.module(x).detach())


@pytest.mark.parametrize("strict", [False, True][: 1 + DYNAMO_KNOWS_EXPORT])
@pytest.mark.parametrize("way", ["held net", "DataParallel"])
def test_other_modules_export_the_plain_model(devices, way, strict):
    model = Model().eval().to(devices[0])
    module = Holder(fxdp.parallelize(model, devices)) if way == "held net" else fxdp.DataParallel(Holder(model))
    exported, x = export(module, batch(devices[0]), strict=strict), batch(devices[0])
    virtual.products.clear()
    assert_same(exported(x), model(x) + 1)
    assert set(virtual.products) == {0}


def test_a_module_that_calls_a_parallel_function_exports_the_plain_function():
    holder = Holder(fxdp.parallelize((model := Model().eval()).encode, ["cpu", "cpu"]))
    holder.model = model
    assert_same(export(holder, x := batch("cpu"))(x), model.encode(x) + 1)


@pytest.mark.parametrize("is_decorated", [False, True])
def test_a_module_whose_forward_is_a_parallel_function_exports_the_plain_function(is_decorated):
    class Layer(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias).tanh()

    layer, x = Layer(3, 2), torch.randn(4, 3)
    expected, owner = layer(x), Layer if is_decorated else layer
    owner.forward = fxdp.parallelize(owner.forward, ["cpu", "cpu"])
    exported = [export(layer, x, strict=strict) for strict in [False, True][: 1 + DYNAMO_KNOWS_EXPORT]]
    for module in (*exported, fx.symbolic_trace(layer), layer):
        assert_same(module(x), expected)
    assert fxdp.report(layer.forward).calls == {"graph": 1}
