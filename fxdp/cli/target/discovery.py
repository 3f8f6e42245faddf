"""Finds the model among a file's names."""

import ast
import difflib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from fxdp.cli.errors import UsageError, describe
from fxdp.cli.target.loading import ModelFile
from fxdp.module import ParallelModule

_CONSTANTS = {"true": "True", "false": "False"}  # as text, "false" would be true


def parse_arguments(texts: Sequence[str]) -> dict[str, Any]:
    """Read the ``--arg`` values as Python literals, or else as text."""
    arguments = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.isidentifier():
            raise UsageError(f"--arg {text} is not KEY=VALUE.\nWrite it as in --arg num_classes=10.")
        try:
            arguments[key] = ast.literal_eval(_CONSTANTS.get(value, value))
        except (ValueError, SyntaxError, TypeError):
            arguments[key] = value
    return arguments


def find_model(file: ModelFile, name: str | None, arguments: dict[str, Any]) -> tuple[str, nn.Module]:
    """The named object, else the file's one module instance, else its one factory, else its one module class."""
    name = name or _only_candidate(file, arguments)
    model = _build(file, name, arguments)
    return name, model.module if isinstance(model, (nn.DataParallel, ParallelModule)) else model


def look_up(file: ModelFile, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), file.module)
    except AttributeError:
        known = _candidates(file, {}) or difflib.get_close_matches(name, dir(file.module))
        choices = ", ".join(known) or "a module, a function that returns one, or a module class"
        raise UsageError(f"{file.label} does not define {name!r}.\nAfter the colon, name {choices}.") from None


def _only_candidate(file: ModelFile, arguments: dict[str, Any]) -> str:
    names = _candidates(file, arguments)
    if not names:
        raise UsageError(
            f"found no model in {file.label}.\n"
            f"Add a line such as `model = Net(...)`, or name a function that builds it: {file.label}:name."
        )
    if len(names) > 1:
        raise UsageError(
            f"{file.label} holds several models: {', '.join(names)}.\nName one, as in {file.label}:{names[0]}."
        )
    return names[0]


def _candidates(file: ModelFile, arguments: dict[str, Any]) -> list[str]:
    """The names that may be the model. With ``--arg``, the user has something in mind that is yet to be built."""
    if arguments:
        return _factories(file, arguments) or _classes(file) or _instances(file)
    return _instances(file) or _factories(file, arguments) or _classes(file)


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


def _factories(file: ModelFile, arguments: dict[str, Any]) -> list[str]:
    """Functions that evidently build a module. They are read, as calling one to find out might start a training run."""
    definitions = _definitions(file)
    return [
        name
        for name, node in definitions.items()
        if isinstance(node, ast.FunctionDef)
        and not _missing_arguments(file.names[name], arguments)
        and "backward" not in _mentions(node)
        and any(_is_module_class(_value_of(file, kind)) for kind in _return_types(node))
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
    is_source = file.path.is_file() and not file.path.name.endswith((".so", ".pyd", ".pyc"))
    return {
        node.name: node
        for node in ast.walk(ast.parse(file.path.read_bytes() if is_source else ""))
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


def _value_of(file: ModelFile, node: ast.expr) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(file, node.value), node.attr, None)
    return file.names.get(node.id) if isinstance(node, ast.Name) else None


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _missing_arguments(builder: Any, arguments: dict[str, Any]) -> list[str]:
    try:
        parameters = inspect.signature(builder).parameters.values()
    except (TypeError, ValueError):  # a built-in; calling it will tell
        return []
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [name for name in needed if name not in arguments]


def _build(file: ModelFile, name: str, arguments: dict[str, Any]) -> nn.Module:
    value, label = look_up(file, name), f"{file.label}:{name}"
    if callable(value) and not isinstance(value, nn.Module):
        value = call_builder(value, arguments, label, file, _how_to_pass)
    elif arguments:
        raise UsageError(f"{label} is built already, so --arg has no effect.\nName its class, or leave --arg out.")
    if not isinstance(value, nn.Module):
        raise UsageError(
            f"{label} gives a {type(value).__name__}, not a torch.nn.Module.\n"
            "Name a module, a function that returns one, or a module class."
        )
    return value


def _how_to_pass(missing: list[str]) -> str:
    flags = " ".join(f"--arg {name}=VALUE" for name in missing)
    return f"Pass {flags}, or name a function that builds the model."


def call_builder(
    builder: Callable, arguments: dict[str, Any], label: str, file: ModelFile, fix: Callable[[list[str]], str]
) -> Any:
    """Call a class or a factory. ``fix`` says how to supply the arguments that are missing."""
    if missing := _missing_arguments(builder, arguments):
        raise UsageError(f"{label} needs arguments: {', '.join(missing)}.\n{fix(missing)}")
    try:
        return builder(**arguments)
    except (Exception, SystemExit) as error:
        advice = "Check the --arg values" if arguments else "Correct it"
        raise UsageError(f"calling {label} raised {describe(error, file.path)}.\n{advice}, or name another.") from error
