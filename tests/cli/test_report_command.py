"""What ``report`` says of a model: stock's fate, fxdp's, the bytes moved, and the picture."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import fxdp
from fxdp.cli import main
from tests.support import ROOT

HOSTILE = 'a|b"c<script>&amp;\n`]\\'
SPELT_OUT = HOSTILE.replace("\n", "\\n")


def model(forward, setup="pass"):
    return f"""
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        {setup}

    def forward(self, x):
        {forward}
"""


@pytest.fixture
def read(report):
    def run(source, *arguments, status=0, **options):
        found, out, err = report(source, "--format", "json", *arguments, **options)
        assert found == status, err
        return fxdp.Report.from_json(out)

    return run


@pytest.mark.parametrize(
    ("target", "arguments", "stock", "row"),
    [
        ("mesh_autoencoder.py", [], "crashes", ("lower attributes", "spirals[0]", "tensor [160] in a list")),
        ("bound_methods.py", [], "crashes", ("lower bound methods", "logits", "method bound to the instance")),
        ("several_inputs.py", [], "differs", ("batch analysis", "prototypes", "input without a batch axis")),
        (
            "segmentation.py",
            ["--criterion", "criterion"],
            "agrees",
            ("batch analysis", "target", "input with the batch on axis 0"),
        ),
    ],
)
def test_the_examples(read, target, arguments, stock, row):
    found = read("", *arguments, target=str(ROOT / "examples" / target))
    assert (found.form, found.stock.result, found.fxdp.result) == ("graph", stock, "agrees")
    assert row in [item[:3] for item in found.rows]


@pytest.mark.parametrize(
    ("forward", "setup", "result", "detail"),
    [
        ("return self.a(x)", "pass", "agrees", "outputs, gradients and buffers"),
        ("return self.a(x) + torch.ones(64).cuda()", "pass", "agrees", ""),
        ("return self.a(x) + torch.ones(64, device=device)", "pass", "agrees", ""),
        ("return self.a(x).square().mean()", "pass", "agrees", ""),
        ("return self.a(x).sigmoid().mul_(2)", "pass", "agrees", "outputs and buffers"),
        (
            "return self.a(x) * self.m",
            "self.m = torch.ones(64).to(device)",
            "crashes",
            "vdev:1 and vdev:0 (model.py:13)",
        ),
        ("return self.f(x)", "self.f = lambda x: self.a(x)", "crashes", "on the same device"),
        ("return self.a(x), 0.5", "pass", "crashes", "TypeError: 'float' object is not iterable"),
        ("return self.a(x).softmax(0)", "pass", "differs", "the output is off by"),
        ("return self.a(x).square().sum()", "pass", "differs", "the output is off by 50%"),
        ("self.calls += 1; return self.a(x)", "self.calls = 0", "differs", "calls is 0"),
        ("y = self.a(x); return y + y.sum(0) - y.sum(0).detach()", "pass", "differs", "the gradient of a.weight"),
    ],
)
def test_what_stock_does(read, forward, setup, result, detail):
    found = read(model(forward, setup))
    assert (found.stock.result, found.fxdp.result, found.form) == (result, "agrees", "graph")
    assert detail in found.stock.detail


@pytest.mark.parametrize(
    ("forward", "result"),
    [
        ("return nn.functional.dropout(self.a(x), 0.5, self.training)", "agrees"),
        ("return nn.functional.dropout(self.a(x), 0.5, self.training).softmax(0)", "differs"),
        ("return self.a(x) + torch.randn_like(x)", "agrees"),
        ("return self.a(x) * __import__('numpy').random.rand()", "unknown"),
    ],
)
def test_random_numbers_give_no_false_alarm(read, forward, result):
    found = read(model(forward))
    assert (found.stock.result, found.fxdp.result) == (result, "agrees")


def test_batchnorm_is_named_for_both_sides_and_eval_rules_it_out(read):
    source = model("return self.n(self.a(x))", "self.n = nn.BatchNorm1d(64)")
    found = read(source, "--no-sync-batchnorm")
    assert (found.stock.result, found.fxdp.result) == ("differs", "differs")
    assert "BatchNorm" in found.stock.detail and "sync_batchnorm=True" in found.fxdp.detail
    found = read(source)
    assert (found.stock.result, found.fxdp.result) == ("differs", "agrees")
    found = read(source, "--eval")
    assert (found.stock.result, found.fxdp.result) == ("agrees", "agrees")


@pytest.mark.parametrize("count", [2, 3])
def test_bytes_moved(read, count):
    found = read(model("return self.b(self.a(x))"), "--devices", str(count))
    weights, shard = 2 * 64 * 64 * 4, 2 * 64 * 4
    # To each further device: the weights, its rows and its output's gradient; back: its output and its gradients.
    assert found.fxdp.bytes_per_step == found.stock.bytes_per_step == (count - 1) * (2 * weights + 3 * shard)


def test_islands_are_given_with_its_reason(read):
    found = read(model("return self.a(x) if x.abs().sum() > 0 else x"), "--graph", "picture.mmd", "--code")
    assert (found.form, found.spread, found.fxdp.result) == ("islands", 1, "agrees")
    assert "model.py:13" in found.reason and "island" in Path("picture.mmd").read_text()
    assert "# net.island_0_a.replica_1.body" in found.code


ASKS_FOR_GPUS = "h = torch.zeros(1, len(x), 64); h = h.cuda() if torch.cuda.is_available() else h; return "


@pytest.mark.parametrize(("result", "form"), [("self.a(x) + h[0]", "graph"), ("self.r(x[None], h)[1][0]", "graph")])
def test_a_forward_that_asks_for_gpus_goes_the_way_that_it_would_with_them(read, report, result, form):
    source = model(ASKS_FOR_GPUS + result, "self.r = nn.GRU(64, 64)")
    found = read(source)
    assert (found.form, found.stock.result, found.fxdp.result) == (form, "agrees", "agrees")
    assert main(["check", "model.py"]) == 0


def test_batchnorm_in_a_model_without_backward_is_no_crash(read):
    found = read(
        model("return self.n(self.a(x)).sigmoid().mul_(2)", "self.n = nn.BatchNorm1d(64)"), "--capture", "eager"
    )
    assert (found.form, found.stock.result, found.fxdp.result) == ("replica", "differs", "differs")


def test_a_model_too_large_to_copy_is_still_reported(read, monkeypatch):
    monkeypatch.setattr("fxdp.cli.report.survey.host_memory", lambda: 1)
    found = read(model("return self.a(x)"))
    assert (found.form, found.stock.result, found.fxdp.result) == ("graph", "unknown", "unknown")
    assert "would not fit" in found.stock.detail and found.fxdp.bytes_per_step > 0


def test_a_lazy_model_is_reported_from_its_second_call(read):
    found = read("net = nn.LazyLinear(3)", "--input", "4x5")
    assert (found.form, found.stock.result) == ("graph", "agrees")
    assert found.fxdp.result == "agrees" and "lazy layers" in found.stock.detail


def test_a_single_row_runs_on_one_device(read):
    found = read(model("return self.a(x)"), "--input", "1x64")
    assert (found.form, found.fxdp.bytes_per_step) == ("single", 0)


def test_a_failure_under_fxdp_is_reported_and_exits_with_one(read):
    found = read(model("assert len(x) == 4, 'four rows'; return self.a(x)"), "--capture", "eager", status=1)
    assert found.fxdp.detail == "crashes with AssertionError: four rows (model.py:13)"


def test_prints_in_forward_stay_off_standard_output(report):
    status, out, err = report(model("print('chatter'); return self.a(x)"), "--format", "json", "--code")
    assert status == 0 and "chatter" in err
    assert json.loads(out)["code"].startswith("def forward(")


def test_code_shows_the_program_and_a_replica(read):
    code = read(model("return self.a(x)"), "--code").code
    assert "self.replica_1(" in code and "# net.replica_1.body" in code and "linear" in code
    compile(code, "code", "exec")


def test_layers_fold(report):
    source = """
        class Masked(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.mask = torch.ones(4)

            def forward(self, x):
                return super().forward(x) * self.mask

        net = nn.Sequential()
        net.layers = nn.Sequential(*(Masked() for _ in range(12)))
    """
    _, out, _ = report(source)
    assert "12 x layers.*.mask" in out and "layers.3.mask" not in out


def test_the_picture_groups_by_device_and_shows_what_crosses(read):
    read(model("y = self.a(x); return self.b(y - y.mean(0))"), "--graph", "picture.dot")
    text = Path("picture.dot").read_text()
    titles = dict(re.findall(r'(box_\d+) \[label="([\w ]+)', text))
    first, second = (re.findall(r"(box_\d+) \[label", part) for part in text.split("subgraph")[1:])
    assert [titles[box] for box in second] == ["replica_1", "replica_1_stage_1"] and "x" in map(titles.get, first)
    arrows = {(titles[a], titles[b]) for a, b in re.findall(r"(\w+) -> (\w+)", text)}
    assert {("scatter", "replica_1"), ("replica_1", "replica_1_stage_1"), ("gather", "result")} <= arrows
    assert ("replica_0", "replica_1_stage_1") not in arrows


HOSTILE_MODEL = model(
    f"return self.a(x) * getattr(self, {HOSTILE!r})", f"setattr(self, {HOSTILE!r}, torch.ones(64).cuda())"
)


def test_a_hostile_name_stays_text_in_json_code_and_mermaid(read):
    found = read(HOSTILE_MODEL, "--code", "--graph", "picture.mmd")
    assert found.rows[0].location == HOSTILE and "<script>" not in found.code
    (label,) = re.findall(r'\["weights and buffers<br/>([^"<>|`\]\n]*)"\]', Path("picture.mmd").read_text())
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) == f"+ {SPELT_OUT}"


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_a_hostile_name_stays_text_in_svg(read):
    read(HOSTILE_MODEL, "--graph", "picture.svg")
    texts = [element.text for element in ElementTree.parse("picture.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert {f"+ {SPELT_OUT}", "vdev:0", "vdev:1"} <= set(texts)


def test_svg_without_graphviz_is_refused_before_the_file_runs(report, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, _, err = report("1 / 0", "--graph", "picture.svg")
    assert status == 2 and "Install Graphviz" in err
