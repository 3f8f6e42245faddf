"""The replica form: for models that cannot be captured, each replica runs the user's code on one shard."""

import operator
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch, tree
from fxdp.arguments.call import ITEMS, Call
from fxdp.devices.naming import require_on
from fxdp.forms.graph.planner import Planner
from fxdp.forms.replica.copies import ModelCopies
from fxdp.forms.replica.criterion import loss_on_shards
from fxdp.forms.replica.joining import OutputJoiner
from fxdp.forms.replica.launch import Replicas, ThreadedLaunch, ThreadedReplica
from fxdp.forms.replica.padding import first_token
from fxdp.options import Options
from fxdp.passes.normalize.lower_attributes import attribute_rows
from fxdp.passes.normalize.lower_bound_methods import method_rows
from fxdp.reporting import Row
from fxdp.reporting.outcome import Outcome, Warnings
from fxdp.runtime.cuda_graphs.cache import CudaGraphCache
from fxdp.runtime.shards import Split

_TOKEN_TYPES = (torch.int32, torch.int64)
# Joins the shards' outputs by a library's conventions. It returns ``NotImplemented`` if they do not apply.
Join = Callable[[Call, Split, Sequence[Any]], Any]


@dataclass(eq=False)
class ReplicaForm:
    """Runs the model itself, or its ``method`` if that is not empty.

    Attributes:
        planner: Traces the criterion, whose CUDA graphs are kept in ``cuda_graphs``.
        output_axes: The batch axes of the outputs, as far as earlier calls have shown them.
    """

    replicas: Replicas
    options: Options
    method: str
    warnings: Warnings
    join: Join
    planner: Planner
    cuda_graphs: CudaGraphCache

    def __post_init__(self) -> None:
        self.output_axes: dict[tree.Path, int] = {}
        self._program = cache(partial(_emit, self.options))

    @property
    def copies(self) -> ModelCopies:
        return self.replicas.copies

    def launch(self, split: Split, call: Call, shards: Sequence[Call]) -> ThreadedLaunch:
        """Copy the weights to the replicas, ready to run ``shards``, which were cut from ``call``."""
        return ThreadedLaunch(self.replicas, self.options, self.warnings.once, self.method, split, call, shards)

    def run_shards(self, split: Split, shards: Sequence[Call]) -> list[Any]:
        """Run each replica on a shard that the caller has cut, and return their outputs unjoined."""
        require_on(split.devices[0], self.replicas.model)
        self.copies.update()
        # Objects that the replicas share are theirs to change, as under stock, so the launch is not told of any.
        with closing(self.launch(split, Call.without_roles((), {}), shards)) as launch:
            return list(launch.join(*(launch.start(index, shard) for index, shard in enumerate(shards))))

    def outcome(self, reason: str, count: int, has_criterion: bool) -> Outcome:
        return Outcome("replica", reason, self._program(count, has_criterion), lambda: self._rows(count, has_criterion))

    def _rows(self, count: int, has_criterion: bool) -> list[Row]:
        self.copies.update()
        references = self.copies.references
        rows = attribute_rows(references) + method_rows(references)
        rows.append(Row("batch analysis", "model", "no graph to analyse", "each replica sees one shard"))
        if has_criterion:
            done = "split where it can be traced, else applied to the gathered output"
            rows.append(Row("criterion", "criterion", "applied to the model's output", done))
        devices = ", ".join(map(str, self.options.devices[:count]))
        rows.append(Row("pin devices", "model", "all that it refers to", f"a copy each on {devices}"))
        hooked = [path for path, module in references.model.named_modules() if _torch.has_forward_hooks(module)]
        rows += [Row("pin devices", path or "model", "forward hook", "runs once per replica") for path in hooked]
        return [*rows, Row("emit", "net.code", "the user's forward", f"a GraphModule with {count} threaded replicas")]


class ReplicaStep:
    """What the emitted program calls, for one batch. ``whole`` applies the criterion to a gathered output."""

    def __init__(self, form: ReplicaForm, call: Call, whole: Callable[[Any, Call], Any]) -> None:
        self._form, self._call, self._whole = form, call, whole
        form.copies.update()
        least = 1 if form.options.syncs_replica_form else form.copies.least_rows
        self.split = Split.of(call.rows, form.options.devices, form.options.shares, least)
        self._output: list[Any] = []
        self._launch: ThreadedLaunch | None = None

    def run(self, program: fx.GraphModule) -> Any:
        try:
            return program.forward(self)
        finally:
            if self._launch:
                self._launch.close()

    def scatter(self) -> list[Call]:
        return self._call.scatter(self.split)

    def broadcast(self, shards: Sequence[Call]) -> ThreadedLaunch:
        self._launch = self._form.launch(self.split, self._call, shards)
        return self._launch

    def criterion(self, outputs: Sequence[Any]) -> Any:
        # An output that is returned must be the one that the loss depends on.
        if not (form := self._form).options.return_outputs:
            loss = loss_on_shards(form.planner, partial(self._join, outputs), self._call, self.split, form.cuda_graphs)
            if loss is not NotImplemented:
                return loss
        return self._whole(self.gather(outputs), self._call)

    def gather(self, outputs: Sequence[Any]) -> Any:
        if not self._output:
            self._output.append(self._join(outputs))
        return self._output[0]

    def _join(self, outputs: Sequence[Any], defer: Callable | None = None) -> Any:
        if (joined := self._form.join(self._call, self.split, outputs)) is not NotImplemented:
            return joined
        form, options = self._form, self._form.options
        has_items = any(slot.role == ITEMS for slot in self._call.slots)
        state, pad_value = form.copies.references, self._pad_value(outputs[0])
        joiner = OutputJoiner(
            self.split, options.dim, has_items, state, form.output_axes, defer, pad_value, options.out_dims
        )
        joined = joiner.join(outputs)
        if joiner.guessed:
            form.warnings.once(
                "axes",
                f"The shapes of {', '.join(joiner.guessed[:3])} on shards of {list(self.split.sizes)} rows do not show "
                "for certain where the batch is, so fxdp has guessed. Pass out_dims with its axis, such as out_dims=0.",
            )
        if joiner.averaged:
            form.warnings.once(
                "scalars",
                f"fxdp cannot see how the model computes {', '.join(joiner.averaged)}, and takes it for a mean over "
                "the rows of each shard, or for their number. That differs from one device for a sum, or a mean that "
                'skips labels. Pass out_dims="mean" or "sum" to say which, or move the loss to criterion=.',
            )
        return joined

    def _pad_value(self, output: Any) -> Any:
        """What to pad with. A method's ``pad_token_id`` counts only if the output is surely the tokens."""
        named, are_tokens = self._form.options.pad_value, isinstance(output, Tensor) and output.dtype in _TOKEN_TYPES
        if named is None and are_tokens and self._form.method:
            return first_token(self._call.values.get("pad_token_id"))
        return named


def _emit(options: Options, count: int, has_criterion: bool) -> fx.GraphModule:
    graph, root = fx.Graph(), nn.Module()
    step = graph.placeholder("step")
    shards = graph.call_method("scatter", (step,))
    launch = graph.call_method("broadcast", (step, shards))
    running = []
    for index, device in enumerate(options.devices[:count]):
        root.add_module(f"replica_{index}", ThreadedReplica(index, device))
        shard = graph.create_node("call_function", operator.getitem, (shards, index), name=f"shard_{index}")
        running.append(graph.call_module(f"replica_{index}", (launch, shard)))
    outputs = graph.call_method("join", (launch, *running))
    methods = ["criterion"] * has_criterion + ["gather"] * (options.return_outputs or not has_criterion)
    results = tuple(graph.call_method(method, (step, outputs)) for method in methods)
    graph.output(results if len(results) > 1 else results[0])
    return fx.GraphModule(root, graph, "DataParallelProgram")
