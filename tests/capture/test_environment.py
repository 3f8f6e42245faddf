"""A trace follows the environment variables that the model reads, in whatever way it reads them."""

import os

import pytest

import fxdp
from tests.support.parity import assert_trains_like_one_device, layers, model_of

NAME = "FXDP_TEST_GAIN"


def subscript():
    try:
        return int(os.environ[NAME])
    except KeyError:
        return 1


READERS = {
    "get": lambda: int(os.environ.get(NAME, "1")),
    "getenv": lambda: int(os.getenv(key=NAME, default="1")),
    "in": lambda: 1 + (NAME in os.environ),
    "subscript": subscript,
    "bytes": lambda: len(os.environb.get(NAME.encode(), b"unset")),
    "names": lambda: 1 + (NAME in list(os.environ)),
    "length": lambda: 1 + len(os.environ) % 2,
}
ALWAYS_TRACED = ("get", "getenv", "in", "subscript")


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
@pytest.mark.parametrize("way", READERS)
def test_a_variable_that_is_set_later(devices, monkeypatch, way):
    def between(model, step):
        value = (None, "2", "3" if way == "get" else "2")[step]
        monkeypatch.setenv(NAME, value) if value else monkeypatch.delenv(NAME, raising=False)

    read, capture = READERS[way], "graph" if way in ALWAYS_TRACED else "auto"
    build = model_of(lambda self, x: layers(self, x) * read())
    assert_trains_like_one_device(build, devices, between=between, rows=(6,) * 3, capture=capture)


def test_other_variables_cost_no_trace(devices, monkeypatch):
    build = model_of(lambda self, x: layers(self, x) * int(os.environ.get(NAME, "1")))
    between = lambda _, step: monkeypatch.setenv(f"FXDP_TEST_OTHER_{step}", "1")  # noqa: E731
    assert fxdp.report(assert_trains_like_one_device(build, devices, between=between)).traces == 1
