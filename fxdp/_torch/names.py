"""Which private names each feature needs, and which of them the installed torch lacks.

A name is a dotted path, in which ``()`` makes an instance: ``torch.nn.Module()._buffers``.
"""

import enum
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import torch

from fxdp.errors import FxdpError

HAS_CUDA = torch.backends.cuda.is_built()
OTHER_VERSIONS = "Use a later fxdp or another torch"


class Feature(enum.Enum):
    EVERY_FORM = "every parallel call"
    GRAPH_FORM = "the graph form"
    CUDA_GRAPHS = "a CUDA graph"
    LAZY_TENSORS = "a lazy tensor"
    INDUCTOR = "compile=True"
    CHECK = "fxdp.check"
    VIRTUAL = "a virtual device"
    OPTIONAL = "a shortcut"  # without which every result is the same


DECLARED: dict[Feature, list[str]] = {feature: [] for feature in Feature}


def declare(paths: str, *features: Feature) -> None:
    """Record that ``features`` need these names, which are looked up where they are used. This imports nothing."""
    for feature in features:
        DECLARED[feature] += paths.split()


def find(path: str, *features: Feature, instead: Any = None) -> Any:
    """Declare a name and return torch's own object. Failing that ``instead``, or one that raises when used."""
    declare(path, *features)
    try:
        return _resolve(path)
    except Exception:
        return instead or _Missing("Missing", (), {"complaint": _complaint([path], features[0])})


def missing(feature: Feature) -> list[str]:
    return [path for path in DECLARED[feature] if not _exists(path)]


def require(feature: Feature) -> None:
    if paths := missing(feature):
        raise FxdpError(_complaint(paths, feature))


def lack(paths: list[str]) -> str:
    more = f" and {len(paths) - 3} more names" if len(paths) > 3 else ""
    return f"torch {torch.__version__} lacks {', '.join(paths[:3])}{more}"


def _complaint(paths: list[str], feature: Feature) -> str:
    return f"{lack(paths)}, which {feature.value} needs. {OTHER_VERSIONS}."


def _resolve(path: str) -> Any:
    value: Any = torch
    for part in path.split(".")[1:]:
        name = part.removesuffix("()")
        is_submodule = isinstance(value, ModuleType) and not hasattr(value, name)
        value = import_module(f"{value.__name__}.{name}") if is_submodule else getattr(value, name)
        value = value if name == part else value()
    return value


def _exists(path: str) -> bool:
    try:
        _resolve(path)
    except Exception:  # importing a module can raise anything
        return False
    return True


class _Missing(type):
    """Stands for a name that torch lacks. It is a class, since fxdp may derive from it."""

    complaint: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise FxdpError(cls.complaint)

    __instancecheck__ = __call__
