"""Pipelines through transformers' and TRL's trainers, beside the same run on one device."""

import pytest
import torch

import fxdp
from tests.integrations.support import (
    NO_KERNELS,
    arguments,
    assert_needs_no_fxdp,
    assert_same_updates,
    llama,
    logged,
    map_of_two_layers,
    overlapping,
    places,
    sentence_encoder,
    sentences,
    token_rows,
    tokenizer,
    weights,
)
from tests.support.parity import assert_same
from tests.support.quantized import NESTED_NF4, skip_compilation

accelerate, hf = pytest.importorskip("accelerate"), pytest.importorskip("transformers")

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxdp.FxdpWarning")]

SHARDS = {"microbatches": 2}  # on GPUs, these models have too little work for fxdp to choose several


def two_layers():
    return llama(num_hidden_layers=2, intermediate_size=64)


def under_a_map(devices):
    return accelerate.dispatch_model(two_layers(), map_of_two_layers(devices))


@pytest.fixture
def never_gathered(monkeypatch, visible):
    """Fails as soon as a language model that is not marked ``is_plain`` has all its weights on one of the devices."""
    convert = torch.nn.Module._apply

    def checked(module, *args, **kwargs):
        convert(module, *args, **kwargs)
        if isinstance(module, (hf.LlamaModel, hf.BertModel)) and not getattr(module, "is_plain", False):
            assert set(places(module).values()) != {visible[0]}
        return module

    monkeypatch.setattr(torch.nn.Module, "_apply", checked)


def plain(model):
    model.model.is_plain = True
    return model


def assert_pipeline_trains_alike(ours, alone, devices):
    start, homes = weights(alone.model), places(ours.model)
    with overlapping(devices, lambda: fxdp.report(ours.model)):
        ours.train()
    alone.train()
    assert logged(ours) == pytest.approx(logged(alone), rel=1e-3, abs=1e-5)
    assert_same_updates(weights(ours.model), weights(alone.model), start)
    assert places(ours.model) == homes and set(homes.values()) == set(devices)


@pytest.mark.parametrize("has_map", [True, False], ids=["device_map", "placed"])
def test_training_evaluating_and_resuming(visible, tmp_path, never_gathered, has_map):
    """A script under a ``device_map`` keeps its batch size, and ``pipeline=True`` keeps that of replicas."""
    settings = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "max_grad_norm": 0.5, "gradient_accumulation_steps": 2}
    settings |= {"save_strategy": "steps", "save_steps": 1}
    data = {"train_dataset": token_rows(16), "eval_dataset": token_rows(4)}

    def trainer():
        args = arguments(hf.TrainingArguments, tmp_path / "ours", 4 if has_map else 2, **settings)
        kind = fxdp.parallel_trainer(hf.Trainer, visible, pipeline="auto" if has_map else True, **SHARDS)
        return kind(under_a_map(visible) if has_map else two_layers(), args, **data)

    args = arguments(hf.TrainingArguments, tmp_path / "plain", 4, True, **settings)
    ours, alone = trainer(), hf.Trainer(plain(two_layers()), args, **data)
    assert_pipeline_trains_alike(ours, alone, visible)
    if has_map:  # which copies the embeddings to the last device in vain, and the logits to the first
        with overlapping(visible, lambda: fxdp.report(ours.model)):
            found = ours.predict(data["eval_dataset"])
        assert_same(*(torch.tensor(own.predictions) for own in (found, alone.predict(data["eval_dataset"]))), 1e-3)

    assert_needs_no_fxdp(tmp_path / "ours")
    assert_same(weights(hf.LlamaForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-2")), weights(ours.model), 0)
    resumed = trainer()
    with torch.compiler.set_stance("force_eager"):  # which saves a trace
        resumed.train(str(tmp_path / "ours/checkpoint-1"))
    assert_same_updates(weights(resumed.model), weights(ours.model), weights(two_layers()))
    assert all(state["exp_avg"].device == weight.device for weight, state in resumed.optimizer.state.items())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="virtual devices have no autocast")
@pytest.mark.parametrize("has_map", [True, False], ids=["device_map", "placed"])
def test_fp16_with_loss_scaling_and_clipping(visible, tmp_path, has_map):
    settings, data = {"fp16": True, "max_grad_norm": 0.5}, {"train_dataset": token_rows(24)}
    args = arguments(hf.TrainingArguments, tmp_path, 4 if has_map else 2, **settings)
    kind = fxdp.parallel_trainer(hf.Trainer, visible, pipeline="auto" if has_map else True, **SHARDS)
    ours = kind(under_a_map(visible) if has_map else two_layers(), args, **data)
    with overlapping(visible, lambda: fxdp.report(ours.model)):
        ours.train()
    alone = hf.Trainer(two_layers(), arguments(hf.TrainingArguments, tmp_path, 4, True, **settings), **data)
    alone.train()
    assert ours.accelerator.scaler.get_scale() == alone.accelerator.scaler.get_scale()
    assert_same_updates(weights(ours.model), weights(alone.model), weights(two_layers()), 1e-2)


def test_nothing_gathers_a_placed_model(visible, tmp_path, never_gathered):
    """Not ``bf16_full_eval``, an optimizer that has state from the start, or a second trainer without the option."""
    model = two_layers()
    optimizers = (torch.optim.Adagrad(model.parameters()), None)
    args, rows = arguments(hf.TrainingArguments, tmp_path, 1, bf16_full_eval=False), token_rows(1)
    args.bf16_full_eval = True  # the constructor asks for a GPU that supports it
    first = fxdp.parallel_trainer(hf.Trainer, visible, pipeline=True)(model, args, None, rows, optimizers=optimizers)
    homes = places(model)
    first.train()
    assert all(state["sum"].device == weight.device for weight, state in first.optimizer.state.items())
    second = fxdp.parallel_trainer(hf.Trainer, visible, cuda_graphs=False)(model, args)
    assert second.evaluate(rows)["eval_loss"] > 0 and model.dtype == torch.bfloat16 and second.args.bf16_full_eval
    assert places(model) == homes and set(homes.values()) == set(visible)


def test_a_model_that_does_not_fit_is_placed_unasked(visible, tmp_path, never_gathered, monkeypatch):
    size = sum(weight.nbytes for weight in two_layers().parameters())
    for name in ("choice", "placement"):
        monkeypatch.setattr(f"fxdp.forms.pipeline.{name}.room_on", lambda device, model: 0.8 * size)
    args = arguments(hf.TrainingArguments, tmp_path, 3)
    trainer = fxdp.parallel_trainer(hf.Trainer, visible)(args=args, model_init=two_layers)
    assert set(places(trainer.model).values()) == set(visible) and trainer.args.train_batch_size == 6


def test_a_device_map_from_model_init_keeps_the_batch_size(visible, tmp_path):
    args = arguments(hf.TrainingArguments, tmp_path, 3)
    trainer = fxdp.parallel_trainer(hf.Trainer, visible)(args=args, model_init=lambda: under_a_map(visible))
    assert (trainer._train_batch_size, trainer.args.train_batch_size, trainer.args.eval_batch_size) == (3, 3, 3)


def test_pipeline_false_replicates_a_model_that_had_a_device_map(visible, tmp_path):
    args, rows = arguments(hf.TrainingArguments, tmp_path, 4, True), token_rows(4)
    ours = fxdp.parallel_trainer(hf.Trainer, visible, pipeline=False)(under_a_map(visible), args)
    expected = hf.Trainer(two_layers(), args).evaluate(rows)["eval_loss"]
    assert ours.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert set(places(ours.model).values()) == {visible[0]} and ours.args.eval_batch_size == 4
    assert fxdp.report(ours.model).form in ("graph", "islands")


def test_the_loss_of_a_sentence_encoder_does_not_gather_it(visible, tmp_path, never_gathered):
    pytest.importorskip("datasets")
    library, model = pytest.importorskip("sentence_transformers"), sentence_encoder(tmp_path, "cpu")
    args = arguments(library.SentenceTransformerTrainingArguments, tmp_path, 2)
    kind = fxdp.parallel_trainer(library.SentenceTransformerTrainer, visible, pipeline=True)
    trainer = kind(model, args, loss=lambda model: torch.nn.Sequential(model, torch.nn.Linear(16, 2)))
    assert set(places(model).values()) == set(visible) and trainer.loss[1].weight.device == visible[0]


# --- TRL ---


@pytest.fixture
def trl(monkeypatch):
    """It scores only the labelled tokens, as it does on GPUs."""
    found = pytest.importorskip("trl")
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True, raising=False)
    return found


def texts(*columns):
    rows = {name: enumerate(sentences(4, seed)) for seed, name in enumerate(columns)}
    data = {name: [" ".join(["", *row.split()[: 3 if n % 4 else 2]]) for n, row in own] for name, own in rows.items()}
    return {"train_dataset": pytest.importorskip("datasets").Dataset.from_dict(data), "processing_class": tokenizer()}


def test_supervised_fine_tuning_of_qlora_under_a_device_map(visible, tmp_path, trl, monkeypatch):
    skip_compilation(monkeypatch)
    peft = pytest.importorskip("peft")
    llama(num_hidden_layers=2, hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "source")

    def trainer(kind, is_split):
        place = {"": visible[0] if visible[0].type == "cuda" else "cpu"}
        loading = {"quantization_config": hf.BitsAndBytesConfig(**NESTED_NF4), "device_map": place}
        model = hf.LlamaForCausalLM.from_pretrained(tmp_path / "source", **loading).to(visible[0])
        model = accelerate.dispatch_model(model, map_of_two_layers(visible)) if is_split else model
        model = peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": False})
        adapters = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
        torch.manual_seed(0)
        args = arguments(trl.SFTConfig, tmp_path / "runs", 4, not is_split)
        return kind(peft.get_peft_model(model, adapters), args, **texts("prompt", "completion"))

    ours = trainer(fxdp.parallel_trainer(trl.SFTTrainer, visible, **SHARDS), True)
    assert_pipeline_trains_alike(ours, trainer(trl.SFTTrainer, False), visible)
    ours.save_model()
    assert_needs_no_fxdp(tmp_path / "runs")


def test_preference_tuning_pipelines_the_reference_model_too(visible, tmp_path, never_gathered, trl):
    two_layers().save_pretrained(source := tmp_path / "source")
    data, settings = texts("prompt", "chosen", "rejected"), {"gradient_checkpointing": False}
    args = arguments(trl.DPOConfig, tmp_path, 2, model_init_kwargs=dict(NO_KERNELS), **settings)
    ours = fxdp.parallel_trainer(trl.DPOTrainer, visible, pipeline=True, **SHARDS)(str(source), args=args, **data)
    args = arguments(trl.DPOConfig, tmp_path, 4, True, **settings)
    assert_pipeline_trains_alike(ours, trl.DPOTrainer(plain(two_layers()), plain(two_layers()), args, **data), visible)
    assert fxdp.report(ours.ref_model).form == "pipeline"


def test_a_device_map_that_trl_applies_keeps_the_batch_size(visible, tmp_path, trl):
    two_layers().save_pretrained(tmp_path)
    args = arguments(
        trl.DPOConfig, tmp_path, 4, model_init_kwargs={"device_map": map_of_two_layers(visible)} | NO_KERNELS
    )
    ours = fxdp.parallel_trainer(trl.DPOTrainer, visible)(
        str(tmp_path), args=args, **texts("prompt", "chosen", "rejected")
    )
    assert ours.args.train_batch_size == 4
    for model in (ours.model, ours.ref_model):
        assert fxdp.report(model).is_pipeline and set(places(model).values()) == set(visible)
