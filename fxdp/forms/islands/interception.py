"""Seeing the calls that the user's plain code makes, on this thread alone and for the length of one call."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

from torch import nn

from fxdp import _torch
from fxdp.declared.interception import DeclaredCalls
from fxdp.declared.registry import Declaration
from fxdp.runtime.copies.record import CopyRecord, ProgramRun, current_run

_current: ContextVar[Any] = ContextVar("current_scope", default=None)


def _handler_of(module: nn.Module) -> Callable | None:
    scope: Any = _current.get(_NO_CALL)
    if scope is _NO_CALL:
        return next(filter(None, (watcher(module) for watcher in tuple(_watchers))), None)
    return None if scope is None else scope.handler_of(module)


def _call_declared(declaration: Declaration, plain: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    handler = getattr(_current.get(), "call_declared", None)
    return handler(declaration, plain, args, kwargs) if handler else plain(*args, **kwargs)


def _run_script(script: Any, plain: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    handler = getattr(_current.get(), "call_script", None)
    return handler(script, plain, args, kwargs) if handler else plain(*args, **kwargs)


def _may_compile(function: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    scope: Any = _current.get(_NO_CALL)
    if scope is _NO_CALL:
        return not any(is_spread(function, args, kwargs) for is_spread in tuple(_watchers.values()))
    if handler := getattr(scope, "note_compiled", None):
        handler(function)
    return True


SCRIPT_CALLS = _torch.script_calls(_run_script)
COMPILED_CALLS = _torch.compiled_calls(_may_compile)
DECLARED_CALLS = DeclaredCalls(_call_declared)
_MODULE_CALLS = _torch.module_calls(_handler_of)
_NO_CALL = object()  # within a call of fxdp the scope is set, if only to None
_watchers: dict[Callable, Callable] = {}


def watch_calls(handler_of: Callable[[nn.Module], Callable | None], is_spread: Callable[..., bool]) -> None:
    """Watch the calls, on any thread, that are not within a call of fxdp.

    ``handler_of`` is asked about each call of a module. ``is_spread`` gets each compiled function with its arguments,
    and the function runs as plain Python if it says yes.
    """
    _watchers[handler_of] = is_spread
    _MODULE_CALLS.add(handler_of)
    COMPILED_CALLS.add(handler_of)


def stop_watching(handler_of: Callable) -> None:
    _watchers.pop(handler_of, None)
    _MODULE_CALLS.discard(handler_of)
    COMPILED_CALLS.discard(handler_of)


class Intercepting:
    """Within ``with``, each call of a module on this thread first asks `handler_of`."""

    edits: CopyRecord | None = None

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        _MODULE_CALLS.add(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _current.reset(self._token)
        _MODULE_CALLS.discard(self)

    def handler_of(self, module: nn.Module) -> Callable | None:
        """What to call in place of ``module``, if anything."""
        raise NotImplementedError


class Replacing(Intercepting):
    """Within ``with``, this thread's calls of ``module`` go to ``handler``. Nothing else is intercepted."""

    def __init__(self, module: nn.Module, handler: Callable) -> None:
        self._module, self._handler = module, handler

    def handler_of(self, module: nn.Module) -> Callable | None:
        return self._handler if module is self._module else None


class OutsideScope:
    """Leaves the active scope, if there is one, for code that fxdp runs itself.

    Not a ``contextmanager``, which assigns to an error on its way out. A frozen dataclass refuses that.
    """

    def __enter__(self) -> None:
        scope = _current.get()
        self._modes = None if scope is None else _torch.remove_mode(scope)
        self._token = _current.set(None)

    def __exit__(self, *error: Any) -> None:
        _current.reset(self._token)
        if self._modes is not None:
            _torch.restore_modes(self._modes)


class InIsland(OutsideScope):
    """Leaves the active scope for an island, whose copies are then to follow that scope's edits through ``.data``."""

    def __enter__(self) -> None:
        scope = _current.get(None)
        super().__enter__()
        self._edits = current_run.set(ProgramRun(scope.edits) if scope and scope.edits else None)

    def __exit__(self, *error: Any) -> None:
        current_run.reset(self._edits)
        super().__exit__(*error)
