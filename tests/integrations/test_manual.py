"""The lines on the page about frameworks, and the example notebooks, run and use the second device."""

import json
import warnings

import pytest
import torch
from torch import nn

import fxdp
from tests.integrations import support
from tests.integrations.support import shared_by
from tests.promises.test_docs import Model, blocks
from tests.support import ROOT

BLOCKS = blocks(ROOT / "docs" / "frameworks.md", "python")
SHORT_BLOCKS = [block for block in BLOCKS if "lightning" not in block and "yolo" not in block]


@pytest.fixture
def two(monkeypatch, tmp_path):
    """The only devices, since the lines leave out ``devices``."""
    if torch.cuda.is_available():
        pytest.skip("virtual devices need a process that sees no GPU")
    state = pytest.importorskip("accelerate.state").AcceleratorState
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "vdev:0")
    state._reset_state(reset_partial_state=True)
    with fxdp.virtual_devices(2) as devices, warnings.catch_warnings():
        warnings.simplefilter("error", fxdp.FxdpWarning)
        yield devices
    state._reset_state(reset_partial_state=True)


def what_a_reader_has(block, devices, folder):
    model = Model().to(devices[0])
    names = {"model": model, "student": model, "teacher": Model().to(devices[0]), "folder": folder}
    names["x"] = torch.randn(8, 4).to(devices[0])
    names |= {"torch": torch, "nn": nn, "fxdp": fxdp, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    if "language_model" in block:
        kind = pytest.importorskip("transformers").TrainingArguments
        names["language_model"] = support.llama(num_hidden_layers=2 if "pipeline" in block else 1)
        names["tokenized"] = support.token_rows(4)
        names["training_args"] = support.arguments(kind, folder, 2)
    if "sft_config" in block:
        names["sft_config"] = support.arguments(pytest.importorskip("trl").SFTConfig, folder, 2)
        names["texts"] = pytest.importorskip("datasets").Dataset.from_dict({"text": support.sentences(4)})
        names["tokenizer"] = support.tokenizer()
    if "pipeline.unet" in block:
        diffusers = pytest.importorskip("diffusers")
        names["pipeline"] = diffusers.DDPMPipeline(support.unet(), diffusers.DDPMScheduler(10))
    if "sentences" in block:
        names |= {"encoder": support.sentence_encoder(folder, devices[0]), "sentences": support.sentences(6)}
    return names


@pytest.mark.parametrize("block", SHORT_BLOCKS, ids=lambda block: block[:24])
def test_the_pages_lines_spread_the_work(two, tmp_path, block):
    names = what_a_reader_has(block, two, tmp_path)
    with shared_by(two):
        exec(block, names)


def test_the_pages_lines_for_lightning(tmp_path, monkeypatch):
    """Without a GPU, Lightning's two devices are both the CPU."""
    pytest.importorskip("lightning")
    from tests.integrations.test_lightning import Classifier, loader

    monkeypatch.chdir(tmp_path)
    names = {"lightning_module": Classifier(), "loader": loader()}
    exec(next(block for block in BLOCKS if "lightning" in block), names)
    report = names["trainer"].strategy.report
    assert (len(report.devices), report.spread) == (2, 1)


def run_notebook(name, layers, replacements):
    """With a tiny model in place of the one that it downloads. Returns its variables."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": len(support.WORDS), "n_embd": 16, "n_layer": layers, "n_head": 2, "eos_token_id": 1}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=1, **sizes)).save_pretrained("tiny")
    support.tokenizer().save_pretrained("tiny")
    cells = json.loads((ROOT / "examples" / f"{name}.ipynb").read_text())["cells"]
    source = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for old, new in {"distilbert/distilgpt2": "tiny", **replacements}.items():
        assert old in source
        source = source.replace(old, new)
    exec(source, names := {})
    return names


def test_the_notebook_with_replicas(two, tmp_path):
    pytest.importorskip("peft")
    with shared_by(two):
        run_notebook("finetune_with_trainer", 1, {"STEPS = 30": "STEPS = 2"})
    assert (tmp_path / "island-gpt2" / "adapter_model.safetensors").exists()
    support.assert_needs_no_fxdp(tmp_path / "island-gpt2")


def test_the_notebook_with_a_device_map(two, tmp_path):
    """``"auto"`` knows no virtual devices, so the map is written out."""
    device_map = dict.fromkeys(("transformer.wte", "transformer.wpe", "transformer.h.0", "lm_head"), "vdev:0")
    device_map |= dict.fromkeys(("transformer.h.1", "transformer.ln_f"), "vdev:1")
    changes = {'"auto"': repr(device_map), "16, 256, 30": "4, 32, 2", "fxdp.report(": "report = fxdp.report("}
    with support.overlapping(two, lambda: names["report"]):
        names = run_notebook("finetune_under_a_device_map", 2, changes)
    assert names["trainer"].args.train_batch_size == 4
    assert (tmp_path / "island-gpt2" / "model.safetensors").exists()
    support.assert_needs_no_fxdp(tmp_path / "island-gpt2")
