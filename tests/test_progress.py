"""The line that shows slow work, and the events that the logger gets."""

import io
import logging
import re
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxdp
from fxdp import progress
from fxdp.progress import Activity

PATIENCE_SECONDS = 60


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.was_written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.was_written.set()

    def visible(self):
        """What is left on the screen, where a carriage return goes back to the first column."""
        line = ""
        for part in self.getvalue().split("\r"):
            line = part + line[len(part) :]
        return line.rstrip(" ")


@pytest.fixture(autouse=True)
def without_delay(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.delenv(progress.SWITCH, raising=False)


def is_drawing():
    return any(thread.name == "fxdp progress" for thread in threading.enumerate())


def wait_for_drawing_to_end():
    for thread in threading.enumerate():
        if thread.name == "fxdp progress":
            thread.join(PATIENCE_SECONDS)
    assert not is_drawing()


def test_a_terminal_shows_one_line_that_goes_away_even_after_an_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with pytest.raises(KeyboardInterrupt), Activity("tracing \x1b[2J\n" + "Net" * 50):
        assert terminal.was_written.wait(PATIENCE_SECONDS)
        with Activity("compiling"):
            pass
        shown = terminal.visible()
        raise KeyboardInterrupt
    wait_for_drawing_to_end()
    assert shown.startswith("fxdp: ") and len(shown) < 80 and "fxdp: tracing ?[2J?Net" in terminal.getvalue()
    assert terminal.visible() == "" and not {"\n", "\x1b"} & set(terminal.getvalue())


def test_quick_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Activity("tracing Net"):
        pass
    wait_for_drawing_to_end()
    assert terminal.getvalue() == ""


@pytest.mark.parametrize(("stream", "switch"), [(io.StringIO, ""), (Terminal, "0")], ids=["log file", "switched off"])
def test_only_the_logger_hears_of_it(monkeypatch, caplog, stream, switch):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv(progress.SWITCH, switch)
    with caplog.at_level(logging.INFO, "fxdp"), Activity("tracing Net"):
        assert not is_drawing()
    assert sys.stderr.getvalue() == ""
    assert [(record.name, record.getMessage().partition(" in ")[0]) for record in caplog.records] == [
        ("fxdp", "started tracing Net"),
        ("fxdp", "finished tracing Net"),
    ]


def test_a_notebook_gets_one_output_that_is_emptied(monkeypatch):
    outputs, was_shown = [], threading.Event()

    def display(data, raw, display_id):
        outputs.append(output := dict(data))
        was_shown.set()
        return SimpleNamespace(update=lambda data, raw: output.update(data))

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=object())))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with Activity("tracing Net"):
        assert was_shown.wait(PATIENCE_SECONDS)
        assert outputs[0]["text/plain"].startswith("fxdp: tracing Net (")
    wait_for_drawing_to_end()
    assert outputs == [{"text/plain": ""}]


class Opened(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def encode(self, x):
        return self.layer(x if x.sum() > 0 else -x)


def test_each_trace_is_logged_and_a_call_that_needs_none_is_not(devices, caplog):
    net, x = fxdp.parallelize(Opened(), devices), torch.randn(7, 4).to(devices[0])
    with caplog.at_level(logging.INFO, "fxdp"):
        net.run("encode", x), net.run("encode", x)
    messages = [re.sub(r"[\d.]+ s\b", "1 s", record.getMessage()) for record in caplog.records if record.name == "fxdp"]
    assert messages == [
        "started tracing Opened.encode",
        f"gave up tracing Opened.encode after 1 s: {fxdp.report(net).reason}",
        "started tracing Linear",
        "finished tracing Linear in 1 s",
    ]


def test_the_line_is_gone_before_the_model_prints(devices, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    model, seen = nn.Linear(4, 4), []
    model.register_forward_hook(lambda *_: print(seen.append(terminal.visible())))
    fxdp.parallelize(model, devices)(torch.randn(7, 4).to(devices[0]))
    assert seen == [""] and "fxdp: tracing Linear" in terminal.getvalue() and terminal.visible() == ""
