"""The options of `parallelize`, checked before anything is changed."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from fxdp import tree
from fxdp.arguments.call import Call
from fxdp.arguments.roles import forward_parameters
from fxdp.devices.naming import accelerators
from fxdp.errors import FxdpError
from fxdp.model.method import Method, require_method

_METHOD_OPTIONS = ("dim", "in_dims", "out_dims", "pad_value", "capture")


@dataclass(frozen=True)
class Options:
    """See `parallelize`. The defaults are those of the drop-ins, and what an old pickle means by a missing field.

    Attributes:
        moved_from_cpu: The model stores the CPU as its device, but has been moved.
        is_sync_stated: ``sync_batchnorm`` was passed, and is not just the default.
        is_output_stated: ``output_device`` was passed.
        layout: Where the weights lie: on the first device for ``"replicas"``, or else on several, as they were
            ``"given"`` to fxdp or as it has ``"placed"`` them.
    """

    devices: tuple[torch.device, ...]
    output_device: torch.device
    dim: int
    shares: Sequence[float]
    criterion: Callable | None = None
    target_key: str = "target"
    return_outputs: bool = False
    in_dims: Mapping[str, Any] = field(default_factory=dict)
    out_dims: Any = "auto"
    sync_batchnorm: bool = False
    capture: str = "auto"
    cuda_graphs: bool = True
    compile: bool = False
    max_graph_bytes: int | None = None
    moved_from_cpu: bool = False
    pad_value: Any = None
    methods: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    is_sync_stated: bool = True
    is_output_stated: bool = False
    pipeline: bool | Literal["auto"] = False
    microbatches: int | None = None
    layout: Literal["replicas", "given", "placed"] = "replicas"

    @property
    def is_pipeline(self) -> bool:
        return self.layout != "replicas"

    @property
    def moves_operands(self) -> bool:
        """Whether the layers lie on several devices, and the model's own code may not know."""
        return self.layout == "placed" or (self.layout == "given" and self.pipeline is True)

    @property
    def lazy_results(self) -> bool:
        """Whether large results may stay in shards until they are read."""
        return not self.is_output_stated and self.output_device == self.devices[0]

    @property
    def syncs_replica_form(self) -> bool:
        """Whether the replica form synchronises BatchNorm: only on request, as threads cannot meet in every model."""
        return self.sync_batchnorm and self.is_sync_stated

    def result_of(self, loss: Any, output: Any) -> Any:
        """What a call with a target returns."""
        return (loss, output) if self.return_outputs else loss

    def run(self, model: Callable, criterion: Any, call: Call) -> Any:
        """Make ``call`` as plain Python: call ``model``, and then ``criterion`` if the call has a target."""
        output = model(*call.args, **call.kwargs)
        return self.result_of(criterion(output, call.target), output) if call.target_key else output

    @classmethod
    def plain(cls, devices: tuple[torch.device, ...], dim: int) -> "Options":
        """The options of the drop-ins."""
        return cls(devices, devices[0], dim, [1] * len(devices))

    def of_method(self, path: str) -> "Options":
        """The options of another method.

        The criterion, and what is said of arguments and outputs, hold for ``forward`` alone.
        """
        own: dict[str, Any] = {"in_dims": {}, "out_dims": "auto", "pad_value": None}
        own |= {name: value for name, value in self.methods.get(path, {}).items() if value is not None}
        compiles = self.compile and own.get("capture") != "eager"
        return replace(self, criterion=None, return_outputs=False, methods={}, compile=compiles, **own)

    def require_devices(self) -> None:
        """Raise if a device is absent. A pickle may come from a machine with other devices."""
        present = accelerators()
        if absent := [d for d in (*self.devices, self.output_device) if d.type != "cpu" and d not in present]:
            raise FxdpError(
                f"This module was made for {absent[0]}, which this process cannot see. Use net.module alone, or call "
                "fxdp.parallelize(net.module, ...) with the devices that you have."
            )

    def check(self, model: nn.Module) -> None:
        if self.capture not in ("auto", "graph", "eager"):
            raise FxdpError(f'capture is {self.capture!r}. Choose "auto", "graph" or "eager".')
        if type(self.dim) is not int:
            raise FxdpError(f"dim is {self.dim!r}. Give the axis that holds the batch, such as dim=0.")
        if not isinstance(self.target_key, str):
            raise FxdpError(f'target_key is {self.target_key!r}. Give the name of a keyword, such as "target".')
        if self.compile and self.capture == "eager":
            raise FxdpError('compile=True compiles the graph form, which capture="eager" rules out. Drop one of them.')
        if self.max_graph_bytes is not None and (type(self.max_graph_bytes) is not int or self.max_graph_bytes < 1):
            raise FxdpError(f"max_graph_bytes is {self.max_graph_bytes!r}. Give a number of bytes, such as 8 * 2**30.")
        self._check_pipeline()
        self._check_criterion()
        self._check_shares()
        self._check_in_dims(model)
        _check_spec("out_dims", self.out_dims, ("auto", "items", "sum", "mean"))
        if not all(leaf is None or isinstance(leaf, (int, float)) for _, leaf in tree.leaves(self.pad_value)):
            raise FxdpError(f"pad_value is {self.pad_value!r}. Give a number, or a dict or tuple of one per output.")
        self._check_methods(model)

    def _check_pipeline(self) -> None:
        if not (isinstance(self.pipeline, bool) or (isinstance(self.pipeline, str) and self.pipeline == "auto")):
            raise FxdpError(f'pipeline is {self.pipeline!r}. Choose "auto", True or False.')
        if self.microbatches is not None and (type(self.microbatches) is not int or self.microbatches < 1):
            raise FxdpError(f"microbatches is {self.microbatches!r}. Give a number of shards, such as 8, or None.")
        if self.microbatches is not None and self.pipeline is False:
            raise FxdpError("microbatches counts a pipeline's shards, but pipeline is False. Drop one of them.")

    def _check_methods(self, model: nn.Module) -> None:
        methods = self.methods
        if not isinstance(methods, Mapping) or not all(isinstance(own, Mapping) for own in methods.values()):
            raise FxdpError(f'methods is {methods!r}. Give options by method, as in {{"decode": {{"pad_value": 0}}}}.')
        for path, own in methods.items():
            if path == "forward":
                raise FxdpError('methods names "forward". Pass its options to parallelize directly.')
            require_method(model, path)
            if unknown := [name for name in own if name not in _METHOD_OPTIONS]:
                raise FxdpError(f"methods[{path!r}] sets {unknown[0]!r}. Choose from {', '.join(_METHOD_OPTIONS)}.")
            try:
                self.of_method(path).check(Method(model, path))
            except FxdpError as error:
                raise FxdpError(f"In methods[{path!r}]: {error}") from None

    def _check_criterion(self) -> None:
        criterion = self.criterion
        if criterion is None:
            if self.return_outputs:
                raise FxdpError("return_outputs=True returns (loss, output), so it needs criterion=... as well.")
            return
        if isinstance(criterion, type):
            raise FxdpError(f"criterion is the class {criterion.__name__}. Pass an instance: {criterion.__name__}().")
        fix = "Pass a module or a function that takes (output, target), such as nn.CrossEntropyLoss()."
        if not callable(criterion):
            raise FxdpError(f"criterion is {criterion!r:.60}, which cannot be called. {fix}")
        if isinstance(criterion, nn.Module) and criterion.forward == nn.Module.forward.__get__(criterion):
            raise FxdpError(f"criterion is a {type(criterion).__name__}, which has no forward. {fix}")
        has_hooks = isinstance(criterion, nn.Module) and type(criterion).__call__ is not nn.Module.__call__
        try:
            function = criterion.forward if isinstance(criterion, nn.Module) and not has_hooks else criterion
            inspect.signature(function, follow_wrapped=False).bind("output", "target")
        except TypeError as error:
            raise FxdpError(f"criterion cannot be called with (output, target): {error}. {fix}") from None
        except ValueError:  # a builtin without a signature
            return

    def _check_shares(self) -> None:
        shares = self.shares
        is_list = isinstance(shares, Sequence) and len(shares) == len(self.devices)
        if not is_list or not all(isinstance(share, (int, float)) and 0 < share < math.inf for share in shares):
            raise FxdpError(
                f"shares is {shares!r}. Give one positive number for each of the {len(self.devices)} devices, "
                f"such as {[1] * len(self.devices)}."
            )

    def _check_in_dims(self, model: nn.Module) -> None:
        if not isinstance(self.in_dims, Mapping):
            raise FxdpError(f'in_dims is {self.in_dims!r}. Give a dict by argument name, such as {{"table": None}}.')
        parameters = forward_parameters(model)
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        names += [self.target_key] * (self.criterion is not None)
        is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        for name, spec in self.in_dims.items():
            if not isinstance(name, str) or (name not in names and not is_open):
                method = model.path if isinstance(model, Method) else "forward"
                raise FxdpError(f"in_dims names {name!r}, which {method} does not take. Choose from {names}.")
            _check_spec(f"in_dims[{name!r}]", spec, ("items",))


def _check_spec(name: str, spec: Any, words: tuple[str, ...]) -> None:
    if isinstance(spec, (Mapping, list, tuple)):
        for key, part in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            _check_spec(f"{name}[{key!r}]", part, words)
    elif not (spec is None or type(spec) is int or callable(spec) or (isinstance(spec, str) and spec in words)):
        choices = ", ".join(f'"{word}"' for word in words)
        raise FxdpError(f"{name} is {spec!r}. Give an axis, None, {choices} or a function.")
