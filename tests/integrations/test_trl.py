"""TRL's trainers, which refuse several GPUs in one process, through `parallel_trainer`."""

import pytest
import torch

import fxdp
from tests.integrations.support import (
    NO_KERNELS,
    arguments,
    assert_needs_no_fxdp,
    assert_same_updates,
    assert_train_alike,
    llama,
    logged,
    sentences,
    shared_by,
    tokenizer,
    weights,
)
from tests.support.parity import assert_same

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def scores_only_labelled_tokens(monkeypatch):
    """TRL selects them by a mask on GPUs alone, so this has it do so on any device."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True, raising=False)


def trainers(kind, config, devices, folder, data, model=llama, given=dict, **options):
    """A parallel trainer with 2 rows for each device, and a plain one with 4. TRL loads their models by name."""
    model().save_pretrained(source := folder / "source")
    data = datasets.Dataset.from_dict(data)
    common = {"train_dataset": data, "eval_dataset": data.select(range(4)), "processing_class": tokenizer()}
    loading = {"device_map": None, **NO_KERNELS}
    alone = arguments(config, folder / "plain", 4, True, model_init_kwargs=loading, **options)
    args = arguments(config, folder / "ours", 2, model_init_kwargs=dict(NO_KERNELS), **options)
    ours = fxdp.parallel_trainer(kind, devices)(str(source), args=args, **common, **given())
    return ours, kind(str(source), args=alone, **common, **given())


def texts(*columns):
    """Eight rows. One in four is shorter than the others, so that all batches are padded alike, which saves traces."""
    rows = {name: enumerate(sentences(8, seed)) for seed, name in enumerate(columns)}
    return {name: [" ".join(["", *row.split()[: 3 if n % 4 else 2]]) for n, row in own] for name, own in rows.items()}


def assert_training_agrees(ours, plain, devices):
    """Unlike `assert_train_alike` it does not evaluate, which takes further traces."""
    start = weights(plain.model)
    with shared_by(devices, ours.model):
        ours.train()
    plain.train()
    assert logged(ours) == pytest.approx(logged(plain), rel=1e-3, abs=1e-5)
    assert_same_updates(weights(ours.model), weights(plain.model), start)
    assert_head_is_spread(ours.model)


def assert_head_is_spread(model):
    report = fxdp.report(model)
    assert report.form == "graph" and report.spread > 0.99, str(report)


def test_supervised_fine_tuning(visible, tmp_path):
    ours, plain = trainers(trl.SFTTrainer, trl.SFTConfig, visible, tmp_path, texts("prompt", "completion"))
    assert_train_alike(ours, plain, visible)
    assert_head_is_spread(ours.model)
    ours.save_model()
    assert_needs_no_fxdp(tmp_path / "ours")
    assert_same(weights(type(ours.model).from_pretrained(tmp_path / "ours")), weights(ours.model), 0)


def test_preference_tuning_spreads_the_reference_model_too(visible, tmp_path):
    ours, plain = trainers(trl.DPOTrainer, trl.DPOConfig, visible, tmp_path, texts("prompt", "chosen", "rejected"))
    assert_training_agrees(ours, plain, visible)
    assert_head_is_spread(ours.ref_model)


def test_kto_pairs_its_rows_within_the_whole_batch(visible, tmp_path):
    """It makes the pairs for its KL term before it calls ``Trainer.__init__``."""
    data = texts("prompt", "completion") | {"label": [True, False, False, True] * 2}
    ours, plain = trainers(trl.KTOTrainer, trl.KTOConfig, visible, tmp_path, data)
    assert ours.train_dataset.to_dict() == plain.train_dataset.to_dict()
    assert_training_agrees(ours, plain, visible)


def test_reward_model(visible, tmp_path):
    def model():
        return llama("LlamaForSequenceClassification", num_labels=1)

    data = texts("chosen", "rejected")
    assert_training_agrees(*trainers(trl.RewardTrainer, trl.RewardConfig, visible, tmp_path, data, model), visible)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_reinforcement_learning_trains_on_every_prompt(visible, tmp_path, name):
    seen = []

    def given():
        seen.append(own := [])

        def reward(completion_ids, number, **_):
            own.extend(number)
            return [float(sum(tokens) % 5) for tokens in completion_ids]

        return {"reward_funcs": reward}

    kinds = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    data = texts("prompt") | {"number": list(range(8))}
    options = {"gradient_accumulation_steps": 2, "num_generations": 2, "max_completion_length": 2}
    ours, plain = trainers(*kinds, visible, tmp_path, data, given=given, shuffle_dataset=False, beta=0, **options)
    # Both trainers generate in the same way, so one of them may save the traces that this takes.
    generate, completions = (ours if name == "GRPO" else plain).model.generate, []

    def record(**inputs):
        completions.append(generate(**inputs))
        torch.manual_seed(0)  # for the shuffle that follows
        return completions[-1]

    def repeat(input_ids, **_):
        """Sampling follows another stream on several devices, so the plain trainer is given the same completions."""
        assert torch.equal(completions[0][:, : input_ids.shape[1]], input_ids)
        torch.manual_seed(0)
        return completions.pop(0)

    ours.model.generate, plain.model.generate = record, repeat
    assert_training_agrees(ours, plain, visible)
    assert seen[0] == seen[1] == sorted(2 * list(range(8)))
