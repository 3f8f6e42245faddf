"""The step of TRL's ``SFTTrainer`` with its default loss, precision and optimizer, for the benchmark of scripts."""

import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers
import torch
import transformers as hf
from torch import nn

import fxdp


def sft_step(model: nn.Module, batch: dict[str, Any], devices: Sequence[torch.device]) -> Callable[[], None]:
    """One optimizer step on the rows of ``batch``. With several ``devices``, the trainer is a parallel one.

    ``train`` cannot be paused. It takes one step, which sets the trainer up. Later steps call what its loop calls.
    """
    import datasets
    import trl

    home = devices[0]
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(home)
    texts = [row[mask > 0].tolist() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    kind = fxdp.parallel_trainer(trl.SFTTrainer, devices) if len(devices) > 1 else trl.SFTTrainer
    with tempfile.TemporaryDirectory() as folder:
        args = trl.SFTConfig(
            folder,
            per_device_train_batch_size=len(texts) // len(devices),
            max_steps=1,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **({} if home.type == "cuda" else {"bf16": False, "optim": "adamw_torch", "dataloader_pin_memory": False}),
        )
        args._n_gpu = 1  # as if no other were visible, since TRL refuses several
        data = datasets.Dataset.from_dict({"input_ids": texts})
        trainer = kind(model, args, train_dataset=data, processing_class=_tokenizer())
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    epochs = itertools.chain.from_iterable(itertools.repeat(trainer.get_train_dataloader()))

    def step() -> None:
        (inputs,), tokens = trainer.get_batch_samples(epochs, 1, home)
        trainer.training_step(trainer.model_wrapped, inputs, tokens)
        trainer.accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        trainer.optimizer.step()
        model.zero_grad()

    return step


def _tokenizer() -> Any:
    """The texts are tokens already, so it only has to name the padding."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
