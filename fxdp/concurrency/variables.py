"""Giving a context variable a value for the length of a block."""

from contextvars import ContextVar
from typing import Any


class Assigned:
    """Within ``with``, ``variable`` has this ``value``."""

    def __init__(self, variable: ContextVar, value: Any) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: Any) -> None:
        self._variable.reset(self._token)
