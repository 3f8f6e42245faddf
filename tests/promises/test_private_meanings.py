"""Dynamo's private names still mean what fxdp takes them to mean. Most tests read the notes on one trace."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import _torch
from fxdp.arguments.roles import Roles
from fxdp.capture.failures import Uncaptured
from fxdp.capture.observer import Needs, TraceObserver
from fxdp.capture.tracer import Tracer


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def scaled(factor, x, shift):
    return x.mul(factor) + shift


def shown(old, new, number, tensor):
    """The observer looks at its arguments."""


@functools.cache
def cached():
    return 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.log, self.calls = nn.Parameter(torch.ones(4)), [1, 2], 0

    def method(self, x):
        return x.cos()

    def forward(self, x):
        shown(self.log, [3], 5, x)
        self.calls += 1
        x = functools.partial(scaled, cached(), shift=1)(x * random.randint(1, 1) * self.weight)
        x = checkpoint(self.method, Double.apply(x), use_reentrant=False)
        leaf = torch.ones(4)
        leaf.requires_grad = True
        return self.method(x) + leaf if x.sum() > 1e9 else None


def trace(model, backend):
    call = Roles(model, 0, {}, None, is_strict=False).read((torch.ones(6, 4),), {})
    return Tracer(backend, Needs(symbolic_batch=True))(model, call, None, False, None)


@pytest.fixture(scope="module")
def seen():
    notes, on_call = SimpleNamespace(model=Model(), calls={}, owners={}, branches=[]), TraceObserver.on_call

    def watch_call(observer, call):
        notes.calls.setdefault(call.name, SimpleNamespace(**vars(call), stack=call.frames, block=call.is_in_block))
        if call.function is shown:
            old, new, _, tensor = call.args
            notes.found = call.finder_of(old)[1](*call.root_scope), call.finder_of(new)
            notes.existed = [_torch.existed_before(value.realize()) for value in (old, new)]
            notes.items = list(map(_torch.constant_value, _torch.items_of(new)))
            notes.constants, notes.example = list(map(_torch.constant_value, call.args[2:])), _torch.example_of(tensor)
            notes.equal = [call.has_value(new, value) for value in ([3], [4], (3,))]
        return on_call(observer, call)

    def watch_attribute(observer, point, owner, name):
        notes.owners[name], notes.draws = _torch.python_object(owner), observer.draws
        return owner

    def backend(module, inputs):
        notes.graph, notes.effects = module.graph, _torch.traced_side_effects()
        notes.sources = {_torch.source_name(node): node for node in module.graph.find_nodes(op="placeholder")}
        notes.draw_indices = [_torch.python_draw_index(node) for node in notes.sources.values()]
        return module.forward

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TraceObserver, "on_call", watch_call)
        patch.setattr(TraceObserver, "on_attribute", watch_attribute)
        patch.setattr(TraceObserver, "on_branch", lambda _, condition: notes.branches.append(condition) or True)
        notes.result = trace(notes.model, backend)
    return notes


def test_the_top_of_the_stack_decides_a_branch(seen):
    assert [node.target.__name__ for node in seen.branches] == ["gt"]
    assert seen.result is not None  # although the condition is false


def test_the_stack_holds_the_owner_of_an_attribute(seen):
    assert seen.owners["log"] is seen.model and seen.owners["randint"] is random
    assert seen.calls["requires_grad_"].receiver.python_type() is torch.Tensor  # it stands for the assignment


def test_each_kind_of_callee_is_recognised(seen):
    partial = seen.calls["scaled"]
    assert (partial.function, len(partial.args), list(partial.kwargs)) == (scaled, 2, ["shift"])
    assert seen.calls["cached"].function is cached
    assert [seen.calls[name].receiver.python_type() for name in ("method", "mul")] == [Model, torch.Tensor]
    assert _torch.python_object(seen.calls["apply"].receiver) is Double
    assert sum(call.is_checkpoint for call in seen.calls.values()) == 1


def test_a_call_knows_its_place(seen):
    inner, outer, *_ = seen.calls["mul"].stack
    assert (inner.function, inner.line, outer.function) == ("scaled", scaled.__code__.co_firstlineno + 1, "forward")
    assert (seen.calls["mul"].block, seen.calls["cos"].block) == (False, True)


def test_a_variable_tells_its_value_and_its_origin(seen):
    assert seen.found[0] is seen.model.log and seen.found[1] is None
    assert (seen.existed, seen.items, seen.equal) == ([True, False], [3], [True, False, False])
    assert seen.constants == [5, _torch.UNKNOWN]
    assert _torch.is_fake(seen.example) and seen.example.size(0).node.hint == 6


def test_side_effects_and_draws_are_recorded(seen):
    assert seen.effects == ["L['model'].calls"]
    assert [(function, tuple(args)) for function, args, _ in seen.draws] == [(random.randint, (1, 1))]
    assert [index for index in seen.draw_indices if index is not None] == [0]


def test_inputs_and_blocks_have_the_names_that_the_passes_look_for(seen):
    assert "L['batch'][0][0].size()[0]" in seen.sources
    assert any(name.startswith("L['model'].") and "weight" in name for name in seen.sources)
    blocks = [node.target.name() for node in seen.graph.nodes if isinstance(node.target, _torch.HigherOrderOperator)]
    assert blocks == ["autograd_function_apply", "tag_activation_checkpoint"]


def test_an_error_of_the_backend_is_told_from_one_of_dynamo():
    def backend(module, inputs):
        raise fxdp.CaptureError("the backend's own words")

    with pytest.raises(Uncaptured, match=r"^the backend's own words$"):
        trace(nn.Tanh(), backend)
