"""Multiplying the batch sizes of a trainer's arguments, so that the settings which derive from them follow.

A subclass of ``TrainingArguments`` may compute settings from the batch size as it is constructed, and keeps no record
of which ones. So its constructor is run again on copies, once with the old sizes and once with the new ones.
"""

import copy
import dataclasses
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

from fxdp.arguments.roles import accepts
from fxdp.errors import FxdpError

_BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")


def multiply_batch_sizes(args: Any, factor: int | Fraction) -> None:
    """Change ``args`` in place into what its class would have made of batches ``factor`` times as large."""
    if factor == 1:
        return
    changes = {name: int(getattr(args, name) * factor) for name in _BATCH_SIZES}
    if _has_own_constructor(type(args)):
        with _quiet():
            changes = _derived_changes(args, changes) | changes
    vars(args).update(changes)


def _has_own_constructor(kind: type) -> bool:
    """Whether code outside transformers takes part in the construction. That of transformers derives no size."""
    own = (base for base in kind.__mro__[:-1] if not base.__module__.startswith("transformers."))
    return any("__init__" in vars(base) or "__post_init__" in vars(base) for base in own)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide what a constructor has to say, since the user has seen it once."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _derived_changes(args: Any, sizes: dict[str, int]) -> dict[str, Any]:
    """The new value of each setting that the constructor makes differently from these batch sizes."""
    given = _constructor_arguments(args)
    if not (before := _try_to_construct(args, given)):
        return {}
    try:
        after = _construct(args, given | sizes)
    except Exception as error:
        raise FxdpError(
            f"The batches of all devices together have {sizes[_BATCH_SIZES[0]]} rows for training and "
            f"{sizes[_BATCH_SIZES[1]]} for evaluation, which {type(args).__name__} refuses: {error}"
        ) from error
    # A setting that the user has assigned since the construction differs from ``before``, and stays.
    follows = [name for name in after if _are_same(before.get(name), vars(args).get(name))]
    return {name: after[name] for name in follows if not _are_same(after[name], before.get(name))}


def _constructor_arguments(args: Any) -> dict[str, Any]:
    """Arguments from which the constructor makes ``args`` again, with the numbers that it derives left to it.

    Where either of two numbers can be derived from the other, the larger one is taken to be the derived one, since it
    is the one that grows with the batch.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(args) if field.init}
    given = {name: getattr(args, name) for name in defaults}
    numbers = {name: value for name, value in given.items() if _is_number(value) and name not in _BATCH_SIZES}
    changed = sorted((name for name in numbers if numbers[name] != defaults[name]), key=lambda name: -numbers[name])
    # A constructor may refuse all arguments until one derived number is left out, so each number is tried twice.
    for name in changed * 2:
        guesses = [] if defaults[name] is dataclasses.MISSING else [defaults[name]]
        if _is_number(made := _try_to_construct(args, given).get(name)) and made and made != numbers[name]:
            guesses.append(numbers[name] * given[name] / made)  # it is scaled in place, as a learning rate may be
        for guess in guesses:
            found = _try_to_construct(args, trial := given | {name: guess})
            if all(_are_same(found.get(own), numbers[own]) for own in changed if trial[own] != numbers[own]):
                given = trial
                break
    return given


def _construct(args: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The attributes that the constructor sets. It runs on a copy of ``args``, which has set up its devices already."""
    other = copy.copy(args)
    own = {name: copy.copy(value) if type(value) in (list, dict) else value for name, value in given.items()}
    # A subclass that is no dataclass may require arguments that are not among the fields.
    constructors = (vars(base)["__init__"] for base in type(args).__mro__ if "__init__" in vars(base))
    next(constructor for constructor in constructors if accepts(constructor, [other], own))(other, **own)
    return vars(other)


def _try_to_construct(args: Any, given: dict[str, Any]) -> dict[str, Any]:
    try:
        return _construct(args, given)
    except Exception:
        return {}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _are_same(first: Any, second: Any) -> bool:
    return math.isclose(first, second) if _is_number(first) and _is_number(second) else repr(first) == repr(second)
