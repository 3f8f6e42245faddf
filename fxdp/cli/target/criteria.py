"""Finds the loss that ``--criterion`` names."""

import difflib
from collections.abc import Callable
from typing import Any

from torch import nn

from fxdp.cli.errors import UsageError
from fxdp.cli.target.discovery import call_builder, look_up
from fxdp.cli.target.loading import ModelFile, load


def find_criterion(spec: str, file: ModelFile) -> Callable[..., Any]:
    """Look ``spec`` up in the model's file, in ``torch.nn`` or as a target. A class is called without arguments."""
    if ":" in spec:
        file, name = load(spec)
        value = look_up(file, name or "")
    else:
        value = _by_name(spec, file)
    if isinstance(value, type):
        fix = f"Add a line such as `criterion = {value.__name__}(...)` to the file, and pass --criterion criterion."
        value = call_builder(value, {}, f"--criterion {spec}", file, lambda missing: fix)
    if not callable(value):
        raise UsageError(
            f"--criterion {spec} is a {type(value).__name__}, which cannot be called.\n"
            "Name a module or a function of (output, target)."
        )
    return value


def _by_name(spec: str, file: ModelFile) -> Any:
    known = {**vars(nn.functional), **vars(nn), **file.names}
    name = spec.removeprefix("torch.").removeprefix("nn.").removeprefix("functional.").removeprefix("F.")
    if name in known:
        return known[name]
    likely = difflib.get_close_matches(name, known, 1) or ["CrossEntropyLoss"]
    raise UsageError(
        f"--criterion {spec}: neither {file.label} nor torch.nn defines it.\n"
        f"Name a loss such as {likely[0]}, or write package.module:name."
    )
