"""Executes the user's file as an import would, or imports the module that they name."""

import importlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from fxdp.cli.errors import UsageError, describe

_FORMS = "model.py, model.py:name or package.module:name"


@dataclass(frozen=True)
class ModelFile:
    label: str  # what to write before the colon
    path: Path
    module: ModuleType

    @property
    def names(self) -> dict[str, Any]:
        return vars(self.module)

    def defines(self, function_or_class: Any) -> bool:
        return getattr(function_or_class, "__module__", None) == self.module.__name__


def load(target: str) -> tuple[ModelFile, str | None]:
    """The file or module of ``target``, and the name after the colon, if any."""
    where, colon, name = target.rpartition(":")
    has_name = bool(colon) and _is_dotted(name) and not os.path.isfile(target)
    where = where if has_name else target
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # `python -m` does this, and a script does not
    sys.argv = [where]  # the file may parse arguments of its own
    if os.path.isfile(where):
        file = _execute(Path(where).resolve())
    elif _is_dotted(where) and not where.endswith(".py") and (has_name or not os.path.isdir(where)):
        file = _import(where)
    else:
        problem = "is a folder" if os.path.isdir(where) else "does not exist"
        raise UsageError(f"{where} {problem}.\nName the Python file that holds the model: {_FORMS}.")
    return file, name if has_name else None


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _import(name: str) -> ModelFile:
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"{name} does not exist, as a file or as a module that can be imported.\n"
                f"Check the spelling, or install it. The forms are {_FORMS}."
            ) from error
        raise _failed("importing", name, Path(*name.split(".")).resolve(), error) from error
    return ModelFile(name, Path(getattr(module, "__file__", None) or name), module)


def _execute(path: Path) -> ModelFile:
    """Run the file, but not its ``__main__`` block. Its folder stays importable, for imports inside ``forward``."""
    if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".ipynb"):
        raise UsageError(f"{path.name} is not Python source.\nName the .py file that defines the model: {_FORMS}.")
    try:
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {path.name} as Python: {error}.\nCorrect the file, or name another.") from error

    module = ModuleType(_free_module_name(path))
    module.__file__ = str(path)
    root, module.__package__ = _package_of(path)
    sys.modules[module.__name__] = module  # dataclasses, pickle and TorchDynamo look it up
    sys.path.insert(0, str(path.parent))
    sys.path.append(str(root))
    try:
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise _failed("executing", path.name, path, error) from error
    return ModelFile(path.name, path, module)


def _package_of(path: Path) -> tuple[Path, str]:
    """The folder above the file's outermost package, and the package that its relative imports start from."""
    top = path.parent
    while (top.parent / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    return top.parent, ".".join(path.parent.relative_to(top.parent).parts)


def _failed(verb: str, label: str, path: Path, error: BaseException) -> UsageError:
    fix = 'The file must be importable: correct it, or move the script\'s work under `if __name__ == "__main__":`.'
    if isinstance(error, ModuleNotFoundError):
        fix = f"Install {error.name}, or run the command from the folder that holds it."
    return UsageError(f"{verb} {label} raised {describe(error, path)}.\n{fix}")


def _free_module_name(path: Path) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", path.stem)
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    return name
