"""``fxdp report`` and ``fxdp check`` on a Hub name or a folder from ``save_pretrained``."""

import pytest

from fxdp.cli import main
from fxdp.cli.target.pretrained import is_pretrained
from tests.integrations import support

transformers = pytest.importorskip("transformers")


@pytest.fixture
def command(devices, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(list(arguments)), *capsys.readouterr())


def test_check_takes_a_folder(command):
    support.llama().save_pretrained("saved")
    code, printed, errors = command("check", "saved")
    assert code == 0, printed + errors
    assert "saved:LlamaForCausalLM" in printed and "labels=" in printed and "graph form" in printed


def test_report_takes_a_hub_name(command, tmp_path, monkeypatch):
    """The model lies in the Hub's cache."""
    cached = tmp_path / "cache" / "models--someone--tiny"
    support.bert().save_pretrained(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, printed, errors = command("report", "someone/tiny", "--arg", "cache_dir=cache")
    assert code == 0, printed + errors
    assert "someone/tiny:BertForTokenClassification" in printed and "graph form" in printed


def test_a_folder_without_weights_is_explained(command):
    support.llama().config.save_pretrained("saved")
    code, _, errors = command("report", "saved")
    assert code == 2 and "cannot load saved as a pretrained model" in errors


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert not any(map(is_pretrained, ["models", "models/net", "other/net.py", "other/net.py:Net", "./net", "a.b:c"]))
    assert is_pretrained("google-t5/t5-small")
