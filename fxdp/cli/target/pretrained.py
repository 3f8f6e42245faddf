"""A transformers model as TARGET: a Hub name, or a folder from ``save_pretrained``."""

import inspect
import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.cli.errors import UsageError
from fxdp.cli.target.inputs import IGNORED, ROWS_PER_DEVICE
from fxdp.cli.target.loading import ModelFile

_LENGTH = 16
_WHERE_TO_LOAD = ("cache_dir", "local_files_only", "revision", "subfolder", "trust_remote_code")


def is_pretrained(target: str) -> bool:
    """A Hub name is ``owner/name``. What looks like a mistyped path is not sent to the Hub."""
    if os.path.exists(target):
        return os.path.isfile(os.path.join(target, "config.json"))
    is_name = bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", target))
    return is_name and not target.endswith(".py") and not os.path.exists(os.path.dirname(target))


def load_pretrained(
    target: str, arguments: dict[str, Any], devices: Sequence[torch.device]
) -> tuple[ModelFile, str, nn.Module]:
    """A file that stands for ``target`` and has its example inputs, the name of its class, and the model."""
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            f"{target} is not a Python file, and loading it as a pretrained model needs transformers.\n"
            "Run `pip install transformers`, or name the file that holds the model."
        ) from error
    options = {"trust_remote_code": False} | ({} if devices[0].type == "cuda" else {"use_kernels": False}) | arguments
    try:
        where = {name: value for name, value in options.items() if name in _WHERE_TO_LOAD}
        config = transformers.AutoConfig.from_pretrained(target, **where)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        model = kind.from_pretrained(target, **options).train()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"cannot load {target} as a pretrained model: {reason}.\n"
            "Check the name and each --arg, or name the Python file that holds the model."
        ) from error
    module = ModuleType("pretrained")
    if inputs := _text_inputs(model, ROWS_PER_DEVICE * len(devices)):
        vars(module)["example_inputs"] = inputs
    return ModelFile(target, Path(inspect.getfile(type(model))), module), type(model).__name__, model


def _text_inputs(model: Any, rows: int) -> dict[str, Tensor]:
    """Padded tokens, with labels for a model that predicts tokens. Other inputs are guessed as for any model."""
    if model.main_input_name != "input_ids":
        return {}
    tokens = torch.randint(model.get_input_embeddings().num_embeddings, (rows, _LENGTH))
    mask = torch.arange(_LENGTH) < _LENGTH - torch.arange(rows)[:, None] % (_LENGTH // 2)
    inputs, taken = {"input_ids": tokens, "attention_mask": mask.long()}, inspect.signature(model.forward).parameters
    if "labels" in taken and model.get_output_embeddings() is not None:
        inputs["labels"] = tokens.masked_fill(~mask, IGNORED)
    elif model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens.clone()
    return {name: value for name, value in inputs.items() if name in taken}
