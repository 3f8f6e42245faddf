"""A `Program` for a tiny module, as it stands after one pass."""

import pytest
import torch

from fxdp.arguments.roles import Roles
from fxdp.capture.inputs import program_for
from fxdp.capture.observer import Needs
from fxdp.capture.tracer import Tracer
from fxdp.model.references import References
from fxdp.passes import AS_REPLICAS, run_passes
from fxdp.passes.meta import Meta
from fxdp.passes.program import operator_name
from tests.support.parity import model_of

CPU = torch.device("cpu")


class _Traced(Exception):
    """Ends the call before the graph runs."""


def after(last, forward, *args, members=None, criterion=None, target=None, devices=(CPU, CPU), **settings):
    """Trace a `model_of` on ``args`` and run the pipeline through ``last``. Returns the program and that pass's rows.

    The default is one batch of 6 rows by 4. ``settings`` are attributes of the program.
    """
    model = model_of(forward, **(members or {}))(CPU)
    kwargs = {} if criterion is None else {"target": target}
    call = Roles(model, 0, {}, "target" if kwargs else None).read(args or (torch.randn(6, 4),), kwargs)
    found = []

    def backend(module, inputs):  # some passes ask Dynamo about the trace, so they run in here
        program = program_for(module, inputs, call, References(model, criterion), devices)
        vars(program).update(settings)
        try:
            run_passes(program, AS_REPLICAS[: AS_REPLICAS.index(last)])
            found.append((program, last(program)))
        except Exception as error:  # which Dynamo would wrap
            found.append(error)
        return stop

    def stop(*inputs):
        raise _Traced

    with pytest.raises(_Traced):
        Tracer(backend, Needs(True))(model, call, criterion, False, None)
    if isinstance(found[0], Exception):
        raise found[0]
    return found[0]


def calls(nodes):
    """The names of the operators among ``nodes``."""
    return [operator_name(node) for node in nodes if node.op.startswith("call")]


def marked(graph, key):
    """The names of the operators for which this attribute of `Meta` is set."""
    return calls(node for node in graph.nodes if getattr(Meta(node), key))


def node_named(graph, name):
    """The only call of this operator."""
    (node,) = (node for node in graph.nodes if calls([node]) == [name])
    return node


def centred(self, x):
    """Two stages, with a mean over the batch between them."""
    hidden = self.a(x)
    return self.b(hidden - hidden.mean(0))


def normed(self, x):
    return self.b(self.norm(self.a(x)))


NORM = {"norm": lambda _: torch.nn.BatchNorm1d(4)}
