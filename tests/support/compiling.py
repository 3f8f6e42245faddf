"""Watching what ``compile=True`` compiles, with Inductor itself or with all of it but the generation of kernels."""

from dataclasses import dataclass, field

from torch._dynamo.backends.debugging import boxed_nop

from fxdp import _torch


@dataclass
class Compilation:
    """One compilation, with the device of each call of its code."""

    code: object
    calls: list = field(default_factory=list)


def watch_compilations(monkeypatch):
    """A list to which each compilation is added from now on."""
    found = []

    class Watched(_torch.InductorCode):
        def __init__(self, *args):
            super().__init__(*args)
            found.append(own := Compilation(self))
            self._calls = own.calls

        def __call__(self, *args):
            results = super().__call__(*args)
            self._calls.append(results[0].device)
            return results

    monkeypatch.setattr(_torch, "InductorCode", Watched)
    return found


def skip_kernels(monkeypatch):
    """Have the graphs of forward and backward run operator by operator. A C++ compiler takes seconds for each."""
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx_inner", lambda graph, inputs, **_: boxed_nop(graph, inputs)
    )
