"""Naming a source file briefly, so that a reader can tell whose code it is."""

import functools
import os
from itertools import takewhile
from pathlib import Path

_INSTALLED = ("site-packages", "dist-packages")
_MOST_PARTS = 3
_PROJECT = Path(os.path.realpath(os.curdir))


@functools.lru_cache(maxsize=1024)
def short_path(path: str) -> str:
    """The name of a file of the user's project. Any other also gets its package's, as in ``timm/.../resnet.py``."""
    file = Path(path)
    if any(folder.name in _INSTALLED for folder in file.parents):
        packages = list(takewhile(lambda folder: folder.name not in _INSTALLED, file.parents))
    else:
        packages = list(takewhile(lambda folder: os.path.isfile(folder / "__init__.py"), file.parents))
        if packages and _PROJECT in (root := Path(os.path.realpath(packages[-1])), root.parent):
            packages = []
    parts = [*(folder.name for folder in reversed(packages)), file.name]
    return "/".join(parts if len(parts) <= _MOST_PARTS else [parts[0], "...", parts[-1]])
