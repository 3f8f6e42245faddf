"""The manual's Python runs on virtual devices, its links lead somewhere, and it states each limit once."""

import copy
import io
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import fxdp
from fxdp import virtual
from tests.support import ROOT
from tests.support.commands import python

README, INDEX = ROOT / "README.md", ROOT / "docs" / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *DOCS]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class Decoder(nn.Linear):
    def greedy(self, z, codebook):
        return (z @ codebook.T).argmax(1, keepdim=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 6), Decoder(6, 3)

    def encode(self, x):
        return self.encoder(x).relu()

    def forward(self, x):
        return self.decoder(self.encode(x))


def what_a_reader_has(block, device):
    model, x, y = Model().to(device), torch.randn(8, 4).to(device), torch.randint(3, (8,)).to(device)
    names = {"model": model, "x": x, "y": y, "images": x, "labels": y, "codebook": torch.randn(5, 6).to(device)}
    names |= {"optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    names |= {"student": model, "teacher": Model().to(device)}
    if "language_model" in block:
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
        tokens = torch.randint(1, 16, (4, 3)).to(device)
        names["language_model"] = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
        names["inputs"] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if "DistributedDataParallel" in block:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        names["local_devices"] = ["cpu", "cpu"]
    return names


def assert_trained_and_saved(output, folder):
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
    saved = torch.load(folder / "model.pt", map_location="cpu", weights_only=True)
    assert "0.weight" in saved and saved["1.num_batches_tracked"] > 100


def test_the_readmes_script_runs_as_typed(tmp_path):
    """In a process of its own, on whatever devices this machine has."""
    (tmp_path / "train.py").write_text(blocks(README, "python")[0])
    done = python("train.py", cwd=tmp_path)
    assert done.returncode == 0 and "FxdpWarning" not in done.stderr, done.stderr
    assert_trained_and_saved(done.stdout, tmp_path)


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
@pytest.mark.parametrize("count", [1, 2])
def test_the_readmes_script_uses_every_device(count, tmp_path, monkeypatch, capsys):
    if torch.cuda.is_available():
        pytest.skip("virtual devices need a process that sees no GPU")
    monkeypatch.chdir(tmp_path)
    with fxdp.virtual_devices(count):
        virtual.products.clear()
        exec(blocks(README, "python")[0], names := {})
        output = capsys.readouterr().out
        assert set(virtual.products) == set(range(count)) and str(fxdp.report(names["net"])) in output
    assert count == 1 or blocks(README, "text")[0] in output
    assert_trained_and_saved(output, tmp_path)


def saved_and_loaded(original):
    torch.save(original, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS_TO_CALL = {
    "parallelize": lambda model: fxdp.parallelize(model, [0, 1]),
    "parallelize_": lambda model: fxdp.parallelize_(model, [0, 1]),
    "function": lambda model: fxdp.parallelize(model.encode, [0, 1]),
    "DataParallel": lambda model: fxdp.DataParallel(model, [0, 1]),
}


@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_the_table_of_ways_to_call_says_which_copies_are_spread(way, devices, released):
    model, x = Model().to(devices[0]), torch.randn(8, 4).to(devices[0])
    parallel = WAYS_TO_CALL[way](model)
    expected = parallel(x)
    makers = {
        "deepcopy": copy.deepcopy,
        "pickle": saved_and_loaded,
        "compile": lambda original: torch.compile(original, backend="eager"),
    }
    if way != "function":
        makers["EMA"] = AveragedModel
    for name, make in makers.items():
        made = make(parallel)
        virtual.products.clear()
        torch.testing.assert_close(made(x).cpu(), expected.cpu())
        assert set(virtual.products) == ({0} if way == "parallelize_" and name != "compile" else {0, 1}), name


# The page on frameworks is run with their tests.
PAGES_WITH_CODE = [page for page in DOCS if blocks(page, "python") and page.name != "frameworks.md"]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=name_of)
def test_python_blocks_run(page, devices, released):
    names = {"torch": torch, "nn": nn, "fxdp": fxdp}
    for block in blocks(page, "python"):
        if "import triton" in block:  # which needs a source file, and is run with the tests of per_sample
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", fxdp.FxdpWarning)
                names |= what_a_reader_has(block, devices[0])
                exec(compile(block, page.name, "exec"), names)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_imports_follow_the_path_of_a_call():
    section = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
    files = re.findall(r"^\| `(.*\.py)`", section, re.MULTILINE)
    names = ["fxdp." + re.sub(r"^fxdp/|(/__init__)?\.py$", "", file).replace("/", ".") for file in files]
    imports = [set(re.findall(r"^from (\S+) import", (ROOT / file).read_text(), re.MULTILINE)) for file in files]
    assert len(files) > 10
    for row, name in enumerate(names[1:], 1):
        assert any(name in above for above in imports[:row]), f"no file above imports {name}"
        assert not imports[row] & set(names[:row]), f"{name} imports a file above it"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"\b(?:fxdp|passes|tests|benchmarks)/[\w/.]+\.(?:py|txt)", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_index_lists_every_page():
    paths = [page.relative_to(INDEX.parent) for page in DOCS if page != INDEX]
    assert [path for path in paths if f"]({path})" not in INDEX.read_text()] == []


@pytest.mark.parametrize("limit", ["4 MiB", "256 shapes", "64 traces", "2³² multiply-adds", "10,000 items", "75%"])
def test_a_limit_is_stated_once(limit):
    pattern = rf"(?<![\d.,]){re.escape(limit)}"
    found = [name_of(page) for page in PAGES for _ in re.findall(pattern, " ".join(page.read_text().split()))]
    assert len(found) == 1, found
