"""``compile=True`` compiles a pipeline's parts. Without GPUs, all of Inductor runs but the generation of kernels."""

import pytest
import torch

import fxdp
from tests.forms.pipeline import test_pipelines as models
from tests.forms.pipeline.support import assert_pipelines_like_one_device, llama, text, under_a_device_map
from tests.forms.pipeline.test_replays import cards  # noqa: F401
from tests.support.compiling import skip_kernels, watch_compilations
from tests.support.costs import change_costs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxdp.FxdpWarning")]

OPTIONS = {"rows": (4,) * 5, "longest": None, "tolerance": 1e-3, "compile": True}


@pytest.fixture
def compiled(cards, monkeypatch):  # noqa: F811
    if not torch.cuda.is_available():
        skip_kernels(monkeypatch)
        change_costs(monkeypatch.setattr, has_inductor=True)
    return watch_compilations(monkeypatch)


def test_a_llamas_layers_are_compiled_and_replayed_on_all_devices(cards, compiled):  # noqa: F811
    options = {"place": under_a_device_map, "call": lambda model, **batch: model(**batch).loss, **OPTIONS}
    report = fxdp.report(assert_pipelines_like_one_device(llama, cards, text, **options))
    assert report.form == "pipeline" and report.graph_replays
    assert {device for own in compiled for device in own.calls} == set(cards)


@pytest.mark.parametrize("name", models.PLACED)
def test_placed_models_are_compiled_also_without_cuda_graphs(cards, compiled, name):  # noqa: F811
    assert_pipelines_like_one_device(models.PLACED[name], cards, cuda_graphs=False, **OPTIONS)
    assert any(own.calls for own in compiled)
