"""Tracing like layers once: the call of a further one gets a copy of the nodes and the guards of an earlier one.

That is what Dynamo would trace, if the modules are alike in all that the trace has read, their arguments are alike,
and the call has read nothing else that differs and has had no effect. Two like layers are traced in earnest first.
Code that reaches a certain layer by another way than ``self`` then shows as reading outside its module in one of them.
"""

import functools
import gc
import logging
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from fxdp import _torch
from fxdp._torch import NotRepeatable, TracedCall, Variable
from fxdp.capture.prepared import ARGUMENT
from fxdp.model.likeness import Likeness, likeness
from fxdp.model.objects import ATOMS
from fxdp.tree import is_a

_MOST_PRECEDENTS = 8  # for one kind of call
_MOST_OBJECTS = 50_000
_READ_BY_NAME = (type, FunctionType, ModuleType, CodeType, logging.Logger)  # what code takes from them is seen in turn


@dataclass
class _Precedent:
    """A traced call.

    Attributes:
        used: The variables of the existing objects that it has used.
        earlier: The like call before it.
        objects: All that is within those that lie `outside`, once that is known.
    """

    module: nn.Module
    traced: _torch.TracedLayer
    used: list[Variable]
    earlier: "_Precedent | None"
    is_repeatable: bool
    objects: dict[int, Any] | None = None

    @functools.cached_property
    def outside(self) -> dict[Any, Variable]:
        """What it has used that is neither a part of the module nor an operand, by source."""
        layer = self.traced.layer
        given = set(map(id, layer.operands))
        used = {id(variable): variable for variable in self.used if id(variable.unwrap()) not in given}
        sources = ((source, variable) for variable in used.values() for source, _ in _torch.sources_of(variable))
        return {source: variable for source, variable in sources if not layer.owns(source)}


class LikeLayers:
    """The calls of modules in one trace.

    Args:
        values: The object that each source gives, for all that the trace has read so far.
        marks: Gives something that changes whenever the observer has noted what a copy of nodes would leave out.

    Attributes:
        used: The observer appends the variable of each existing object that the code uses.
        is_off: No call is to be repeated any more.
    """

    def __init__(self, values: Mapping[Any, Any], marks: Callable[[], Hashable]) -> None:
        self.used: list[Variable] = []
        self.is_off = False
        self._values, self._marks = values, marks
        self._precedents: dict[tuple, list[_Precedent]] = {}

    def trace(self, call: TracedCall) -> Variable:
        module = _torch.called_module(call)
        if module is None or self.is_off or not _torch.child_table(module):  # a single layer is as quick to trace
            return call.trace()
        try:
            layer = _torch.LayerCall(call)
        except NotRepeatable:
            return call.trace()
        precedents, earlier = self._precedents.setdefault((type(module), layer.kind), []), None
        for precedent in reversed(precedents):
            if not (found := likeness(precedent.module, module)):
                continue
            try:
                if not precedent.is_repeatable:
                    raise NotRepeatable
                if precedent.traced.has_read_other(layer, found.labels):
                    continue
                if precedent.earlier:
                    return self._repeat(precedent, layer, found)
            except NotRepeatable:
                precedent.is_repeatable = False
                return call.trace()
            earlier = precedent
            break
        if len(precedents) >= _MOST_PRECEDENTS:
            return call.trace()
        start, marks = len(self.used), self._marks()
        traced = _torch.TracedLayer(layer)
        is_repeatable = traced.is_repeatable and self._marks() == marks
        precedents.append(_Precedent(module, traced, self.used[start:], earlier, is_repeatable))
        return traced.result

    def _repeat(self, precedent: _Precedent, layer: _torch.LayerCall, found: Likeness) -> Variable:
        if precedent.objects is None:
            precedent.objects = self._check_reads(precedent)
        apart = [own for one, other in found.pairs.values() if one is not other for own in (one, other)]
        shared = precedent.objects | {key: one for key, (one, other) in found.pairs.items() if one is other}
        could_tell_them_apart = not shared.keys().isdisjoint(map(id, apart))
        if could_tell_them_apart or _torch.is_changed(*apart) or not precedent.traced.finds_unchanged(layer, shared):
            raise NotRepeatable
        result = precedent.traced.repeat(layer, found.counterpart)
        self.used += precedent.outside.values()  # for the call around this one
        return result

    def _check_reads(self, precedent: _Precedent) -> dict[int, Any]:
        """The objects outside their modules that the call and the like one before it have used."""
        assert precedent.earlier is not None
        own, before = precedent.outside, precedent.earlier.outside
        if any(ARGUMENT in _torch.expression_of(source) for source in own.keys() - before.keys()):
            raise NotRepeatable  # a value has been prepared for this layer alone
        pairs = (pair for variable in (*own.values(), *before.values()) for pair in _torch.sources_of(variable))
        return _within(self._values.get(source, value) for source, value in pairs if source in own or source in before)


def _within(roots: Iterable[Any]) -> dict[int, Any]:
    """All objects within ``roots``, by ``id``. A tensor among them may belong to one of the like layers."""
    pending, found = list(roots), dict[int, Any]()
    while pending:
        if not is_a(value := pending.pop(), ATOMS) and id(value) not in found:
            if is_a(value, Tensor) or len(found) > _MOST_OBJECTS:
                raise NotRepeatable
            found[id(value)] = value
            pending += () if is_a(value, _READ_BY_NAME) else gc.get_referents(value)
            pending += [weakref.ref.__call__(value)] if is_a(value, weakref.ref) else ()  # as in a WeakKeyDictionary
    return found
