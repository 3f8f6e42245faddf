"""Mistakes that the user can put right, told in a few lines."""

import traceback
from pathlib import Path

from fxdp.errors import FxdpError


class UsageError(FxdpError):
    """The command line, or the file that it names, cannot be used."""


class InputError(UsageError):
    """The model itself fails on the inputs. Its own error is the cause."""


def describe(error: BaseException, path: Path) -> str:
    """The error on one line, with the last line of the user's file that it passed through."""
    summary = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{summary} ({path.name}, line {lines[-1]})" if lines else summary
