"""Trains a model that needs three times the memory that each of four GPUs is allowed, and resumes it.

The cap holds for the rest of the process, so a test runs this as a script, with a folder for the checkpoint.
"""

import sys

import pytest
import torch
import transformers as hf

import fxdp

DEVICES = range(4)
BYTES_PER_WEIGHT = 16  # with its gradient and Adam's two moments; activations come on top


class SaveHalfway(hf.TrainerCallback):
    """The only checkpoint, since it takes seconds to write."""

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == 2


def llama(width, inner_width):
    sizes = {"vocab_size": 128, "hidden_size": width, "intermediate_size": inner_width, "num_hidden_layers": 4}
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=16, attention_dropout=0.1, use_cache=False, **sizes))


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train_and_resume(model, devices, folder):
    rows = [dict.fromkeys(("input_ids", "labels"), row) for row in torch.randint(128, (32, 16))]
    settings = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 2e-5, "optim": "adamw_torch_fused"}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    args = hf.TrainingArguments(folder, logging_steps=1, **settings, **quiet)
    kind = fxdp.parallel_trainer(hf.Trainer, devices, pipeline=True, microbatches=4)
    first = kind(model, args, train_dataset=rows, callbacks=[SaveHalfway()])
    first.train()
    assert fxdp.report(model).calls == {"pipeline": 4}, str(fxdp.report(model))

    # The model is used again, which saves building and tracing another. Its weights are two steps past the checkpoint.
    first.optimizer.state.clear()
    second = fxdp.parallel_trainer(hf.Trainer, devices)(model, args, train_dataset=rows)
    second.train(f"{folder}/checkpoint-2")
    assert len(losses(first)) == 4 and losses(second) == pytest.approx(losses(first), rel=1e-4)
    assert {int(state["step"]) for state in second.optimizer.state.values()} == {4}
    assert {weight.device.index for weight in model.parameters()} == set(DEVICES)


def main(folder):
    # Each layer takes 784 MiB of a cap of 1,048. Its matrices are large enough to get blocks that fit them exactly.
    model = llama(2048, 5632)
    cap = BYTES_PER_WEIGHT * model.num_parameters() // 3
    for device in DEVICES:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info(device)[1], device)
    train_and_resume(model, list(DEVICES), folder)
    peaks = [torch.cuda.max_memory_allocated(device) for device in DEVICES]
    assert max(peaks) <= cap and sum(peaks) >= 3 * cap, f"peaks of {peaks} with a cap of {cap}"


if __name__ == "__main__":
    main(sys.argv[1])
