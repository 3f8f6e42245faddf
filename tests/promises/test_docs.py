"""The manual's Python runs, on two virtual devices, and its links lead somewhere."""

import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxdp
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


# The page on frameworks is run with their tests.
PAGES_WITH_CODE = [page for page in PAGES if blocks(page, "python") and page.name != "frameworks.md"]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_python_blocks_run(page, devices):
    names = {"torch": torch, "nn": nn, "fxdp": fxdp}
    for block in blocks(page, "python"):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"\b(?:fxdp|passes|tests|benchmarks)/[\w/.]+\.(?:py|txt)", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
