"""Executes the user's file as an import would."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from fxdp.cli.errors import UsageError, describe


@dataclass(frozen=True)
class ModelFile:
    path: Path
    names: dict[str, Any]  # its globals

    def defines(self, function_or_class: Any) -> bool:
        return function_or_class.__module__ == self.names["__name__"]


def parse_target(target: str) -> tuple[Path, str | None]:
    """``model.py`` or ``model.py:name`` as an existing file and the name, if any."""
    file, colon, name = target.rpartition(":")
    has_name = bool(colon) and name.isidentifier()
    path = Path(file if has_name else target)
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {problem}.\nName the Python file that holds the model: model.py or model.py:name.")
    return path.resolve(), name if has_name else None


def execute(path: Path) -> ModelFile:
    """Run the file, but not its ``__main__`` block. Its folder stays importable, for imports inside ``forward``."""
    try:
        code = compile(path.read_bytes(), str(path), "exec")
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {path.name} as Python: {error}.\nCorrect the file, or name another.") from error

    module = ModuleType(_free_module_name(path))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses, pickle and TorchDynamo look it up
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]  # the file may parse arguments of its own
    try:
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"executing {path.name} raised {describe(error, path)}.\n"
            'The file must be importable: correct it, or move the script\'s work under `if __name__ == "__main__":`.'
        ) from error
    return ModelFile(path, vars(module))


def _free_module_name(path: Path) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", path.stem)
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    return name
