"""Training scripts as people write them: a model, a batch, a loss and an optimizer. Weights and data are random."""

import inspect
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import Tensor, nn

from benchmarks.trl_script import sft_step

Batch = dict[str, Any]

ADAMW = partial(torch.optim.AdamW, lr=1e-5)
SGD = partial(torch.optim.SGD, lr=1e-4, momentum=0.9)


def own_loss(net: Any, batch: Batch) -> Tensor:
    return net(**batch).loss.mean()  # stock returns one loss per device


def classify(net: Any, batch: Batch) -> Tensor:
    return F.cross_entropy(net(batch["x"]), batch["y"])


def segment(net: Any, batch: Batch) -> Tensor:
    return F.cross_entropy(net(batch["x"])["out"], batch["y"])


def dice(net: Any, batch: Batch) -> Tensor:
    """Cross entropy plus the soft Dice loss of each class."""
    logits = net(batch["x"])["out"]
    scores = logits.softmax(1)
    truth = F.one_hot(batch["y"], logits.shape[1]).permute(0, 3, 1, 2).float()
    overlap, total = (scores * truth).sum((0, 2, 3)), (scores + truth).sum((0, 2, 3))
    return F.cross_entropy(logits, batch["y"]) + 1 - ((2 * overlap + 1) / (total + 1)).mean()


def log_likelihood(logits: Tensor, text: Batch) -> Tensor:
    """That of each row's tokens, without the padding."""
    chosen = logits[:, :-1].log_softmax(-1).gather(2, text["input_ids"][:, 1:, None]).squeeze(2)
    return (chosen * text["attention_mask"][:, 1:]).sum(1)


def prefer(net: Any, batch: Batch) -> Tensor:
    """The loss of direct preference optimization, with a forward for each side. The reference's margin is known."""
    chosen, rejected = (log_likelihood(net(**batch[side]).logits, batch[side]) for side in ("chosen", "rejected"))
    return -F.logsigmoid(0.1 * (chosen - rejected - batch["margin"])).mean()


def prefer_in_one_forward(net: Any, batch: Batch) -> Tensor:
    """The same loss, with both sides in one batch."""
    both = {name: torch.cat([batch["chosen"][name], batch["rejected"][name]]) for name in batch["chosen"]}
    logits, half = net(**both).logits, len(batch["margin"])
    chosen, rejected = log_likelihood(logits[:half], batch["chosen"]), log_likelihood(logits[half:], batch["rejected"])
    return -F.logsigmoid(0.1 * (chosen - rejected - batch["margin"])).mean()


def detect(net: Any, batch: Batch) -> Tensor:
    return torch.stack([loss.mean() for loss in net(**batch).values()]).sum()


def in_batch_negatives(net: Any, batch: Batch) -> Tensor:
    left, right = (F.normalize(net(**batch[side]).last_hidden_state.mean(1), dim=1) for side in ("left", "right"))
    return F.cross_entropy(20 * left @ right.T, torch.arange(len(left), device=left.device))


def generate(net: Any, batch: Batch) -> Tensor:
    method = partial(net.run, "generate") if hasattr(net, "run") else net.generate
    return method(**batch, max_new_tokens=32, min_new_tokens=32, pad_token_id=0)


@dataclass(frozen=True)
class Recipe:
    """One script.

    Attributes:
        rows: The batch size for each device.
        batch: Makes a batch of so many rows.
        optimizer: ``None`` for inference.
        varies: Whether each batch has another length.
        is_quantized: Whether its weights have scales, which stock would leave on the first device.
        trainer: Makes the step from the model, a batch and the devices, if a framework's trainer runs the script.
    """

    build: Callable[[], nn.Module]
    rows: int
    batch: Callable[[int], Batch]
    loss: Callable[[Any, Batch], Tensor] = own_loss
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = ADAMW
    accumulation: int = 1
    varies: bool = False
    is_quantized: bool = False
    trainer: Callable[[nn.Module, Batch, Sequence[torch.device]], Callable[[], None]] | None = None


class WordModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(10000, width), nn.Linear(width, 10000)
        self.rnn = nn.LSTM(width, width, 2, batch_first=True, dropout=0.2)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.rnn(self.embed(x))[0]).transpose(1, 2)


def with_lora(model: Any) -> nn.Module:
    import peft

    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=16, lora_dropout=0.05, task_type="CAUSAL_LM"))


def with_qlora(model: Any) -> nn.Module:
    """The model in 4 bits with adapters, as PEFT's manual prepares it."""
    import peft
    from bitsandbytes.backends.default import ops

    if not torch.cuda.is_available():  # for virtual devices it would spend minutes on compiling its kernels
        vars(ops).update({name: inspect.unwrap(own) for name, own in vars(ops).items() if inspect.isfunction(own)})
    settings = {
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.bfloat16,
    }
    quantization = hf.BitsAndBytesConfig(load_in_4bit=True, **settings)
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(folder)
        model = type(model).from_pretrained(folder, quantization_config=quantization, device_map={"": model.device})
    config = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config).train()


def paged_adamw(weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    import bitsandbytes

    return bitsandbytes.optim.PagedAdamW8bit(weights, lr=1e-5)


def tokens(rows: int, length: int) -> Tensor:
    return torch.randint(5, 10000, (rows, length))


def padded(rows: int, length: int) -> Batch:
    lengths = torch.randint(length // 2, length + 1, (rows, 1))
    return {"input_ids": tokens(rows, length), "attention_mask": (torch.arange(length) < lengths).long()}


def causal(rows: int, length: int) -> Batch:
    batch = padded(rows, length)
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] > 0, -100)}


def images(rows: int, side: int) -> Tensor:
    return torch.rand(rows, 3, side, side)


def boxes(rows: int, side: int) -> Batch:
    corners = side * torch.tensor([[0.04, 0.06, 0.4, 0.6], [0.2, 0.2, 0.8, 0.82]])
    targets = [{"boxes": corners.clone(), "labels": torch.tensor([1, 2])} for _ in range(rows)]
    return {"images": list(images(rows, side)), "targets": targets}


def recipes(is_tiny: bool = False) -> dict[str, Recipe]:
    """All recipes by name. The tiny ones have few layers and short inputs, and only show that the benchmark works."""

    def size(full: int, tiny: int) -> int:
        return tiny if is_tiny else full

    def bert(layers: int) -> Any:
        return hf.BertConfig(num_hidden_layers=size(layers, 1), hidden_size=size(768, 24))

    def gpt2(**settings: Any) -> Any:
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=size(12, 1), n_embd=size(768, 24), **settings))

    def decoder(kind: Any, layers: int, width: int, inner: int, **settings: Any) -> Any:
        sizes = {
            "hidden_size": size(width, 32),
            "intermediate_size": size(inner, 32),
            "num_hidden_layers": size(layers, 1),
        }
        return kind(**sizes, num_attention_heads=width // 64, vocab_size=32000, use_cache=False, **settings)

    def llama() -> Any:
        return hf.LlamaForCausalLM(decoder(hf.LlamaConfig, 16, 1024, 4096))

    def qwen() -> Any:
        """The layers of Qwen2.5-0.5B, but half as many, so that the head is more than two fifths of the work."""
        config = decoder(hf.Qwen2Config, 12, 896, 4864, num_key_value_heads=2, tie_word_embeddings=True)
        config.vocab_size, config.head_dim = size(150_000, 10_000), size(64, 2)
        return hf.Qwen2ForCausalLM(config)

    def mixtral() -> Any:
        experts = {"experts_implementation": "eager"} if is_tiny else {}  # the default needs a GPU's kernels
        return hf.MixtralForCausalLM(decoder(hf.MixtralConfig, 6, 512, 1024, output_router_logits=True, **experts))

    def whisper() -> Any:
        layers = dict.fromkeys(("encoder_layers", "decoder_layers"), size(4, 1))
        config = hf.WhisperConfig(**layers, d_model=size(384, 24), max_source_positions=frames // 2)
        return hf.WhisperForConditionalGeneration(config)

    def t5() -> Any:
        config = hf.T5Config(num_layers=size(6, 1), d_model=size(512, 16), decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config)

    def detector() -> Any:
        settings = {"min_size": size(512, 32), "box_batch_size_per_image": size(512, 4)}
        return torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=5, **settings)

    def retinanet() -> Any:
        settings = {"weights_backbone": None, "num_classes": size(91, 5), "min_size": size(512, 32)}
        return torchvision.models.detection.retinanet_resnet50_fpn(**settings)

    def wav2vec2() -> Any:
        widths = {"hidden_size": size(768, 48), "intermediate_size": size(3072, 32), "conv_dim": [size(512, 8)] * 7}
        return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(num_hidden_layers=size(12, 1), **widths))

    def masks(rows: int) -> Batch:
        return {"x": images(rows, side), "y": torch.randint(150, (rows, side, side))}

    def pairs(rows: int) -> Batch:
        return {name: padded(rows, size(512, 8)) for name in ("chosen", "rejected")} | {"margin": torch.randn(rows)}

    def speech(rows: int) -> Batch:
        labels = torch.randint(1, 32, (rows, size(40, 4)))
        return {"input_values": torch.randn(rows, size(80_000, 8000)), "labels": labels}

    segmenter = partial(torchvision.models.segmentation.fcn_resnet50, weights_backbone=None, num_classes=150)
    text, frames, side = partial(causal, length=size(512, 8)), size(3000, 16), size(384, 16)
    return {
        "resnet50": Recipe(
            torchvision.models.resnet50,
            size(32, 2),
            lambda rows: {"x": images(rows, size(224, 32)), "y": torch.randint(1000, (rows,))},
            classify,
            SGD,
        ),
        "segmentation": Recipe(segmenter, size(4, 2), masks, segment, SGD),
        "dice": Recipe(segmenter, size(4, 2), masks, dice, SGD),
        "bert_any_length": Recipe(
            lambda: hf.BertForSequenceClassification(bert(12)),
            size(16, 2),
            lambda rows: (
                padded(rows, random.randrange(size(96, 6), size(160, 8))) | {"labels": torch.randint(2, (rows,))}
            ),
            varies=True,
        ),
        "two_forwards": Recipe(
            lambda: hf.BertModel(bert(6), add_pooling_layer=False),
            size(32, 2),
            lambda rows: {name: padded(rows, size(64, 8)) for name in ("left", "right")},
            in_batch_negatives,
        ),
        "gpt2_accumulated": Recipe(partial(gpt2, use_cache=False), 2, text, accumulation=4),
        "llama": Recipe(llama, 2, text),
        "preference": Recipe(llama, 2, pairs, prefer),
        "preference_joined": Recipe(llama, 2, pairs, prefer_in_one_forward),
        "llama_lora": Recipe(lambda: with_lora(llama()), 2, text),
        "qlora": Recipe(lambda: with_qlora(llama()), 2, text, optimizer=paged_adamw, is_quantized=True),
        "trl_sft": Recipe(qwen, size(8, 2), partial(padded, length=size(512, 8)), trainer=sft_step),
        "t5": Recipe(t5, size(16, 2), lambda rows: padded(rows, size(128, 8)) | {"labels": tokens(rows, size(32, 6))}),
        "whisper": Recipe(
            whisper,
            size(4, 2),
            lambda rows: {"input_features": torch.randn(rows, 80, frames), "labels": tokens(rows, size(48, 6))},
        ),
        "lstm": Recipe(
            partial(WordModel, size(1024, 16)),
            size(32, 2),
            lambda rows: {name: tokens(rows, size(70, 5)) for name in "xy"},
            classify,
        ),
        "mixtral": Recipe(
            mixtral,
            size(4, 2),
            partial(causal, length=size(256, 8)),
        ),
        "faster_rcnn": Recipe(
            detector, 2, partial(boxes, side=size(512, 32)), detect, partial(torch.optim.SGD, lr=1e-7)
        ),
        "retinanet": Recipe(
            retinanet, 2, partial(boxes, side=size(512, 32)), detect, partial(torch.optim.SGD, lr=1e-7)
        ),
        "wav2vec2": Recipe(wav2vec2, size(4, 2), speech),
        "generate": Recipe(
            lambda: gpt2().eval(),
            size(8, 2),
            lambda rows: {"input_ids": tokens(rows, 32), "attention_mask": torch.ones(rows, 32, dtype=torch.long)},
            generate,
            optimizer=None,
        ),
    }
