"""What two nets must have in common to share their traces, beyond what the guards of those traces check."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import nn

from fxdp.costs import cost_model
from fxdp.options import Options


def kind_of_net(model: Any, options: Options) -> Hashable:
    """The options that the passes follow, and the names in the report. It holds nothing of the user's."""
    parts = model.named_modules() if isinstance(model, nn.Module) else ()
    outline = tuple((name, type(part).__qualname__, _group_of(part)) for name, part in parts)
    return outline, repr(replace(options, criterion=None)), cost_model(options.devices[0])


def _group_of(part: nn.Module) -> str | None:
    """A trace holds a process group by its name, which no guard watches."""
    return getattr(part.process_group, "group_name", None) if isinstance(part, nn.SyncBatchNorm) else None
