"""The private names of torch that fxdp needs, and the one check that the installed torch has them.

Every entry point calls `check_torch` before it changes anything, so no other code has to allow for a missing name.
A name is a dotted path, in which ``()`` makes an instance: ``torch.nn.Module()._buffers``. Where no instance can be
made, ``Class:name`` stands for an attribute that the class's constructor sets.
"""

import dis
import functools
import inspect
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from fxdp.errors import FxdpError, FxdpWarning

HAS_CUDA = torch.backends.cuda.is_built()
OLDEST_RELEASE, NEWEST_RELEASE = (2, 10), (2, 16)
SUPPORTED_RELEASES = "torch {}.{} to {}.{}".format(*OLDEST_RELEASE, *NEWEST_RELEASE)

DECLARED: list[str] = []
OF_INDUCTOR: list[str] = []  # these take seconds to import, so only a compilation looks them up


def declare(paths: str) -> None:
    """Record names, separated by white space, that are looked up where they are used. This imports nothing."""
    DECLARED.extend(path for path in paths.split() if path not in DECLARED)


def declare_attributes(owner: str, names: str) -> None:
    """Record the methods and attributes that fxdp uses on instances of the class ``owner``."""
    declare(" ".join(f"{owner}:{name}" for name in names.split()))


def declare_for_inductor(paths: str) -> None:
    """Record names that only ``compile=True`` uses."""
    OF_INDUCTOR.extend(paths.split())


@functools.cache
def check_inductor() -> None:
    """Raise if torch lacks a name that compiling needs."""
    _check(OF_INDUCTOR)


def find(path: str) -> Any:
    """Declare a name and return torch's object. A missing name is reported by `check_torch`, and not on import."""
    declare(path)
    try:
        return _resolve(path)
    except Exception:
        return _Missing("Missing", (), {"path": path})


@functools.cache
def check_torch() -> None:
    """Raise if torch lacks a declared name. Warn, once, if it has them all but is later than any tested release."""
    _check(DECLARED)
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_RELEASE:
        message = (
            f"This fxdp was tested with {SUPPORTED_RELEASES}, and you have torch {torch.__version__}. It has every "
            "private name that fxdp uses, but their behaviour may have changed. Compare your model with one device "
            "by fxdp.check, or install a later fxdp."
        )
        warnings.warn(message, FxdpWarning, stacklevel=2)


def _check(paths: list[str]) -> None:
    if missing := {path: error for path in paths if (error := _lookup_error(path))}:
        raise _unsupported(list(missing)) from next(iter(missing.values()))


def _unsupported(paths: list[str]) -> FxdpError:
    more = f" and {len(paths) - 3} more names" if len(paths) > 3 else ""
    return FxdpError(
        f"torch {torch.__version__} lacks {', '.join(paths[:3])}{more}, which fxdp needs. "
        f"This fxdp supports {SUPPORTED_RELEASES}: install one of those releases, or a later fxdp."
    )


def _resolve(path: str) -> Any:
    value: Any = torch
    path, _, attribute = path.partition(":")
    for part in path.split(".")[1:]:
        name = part.removesuffix("()")
        is_submodule = isinstance(value, ModuleType) and not hasattr(value, name)
        value = import_module(f"{value.__name__}.{name}") if is_submodule else getattr(value, name)
        value = value if name == part else value()
    if attribute and not hasattr(value, attribute) and not any(attribute in _set_by(base) for base in value.__mro__):
        raise AttributeError(f"instances of {path} have no attribute {attribute!r}")
    return value


@functools.cache
def _set_by(kind: type) -> set[str]:
    """The attributes that the class's own ``__init__`` assigns, and its fields if it is a dataclass."""
    constructor = inspect.unwrap(vars(kind).get("__init__", object.__init__))
    instructions = dis.get_instructions(constructor) if inspect.isfunction(constructor) else ()
    stored = {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}
    return stored | set(vars(kind).get("__dataclass_fields__", ()))


def _lookup_error(path: str) -> Exception | None:
    try:
        _resolve(path)
    except Exception as error:  # importing a module can raise anything
        return error
    return None


class _Missing(type):
    """Stands for a name that torch lacks, so that fxdp can be imported. It is a class, as fxdp derives from some."""

    path: str

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise _unsupported([cls.path])

    __instancecheck__ = __call__
