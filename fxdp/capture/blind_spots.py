"""Python that Dynamo follows wrongly, and edits that its guards miss. Either would give a wrong number silently."""

import dis
import operator
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from itertools import chain, pairwise
from types import CodeType
from typing import Any

from fxdp import _torch
from fxdp.errors import CaptureError
from fxdp.passes.program import is_users

_IMMUTABLE_TYPE = 1 << 8  # in ``type.__flags__``


def refuse_mistakes() -> None:
    """Inside a backend."""
    functions = [code for code in _torch.traced_code() if is_users(code.co_filename)]
    if any("Random" in code.co_names for code in functions):
        raise CaptureError("forward makes a random.Random, whose draws a trace would repeat")
    for value, length, stored in _torch.traced_objects():
        if isinstance(value, random.Random):
            raise CaptureError("forward uses a Random or random.sample, shuffle or seed, which a trace would repeat")
        if isinstance(value, deque) and value.maxlen is not None and (length or 0) > value.maxlen:
            raise CaptureError("forward appends to a full deque, which would keep its oldest item in a trace")
        for name in stored if isinstance(value, type) else ():
            if any(_reads_through_instance(code, name) for code in functions):
                raise CaptureError(f"forward sets {value.__name__}.{name}, and self.{name} would lag behind in a trace")


def _reads_through_instance(code: CodeType, name: str) -> bool:
    pairs = pairwise(dis.get_instructions(code) if name in code.co_names else ())
    return any(
        (load.opname, load.argval) == ("LOAD_ATTR", name)
        and owner.opname.startswith(("LOAD_FAST", "LOAD_ATTR"))
        and owner.argval not in ("cls", "__class__")
        for owner, load in pairs
    )


class ExtraGuards:
    """Dynamo checks an object's class but not that class's methods, and an ``OrderedDict``'s order of insertion."""

    def __init__(self) -> None:
        self._classes: dict[type, dict[str, Any]] = {}
        self._live: list[Iterable[Any]] = []
        self._seen: list[Any] = []
        self._orders: dict[int, tuple[weakref.ref, list[int], list[int]]] = {}

    def add_trace(self) -> None:
        """Inside a backend."""
        for value, _, _ in _torch.traced_objects():
            for kind in (value if isinstance(value, type) else type(value)).__mro__:
                if not kind.__flags__ & _IMMUTABLE_TYPE:
                    self._classes.setdefault(kind, {})
            if isinstance(value, OrderedDict) and len(value) > 1:
                self._orders[id(value)] = weakref.ref(value), *_both_orders(value)
        self._remember_classes()

    def hold(self) -> bool:
        live = list(chain.from_iterable(self._live))
        if len(live) != len(self._seen) or not all(map(operator.is_, live, self._seen)):
            if any(_is_patched(vars(kind), before) for kind, before in self._classes.items()):
                return False
            self._remember_classes()
        for reference, inserted, current in self._orders.values():
            orders = None if (table := reference()) is None else _both_orders(table)
            if orders and orders[0] == inserted and orders[1] != current:
                return False
        return True

    def _remember_classes(self) -> None:
        self._classes = {kind: dict(vars(kind)) for kind in self._classes}
        self._live = [vars(kind).values() for kind in self._classes]
        self._seen = list(chain.from_iterable(self._live))


def _is_patched(now: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
    """Whether a method has changed, or a name come or gone. Dynamo does guard the values of plain attributes."""
    for name in now.keys() | before.keys():
        old, new = before.get(name), now.get(name)
        if old is not new and any(hasattr(type(value), "__get__") for value in (old, new)):
            return True
        if (name in now) != (name in before) and not name.startswith("__"):  # as copying adds ``__slotnames__``
            return True
    return False


def _both_orders(table: OrderedDict) -> tuple[list[int], list[int]]:
    """The order of insertion, and the one that ``move_to_end`` changes."""
    return list(map(id, dict.keys(table))), list(map(id, table))
