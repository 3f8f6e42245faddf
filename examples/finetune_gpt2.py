"""Fine-tune a pretrained language model through fxdp, beside a copy on one device, and generate from both.

It needs transformers, and downloads the model (350 MB) on first use.
"""

import argparse
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from comparison import two_devices
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxdp

MODEL = "distilbert/distilgpt2"
TOLERANCE = 1e-3

# Of unequal length, so that the shards have different numbers of labels.
TEXTS = [
    "The lighthouse keeper counts the gulls every morning and writes the number on the door.",
    "The ferry leaves when the baker says so.",
    "The island has one road, and it ends in the sea.",
    "The school closes for herring.",
    "The postman rows backwards.",
]
PROMPTS = ["The lighthouse keeper", "The island has", "The school", "The postman"]


def download() -> tuple[nn.Module, Any]:
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # two devices draw other numbers than one
    # transformers' optional kernels refuse device types that they do not know, such as the virtual one.
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False, **no_dropout)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def train(net: nn.Module, batch: Any, steps: int) -> Iterator[float]:
    """An ordinary loop, which does not know whether ``net`` is parallel."""
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)
    net.train()
    for _ in range(steps):
        loss = net(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def fine_tune(model: nn.Module, tokenizer: Any, devices: list[torch.device], steps: int, new_tokens: int = 16) -> None:
    single: Any = copy.deepcopy(model).to(devices[0])
    net = fxdp.parallelize(model, devices)

    batch = tokenizer([text + tokenizer.eos_token for text in TEXTS], padding=True, return_tensors="pt").to(devices[0])
    curve = list(train(single, batch, steps))
    for step, (loss, expected) in enumerate(zip(train(net, batch, steps), curve, strict=True), 1):
        print(f"step {step}: loss {loss:.5f}, on one device {expected:.5f}")
        if abs(loss - expected) > TOLERANCE:
            sys.exit(f"fxdp's loss differs from one device's at step {step}")
    print(f"the loss curve agrees with one device ({fxdp.report(net).form} form)\n")

    prompts = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt").to(devices[0])
    settings = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    tokens = net.eval().run("generate", **prompts, **settings)
    print("\n".join(map(repr, tokenizer.batch_decode(tokens, skip_special_tokens=True))))
    if not torch.equal(tokens, single.eval().generate(**prompts, **settings)):
        sys.exit("fxdp's tokens differ from one device's")
    print("the tokens agree with one device")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="how many training steps to take; 10 by default")
    options = parser.parse_args()
    with two_devices() as devices:
        fine_tune(*download(), devices, options.steps)
