"""Mistakes that the user can put right, told in a few lines."""

import traceback
from pathlib import Path

from fxdp.errors import FxdpError


class UsageError(FxdpError):
    """The command line, or the file that it names, cannot be used."""


class InputError(UsageError):
    """The model itself fails on the inputs. Its own error is the cause."""


def describe(error: BaseException, path: Path | None = None) -> str:
    """The error on one line, with the last line that it passed through in the user's file or in one beside it."""
    summary = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]).rstrip(".")
    places = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [f"{file.name}, line {line}" for file, line in places if path and file.parent == path.parent]
    return f"{summary} ({own[-1]})" if own else summary
