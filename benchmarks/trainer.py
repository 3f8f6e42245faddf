"""A LoRA fine-tune through transformers' Trainer on all the visible GPUs, beside one, at the same total batch."""

import argparse
import itertools
import statistics
import tempfile
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import fxdp

WARM_UP = 4  # steps that trace and capture
VOCABULARY = 8192  # so that the head has about the share of the work that it has in a full model


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
        self.times.append(time.perf_counter())


def build(options: argparse.Namespace) -> torch.nn.Module:
    torch.manual_seed(0)
    width = options.width
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=options.layers, **sizes))
    return get_peft_model(model.bfloat16(), LoraConfig(r=16, task_type="CAUSAL_LM"))


def train(options: argparse.Namespace, devices: list[str]) -> str:
    model, clock = build(options), Clock()
    tokens = torch.randint(VOCABULARY, (options.batch * options.steps, options.length))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch // len(devices),
            max_steps=options.steps,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=options.checkpointing,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        if len(devices) == 1:
            args._n_gpu = min(args.n_gpu, 1)  # as if no other were visible
        kind = fxdp.parallel_trainer(Trainer, devices) if len(devices) > 1 else Trainer
        trainer = kind(model, args, train_dataset=data, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        loss = trainer.train().training_loss
    step = statistics.median(after - before for before, after in itertools.pairwise(clock.times[WARM_UP:]))
    found = f"{1e3 * step:.0f} ms a step, {clock.times[WARM_UP] - start:.1f} s to warm up, mean loss {loss:.4f}"
    if len(devices) == 1:
        return f"one device: {found}"
    report = fxdp.report(model)
    return f"fxdp on {len(devices)}: {found}, {report.form} form, {report.graph_replays} graph replays"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 4, "width": 2048, "length": 512, "batch": 32, "steps": 14}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--checkpointing", action="store_true")
    options = parser.parse_args()
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu", "cpu"]
    if options.batch % len(devices) or options.steps < WARM_UP + 2:
        parser.error(f"--batch must be a multiple of {len(devices)}, and --steps at least {WARM_UP + 2}")
    for own in (devices[:1], devices):
        print(train(options, own), flush=True)


if __name__ == "__main__":
    main()
