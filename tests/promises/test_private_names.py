"""Private torch names: the installed torch has them all, and only `fxdp._torch` uses them."""

import ast
import functools
import logging
import re
import threading
import warnings
from collections import namedtuple
from contextlib import nullcontext
from types import CodeType, FunctionType

import pytest
import sympy
import torch
from torch import fx, nn

from fxdp import FxdpError, _torch
from tests.support import ROOT

SOURCES = [path for folder in ("fxdp", "passes") for path in (ROOT / folder).rglob("*.py")]
INSIDE = [path for path in SOURCES if path.parent.name == "_torch"]
OUTSIDE = [path for path in SOURCES if path not in INSIDE]

DECLARED = {part for path in _torch.DECLARED + _torch.OF_INDUCTOR for part in re.findall(r"\w+", path)}
OF_PYTHON = {*dir(namedtuple("Any", "")), "_getframe", "_current_frames", "_exit"}
OF_MODULES = {*dir(nn.Module()), *dir(fx.GraphModule), _torch.COMPILED_MODULE}
OF_TORCH = {*OF_MODULES, *dir(torch.Tensor), _torch.STATE_VERSIONS}
# An override must be spelt out in its class.
OVERRIDES = {"module.py": {"_apply", "_load_from_state_dict"}, "lowered.py": {"_replicate_for_data_parallel"}}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def defined_in(paths):
    found = set()
    for node in (node for path in paths for node in nodes(path)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            found.add(node.attr)
    return found


def private_names(path, own):
    """Imports from torch, attributes that are not fxdp's ``own``, and strings or overrides that name one of torch's."""
    found = set()
    for node in nodes(path):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            found |= {part for parts in paths if parts[0] == "torch" for part in parts}
        elif isinstance(node, ast.Attribute):
            theirs = OF_MODULES if ast.unparse(node.value) == "self" else OF_TORCH
            if node.attr not in own | OF_PYTHON or node.attr in theirs or ast.unparse(node).startswith("torch."):
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in OF_TORCH:
            found.add(node.value)
        elif isinstance(node, ast.keyword) and node.arg and node.arg not in own:
            found.add(node.arg)
        elif isinstance(node, ast.ClassDef) and node.bases:
            found |= {method.name for method in node.body if isinstance(method, ast.FunctionDef)} & OF_MODULES
    return set(filter(is_private, found))


def test_the_installed_torch_has_every_name():
    assert len(_torch.DECLARED) > 100
    _torch.check_torch.__wrapped__()
    _torch.check_inductor.__wrapped__()


def test_every_name_in_use_is_declared():
    own = defined_in(INSIDE)
    used = {name for path in INSIDE for name in private_names(path, own)} - {_torch.COMPILED_MODULE}  # set per instance
    assert used - DECLARED == set()


@pytest.mark.parametrize("name", ["dynamo.py", "interpreter.py", "variables.py"])
def test_every_attribute_of_dynamos_objects_is_declared(name):
    """Names such as ``tx.stack`` have no underscore, but they are just as private."""
    of_python = (
        dict,
        list,
        str,
        str.join,
        CodeType,
        FunctionType,
        functools,
        logging,
        logging.Logger,
        threading,
        warnings,
    )
    of_torch = (torch, torch.cuda, torch.Tensor, fx, fx.Graph(), fx.Graph().placeholder("x"), sympy.Expr)
    public = {name for owner in (*of_python, *of_torch, logging.makeLogRecord({})) for name in dir(owner)}
    used = {node.attr for node in nodes(ROOT / "fxdp/_torch" / name) if isinstance(node, ast.Attribute)}
    assert used - public - defined_in(INSIDE) - DECLARED == set()


def test_no_class_of_dynamo_is_named_in_a_string():
    """A comparison with a class's name would just stop matching if torch renamed the class."""
    strings = {node.value for path in SOURCES for node in nodes(path) if isinstance(node, ast.Constant)}
    names = {text for text in strings if isinstance(text, str) and re.fullmatch(r"[A-Z]\w+(Variable|Source)", text)}
    assert names - DECLARED == set()


def test_a_missing_attribute_of_instances_is_found(monkeypatch):
    for name, is_found in (("stack", True), ("step", True), ("stacks", False)):
        path = f"torch._dynamo.symbolic_convert.InstructionTranslator:{name}"
        monkeypatch.setattr("fxdp._torch.names.DECLARED", [path])
        with nullcontext() if is_found else pytest.raises(FxdpError, match=f"lacks {path}"):
            _torch.check_torch.__wrapped__()


def test_no_other_file_uses_a_private_name():
    own = defined_in(SOURCES)
    found = {
        str(path.relative_to(ROOT)): private_names(path, own) - OVERRIDES.get(path.name, set()) for path in OUTSIDE
    }
    assert {path: names for path, names in found.items() if names} == {}, "move these to fxdp/_torch/"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch.nn.modules.batchnorm import _BatchNorm", "_BatchNorm"),
        ("torch._check(x)", "_check"),
        ("storage._cdata", "_cdata"),
        ("vars(module)['_buffers']", "_buffers"),
        ("self._modules = {}", "_modules"),
        ("class Net(nn.Module):\n    def _apply(self): ...", "_apply"),
    ],
)
def test_the_search_finds_each_kind_of_use(tmp_path, code, name):
    (path := tmp_path / "source.py").write_text(code)
    assert private_names(path, defined_in([path])) == {name}


def test_dynamo_has_no_new_way_to_skip_a_guard():
    """Read what a new one does. Then set it in ``fxdp/_torch/dynamo.py``, or add it here."""
    from torch._dynamo import config

    left_as_they_are = {
        "assume_dunder_attributes_remain_unchanged",
        "assume_static_by_default",
        "skip_fsdp_guards",
        "skip_no_tensor_aliasing_guards_on_parameters",
    }
    switched_on = {name for name, value in config.get_config_copy().items() if value is True}
    assert {name for name in switched_on if re.search("skip.*guard|^assume", name)} - DECLARED <= left_as_they_are
