"""Lower dynamic attributes: tensors and devices that the model keeps where ``nn.Module`` does not look."""

import re

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.model.references import References
from fxdp.passes.program import Program
from fxdp.reporting import Row

NAME = "lower attributes"


def lower_attributes(program: Program) -> list[Row]:
    """Collect every tensor input that is not the caller's into the program's state, under its path."""
    references, rows = program.references, []
    for node, value in program.examples.items():
        if not isinstance(value, Tensor) or program.arguments.get(node):
            continue
        source = _torch.source_name(node)
        if value in references:
            program.state[node] = references.path(value)
        elif value.dim() == 0 and value.dtype == torch.float64 and value.is_cpu:
            continue  # how Dynamo passes a Python float that varies
        else:
            program.state[node] = readable_source(source)
        if not references.is_registered(value):
            rows.append(
                Row(NAME, program.state[node], _describe(references, value), f"made an input of every {program.unit}")
            )
    return rows + ([] if program.is_pipeline else _device_rows(references, "follows each replica's device"))


def attribute_rows(references: References) -> list[Row]:
    """The rows of `lower_attributes` for the replica form, which has no graph to give inputs to."""
    done = "copied to each replica"
    rows = [Row(NAME, references.path(t), _describe(references, t), done) for t in references.hidden_tensors()]
    rows += [
        Row(NAME, path, "module outside the module tree", "rebuilt in each replica") for path in references.aliases
    ]
    return rows + _device_rows(references, "means each replica's device")


def side_effect() -> str | None:
    """The path of a Python object that the traced code leaves changed. Call it inside a Dynamo backend."""
    for source in _torch.traced_side_effects():
        return "model." * source.startswith("L['model'].") + readable_source(source)
    return None


def readable_source(source: str) -> str:
    """Dynamo's expression for an attribute of the model, as the user would write it."""
    path = re.sub(rf"\.(__dict__\['_\w+'\]|__dict__|{'|'.join(_torch.MODULE_TABLES)})\['(\w+)'\]", r".\2", source)
    return re.sub(r"^L\['model'\]\.|^[LG]\['(?:__import_)?(\w+)'\]", lambda match: match[1] or "", path)


def _describe(references: References, tensor: Tensor) -> str:
    holder = references.holder(tensor) if tensor in references else "a global or a class"
    return f"tensor {list(tensor.shape)} in {holder}"


def _device_rows(references: References, done: str) -> list[Row]:
    return [Row(NAME, path, f"stored device {device}", done) for path, device in references.stored_devices]
