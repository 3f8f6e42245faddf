"""transformers' trainers through `parallel_trainer`, beside the plain ones on one device at the same total batch."""

import copy

import pytest
import torch
from torch import nn

import fxdp
from fxdp import in_place
from tests.integrations.support import (
    arguments,
    assert_needs_no_fxdp,
    assert_same_updates,
    assert_train_alike,
    bert,
    llama,
    logged,
    shared_by,
    t5,
    token_rows,
    weights,
)
from tests.support.parity import assert_same, saved_and_loaded

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
Trainer, TrainingArguments = transformers.Trainer, transformers.TrainingArguments

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxdp.FxdpWarning")]


def trainers(devices, folder, build, data, kinds=(Trainer, TrainingArguments), **options):
    """A parallel trainer with 3 rows for each device, and a plain one with all the rows on one."""
    kind, args = kinds
    sets = {"train_dataset": data, "eval_dataset": data[:11]}
    ours = fxdp.parallel_trainer(kind, devices)(build(), arguments(args, folder / "ours", 3, **options), **sets)
    return ours, kind(build(), arguments(args, folder / "plain", 3 * len(devices), True, **options), **sets)


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def test_llama_with_lora_checkpointing_and_accumulation(visible, tmp_path):
    options = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    ours, plain = trainers(visible, tmp_path, lora, token_rows(23), **options)
    assert_train_alike(ours, plain, visible)
    ours.save_model()
    assert_needs_no_fxdp(tmp_path / "ours")
    loaded = pytest.importorskip("peft").PeftModel.from_pretrained(llama(), tmp_path / "ours", torch_device="cpu")
    assert_same(weights(loaded), weights(ours.model), 0)


def test_bert_token_classification_saves_and_resumes(visible, tmp_path):
    data, options = token_rows(17, 5), {"save_strategy": "steps", "save_steps": 2}
    ours, plain = trainers(visible, tmp_path, bert, data, **options)
    assert_train_alike(ours, plain, visible)
    with shared_by(visible, ours.model):
        scores = ours.predict(data[:11]).predictions
    assert scores == pytest.approx(plain.predict(data[:11]).predictions, abs=1e-4)
    assert_needs_no_fxdp(tmp_path / "ours")
    assert_same(weights(type(ours.model).from_pretrained(tmp_path / "ours/checkpoint-3")), weights(ours.model), 0)

    resumed, _ = trainers(visible, tmp_path / "again", bert, data)
    with shared_by(visible, resumed.model):
        resumed.train(str(tmp_path / "ours/checkpoint-2"))
    assert_same_updates(weights(resumed.model), weights(plain.model), weights(bert()))


def test_torch_compile_is_spread(visible, tmp_path, monkeypatch):
    """Virtual devices are not compiled for, and Inductor has tests of its own."""
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")  # transformers may set it, and it is to be put back
    data = token_rows(12, 5)
    plain = Trainer(bert(), arguments(TrainingArguments, tmp_path / "plain", 6, True), train_dataset=data)
    plain.train()  # first, as all trainers share accelerate's settings
    args = arguments(TrainingArguments, tmp_path / "ours", 3, torch_compile=True)
    ours = fxdp.parallel_trainer(Trainer, visible)(model := bert(), args, train_dataset=data)
    with shared_by(visible, model):
        ours.train()
    assert_same_updates(weights(model), weights(plain.model), weights(bert()))
    assert in_place.net_of(model)._dispatcher.options.compile


def test_t5_with_generation(visible, tmp_path):
    kinds, data = (transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments), token_rows(11)
    ours, plain = trainers(visible, tmp_path, t5, data, kinds, predict_with_generate=True, generation_max_length=4)
    assert_train_alike(ours, plain, visible)
    unlabelled = [{name: row[name] for name in ("input_ids", "attention_mask")} for row in data]
    with shared_by(visible, ours.model):
        tokens = ours.predict(unlabelled).predictions
    assert tokens.tolist() == plain.predict(unlabelled).predictions.tolist()
    ours.save_model()
    assert_same(weights(type(ours.model).from_pretrained(tmp_path / "ours")), weights(ours.model), 0)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision(request, tmp_path, precision, dtype):
    """Virtual devices have no autocast, and Trainer has no fp16 on the CPU."""
    if not torch.cuda.is_available() and precision == "fp16":
        pytest.skip("needs GPUs")
    devices = request.getfixturevalue("visible") if torch.cuda.is_available() else [torch.device("cpu")] * 2
    options = {precision: True, "use_cpu": devices[0].type == "cpu"}
    ours, plain = trainers(devices, tmp_path, llama, token_rows(11), **options)
    for scaler in filter(None, (ours.accelerator.scaler, plain.accelerator.scaler)):
        scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})  # the default would skip both steps
    assert_train_alike(ours, plain, devices, 2e-2)
    seen = []
    ours.model.lm_head.register_forward_hook(lambda layer, args, output: seen.append(output.dtype))
    ours.evaluate()
    assert set(seen) == {dtype}


def test_model_init_and_a_subclass_with_a_teacher(visible, tmp_path):
    def train(base, args):
        class Distilling(base):
            def compute_loss(self, model, inputs, **options):
                return nn.functional.mse_loss(model(**inputs).logits, self.teacher(**inputs).logits.detach() + 1)

        trainer = Distilling(args=args, model_init=lambda: bert(), train_dataset=token_rows(12, 5))
        trainer.teacher = bert().to(visible[0])
        trainer.train()
        return trainer

    plain = train(Trainer, arguments(TrainingArguments, tmp_path, 6, True))
    with shared_by(visible, lambda: fxdp.report(ours.teacher), least=0.9):
        ours = train(fxdp.parallel_trainer(Trainer, visible), arguments(TrainingArguments, tmp_path, 3))
    assert logged(ours) == pytest.approx(logged(plain), rel=1e-3)


def test_a_subclass_whose_steps_call_no_others(visible, tmp_path):
    def make(base, args):
        class Own(base):
            def training_step(self, model, inputs, count=None):
                self.accelerator.backward(loss := model(**self._prepare_inputs(inputs)).loss)
                return loss.detach()

            def prediction_step(self, model, inputs, *args, **options):
                return self.teacher(**self._prepare_inputs(inputs)).loss.detach(), None, None

        return Own(args=args, model_init=lambda: bert(), train_dataset=token_rows(12, 5))

    plain = make(Trainer, arguments(TrainingArguments, tmp_path, 6, True))
    ours = make(fxdp.parallel_trainer(Trainer, visible), arguments(TrainingArguments, tmp_path, 3))
    plain.train()
    with shared_by(visible, lambda: fxdp.report(ours.model)):
        ours.train()
    ours.teacher, plain.teacher = bert().to(visible[0]), bert().to(visible[0])
    plain.evaluate(token_rows(6, 5))
    with shared_by(visible, ours.teacher):
        ours.evaluate(token_rows(6, 5))
    assert logged(ours) == pytest.approx(logged(plain), rel=1e-3)


def test_a_second_trainer_applies_its_own_options(visible, tmp_path):
    model, args = bert(), arguments(TrainingArguments, tmp_path, 3)
    fxdp.parallel_trainer(Trainer, visible, shares=[5, 1])(model, args)
    second = fxdp.parallel_trainer(Trainer, visible, shares=[1, 1])(model, args)
    with shared_by(visible, model, least=0.9):
        second.evaluate(token_rows(6, 5))


def test_the_batch_is_multiplied_once_and_the_users_arguments_stay(visible, tmp_path):
    args = arguments(TrainingArguments, tmp_path, 3)
    kind = fxdp.parallel_trainer(fxdp.parallel_trainer(Trainer), visible)  # as when a notebook's cell runs twice
    first = kind(bert(), args)
    given = (args, first.args, copy.deepcopy(first.args), saved_and_loaded(first.args))
    for trainer in (first, *(kind(bert(), args=own) for own in given)):
        assert (trainer.args.train_batch_size, trainer.args.eval_batch_size, trainer.args.n_gpu) == (6, 6, 1)
    assert (args.per_device_train_batch_size, args.n_gpu) == (3, 2)
    assert type(first.args) is TrainingArguments


@pytest.mark.parametrize("parallelize", [fxdp.parallelize, fxdp.parallelize_])
def test_the_plain_trainer_does_not_put_stock_around_a_parallel_model(visible, tmp_path, parallelize):
    args = arguments(TrainingArguments, tmp_path, 3, remove_unused_columns=False)
    trainer = Trainer(parallelize(bert(), visible), args, train_dataset=token_rows(12, 5))
    with pytest.raises(fxdp.FxdpError, match=r"fxdp.parallel_trainer\(Trainer\)"):
        trainer.train()


def test_bad_input_leaves_the_model_alone(visible, tmp_path):
    model, args = bert(), arguments(TrainingArguments, tmp_path, 3)
    offloaded = bert()
    offloaded.hf_device_map = {"bert": 0, "classifier": "disk"}
    for make, message in [
        (lambda: fxdp.parallel_trainer(model), "not a BertForTokenClassification"),
        (lambda: fxdp.parallel_trainer(Trainer, capture="eager"), "neither capture nor criterion"),
        (lambda: fxdp.parallel_trainer(Trainer, visible[::-1])(model, args), "must be the first of devices"),
        (lambda: fxdp.parallel_trainer(Trainer, visible, shares=[1])(model, args), "shares is"),
        (lambda: fxdp.parallel_trainer(Trainer)(nn.DataParallel(model), args), "Pass its .module"),
        (lambda: fxdp.parallel_trainer(Trainer)(offloaded, args), "on the CPU or on disk"),
    ]:
        with pytest.raises(fxdp.FxdpError, match=message):
            make()
    assert model.device.type == "cpu"
