"""Finds the model among a file's names."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxdp.cli.errors import UsageError, describe
from fxdp.cli.loading import ModelFile


def find_model(file: ModelFile, name: str | None) -> tuple[str, nn.Module]:
    """The named object, else the file's one module instance, else its one factory, else its one module class."""
    if name is None:
        name = _only_candidate(file)
    elif name not in file.names:
        known = ", ".join(_candidates(file)) or "a module, a function that returns one, or a module class"
        raise UsageError(f"{file.path.name} does not define {name!r}.\nAfter the colon, name {known}.")
    model = _build(file, name)
    return name, model.module if isinstance(model, nn.DataParallel) else model


def _only_candidate(file: ModelFile) -> str:
    names = _candidates(file)
    if not names:
        raise UsageError(
            f"found no model in {file.path.name}.\n"
            f"Add a line such as `model = Net(...)`, or name a function that builds it: {file.path.name}:name."
        )
    if len(names) > 1:
        raise UsageError(
            f"{file.path.name} holds several models: {', '.join(names)}.\nName one, as in {file.path.name}:{names[0]}."
        )
    return names[0]


def _candidates(file: ModelFile) -> list[str]:
    return _instances(file) or _factories(file) or _classes(file)


def _instances(file: ModelFile) -> list[str]:
    """Modules that are no part of another. A library's module with no weights is a loss or a transform."""
    found: dict[nn.Module, str] = {}
    for name, value in file.names.items():
        if not isinstance(value, nn.Module) or value is file.names.get("criterion"):
            continue
        if file.defines(type(value)) or any(True for _ in value.parameters()):
            found.setdefault(value, name)
    parts = {part for module in found for part in module.modules() if part is not module}
    return [name for module, name in found.items() if module not in parts]


def _factories(file: ModelFile) -> list[str]:
    """Functions that evidently build a module. They are read, as calling one to find out might start a training run."""
    definitions = _definitions(file)
    return [
        name
        for name, node in definitions.items()
        if isinstance(node, ast.FunctionDef)
        and not _missing_arguments(file.names[name])
        and "backward" not in _mentions(node)
        and any(_is_module_class(_look_up(file, kind)) for kind in _return_types(node))
        and not _is_part(name, file, definitions)
    ]


def _classes(file: ModelFile) -> list[str]:
    definitions = _definitions(file)
    criterion_type = type(file.names.get("criterion"))
    return [
        name
        for name in definitions
        if _is_module_class(file.names[name])
        and file.names[name] is not criterion_type
        and not _is_part(name, file, definitions)
    ]


def _definitions(file: ModelFile) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    return {
        node.name: node
        for node in ast.walk(ast.parse(file.path.read_bytes()))
        if isinstance(node, (ast.FunctionDef, ast.ClassDef))
        and getattr(file.names.get(node.name), "__qualname__", None) == node.name
        and file.defines(file.names[node.name])
    }


def _is_part(name: str, file: ModelFile, definitions: dict[str, ast.FunctionDef | ast.ClassDef]) -> bool:
    """Whether another module class builds on it, as a layer or as a base."""
    return any(
        other != name and _is_module_class(file.names[other]) and name in _mentions(node)
        for other, node in definitions.items()
    )


def _mentions(definition: ast.AST) -> set[str]:
    nodes = list(ast.walk(definition))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.id for node in nodes if isinstance(node, ast.Name)}


def _return_types(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """The annotation, and ``Net`` of ``return Net()`` or of ``model = Net().cuda(); return model``."""
    if function.returns:
        yield function.returns
    nodes = list(ast.walk(function))
    values = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    returned = {ast.unparse(value) for value in values}
    values += [
        node.value for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in returned
    ]
    for value in values:
        while isinstance(value, ast.Call):
            yield value.func
            value = value.func.value if isinstance(value.func, ast.Attribute) else value.func


def _look_up(file: ModelFile, node: ast.expr) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_look_up(file, node.value), node.attr, None)
    return file.names.get(node.id) if isinstance(node, ast.Name) else None


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _missing_arguments(builder: Any) -> list[str]:
    try:
        parameters = inspect.signature(builder).parameters.values()
    except (TypeError, ValueError):  # a built-in; calling it will tell
        return []
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _build(file: ModelFile, name: str) -> nn.Module:
    value, label = file.names[name], f"{file.path.name}:{name}"
    if callable(value) and not isinstance(value, nn.Module):
        if missing := _missing_arguments(value):
            raise UsageError(
                f"{label} needs arguments: {', '.join(missing)}.\n"
                f"Add a line such as `model = {name}(...)` to the file, and name that."
            )
        try:
            value = value()
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"calling {label} raised {describe(error, file.path)}.\nCorrect it, or name another model."
            ) from error
    if not isinstance(value, nn.Module):
        raise UsageError(
            f"{label} gives a {type(value).__name__}, not a torch.nn.Module.\n"
            "Name a module, a function that returns one, or a module class."
        )
    return value
