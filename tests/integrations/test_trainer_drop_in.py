"""transformers' Trainer with `fxdp.DataParallel`."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp import virtual

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def train(devices, folder, wrap=lambda model: model, wrap_later=lambda model: model):
    """Returns the trainer and its losses. The last batch is short."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes))
    tokens = torch.randint(32, (16, 7))
    data = [{"input_ids": row, "labels": row.masked_fill(row < 8, -100)} for row in tokens]

    class Arguments(transformers.TrainingArguments):
        """Trainer counts CUDA devices only."""

        n_gpu = len(devices)

        @property
        def device(self):
            return super().device and devices[0]

    options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.1, "optim": "sgd"}
    quiet = {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = Arguments(str(folder), save_strategy="no", remove_unused_columns=False, **options, **quiet)
    trainer = transformers.Trainer(wrap(model.to(devices[0])), arguments, train_dataset=data)
    trainer.accelerator.device_placement = False  # it knows no virtual device, and would choose the CPU
    trainer.model_wrapped = wrap_later(trainer.model)
    virtual.products.clear()
    trainer.train()
    assert all(virtual.products[device.index] for device in devices)
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.filterwarnings("ignore:.*scalar")
@pytest.mark.parametrize("how", ["wrap", "wrap_later"])
def test_trains_to_stocks_losses_and_is_not_wrapped_again(devices, tmp_path, how):
    stock, expected = train(devices, tmp_path, **({"wrap": nn.DataParallel} if how == "wrap" else {}))
    trainer, losses = train(devices, tmp_path, **{how: fxdp.DataParallel})
    assert type(stock.model_wrapped) is nn.DataParallel
    assert type(trainer.model_wrapped) is fxdp.DataParallel
    assert fxdp.report(trainer.model_wrapped).traces > 0, fxdp.report(trainer.model_wrapped).reason
    assert len(losses) == 6
    assert losses == pytest.approx(expected, rel=1e-4)
