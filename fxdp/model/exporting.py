"""Exporters record the plain model, since what they write runs on one device and without fxdp."""

import sys

import torch
from torch import fx

from fxdp.errors import FxdpError

# Some earlier releases of Dynamo answer ``is_exporting`` with True under a plain ``torch.compile`` too.
DYNAMO_KNOWS_EXPORT = torch.__version__ >= "2.16"


def is_exporting() -> bool:
    """Whether ``torch.export``, the ONNX exporter or TorchScript's tracer is recording this call."""
    if torch.compiler.is_dynamo_compiling():
        return DYNAMO_KNOWS_EXPORT and torch.compiler.is_exporting()
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_called_from(package: str) -> bool:
    """Whether code in ``package`` has called the function that asks. Exporters inspect a module before they record."""
    return not torch.compiler.is_dynamo_compiling() and sys._getframe(2).f_globals.get("__name__", "").startswith(
        package
    )


def is_listed_by_symbolic_trace() -> bool:
    """Whether ``fx.symbolic_trace`` has called the ``named_modules`` that asks, directly or through a parent."""
    if torch.compiler.is_dynamo_compiling() or is_exporting():  # an exporter uses the same tracer
        return False
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "named_modules":
        frame = frame.f_back
    return frame.f_globals.get("__name__") == fx.symbolic_trace.__module__


def cannot_export(exporter: str) -> FxdpError:
    return FxdpError(
        f"{exporter} cannot take a net from fxdp.parallelize, whose program runs on several devices. "
        "Use net.module in its place, which is your model and has the same weights."
    )
