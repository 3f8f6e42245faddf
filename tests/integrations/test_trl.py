"""TRL's trainers, which refuse several GPUs in one process, through `parallel_trainer`."""

import pytest

import fxdp
from tests.integrations.support import (
    NO_KERNELS,
    arguments,
    assert_needs_no_fxdp,
    assert_train_alike,
    llama,
    sentences,
    tokenizer,
    weights,
)
from tests.support.parity import assert_same

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.gpu


def train(kind, config, devices, folder, columns):
    """The model is loaded by name, as TRL's reference model is."""
    llama().save_pretrained(source := folder / "source")
    data = datasets.Dataset.from_dict({name: sentences(11, seed) for seed, name in enumerate(columns)})
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
    alone = arguments(config, folder / "plain", 6, True, model_init_kwargs={"device_map": None, **NO_KERNELS})
    plain, args = (
        kind(str(source), args=alone, **given),
        arguments(config, folder / "ours", 3, model_init_kwargs=NO_KERNELS),
    )
    ours = fxdp.parallel_trainer(kind, devices)(str(source), args=args, **given)
    assert_train_alike(ours, plain, devices)
    ours.save_model()
    assert_needs_no_fxdp(folder / "ours")
    assert_same(weights(type(ours.model).from_pretrained(folder / "ours")), weights(ours.model), 0)
    return ours


def test_supervised_fine_tuning(visible, tmp_path):
    train(trl.SFTTrainer, trl.SFTConfig, visible, tmp_path, ["prompt", "completion"])


def test_preference_tuning_spreads_the_reference_model_too(visible, tmp_path):
    ours = train(trl.DPOTrainer, trl.DPOConfig, visible, tmp_path, ["prompt", "chosen", "rejected"])
    assert fxdp.report(ours.ref_model).spread > 0.25
