"""Showing that transformers' ``generate`` treats the rows of a batch independently, by a dry run on fake tensors.

A copy of the model without weights generates two tokens, and the batch analysis follows the rows through every operator
that runs: in the model, in the preparation of its inputs and in the logits processors. Only transformers' common loop
is taken on trust. It reads across rows to learn whether all have ended, which `GeneratedJoiner` makes up for.
"""

import copy
import inspect
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.arguments.call import Call, Slot
from fxdp.generation.arguments import sequences_per_row
from fxdp.passes.analysis.facts import Batch, Layout, Op, Trace
from fxdp.passes.analysis.flow import follow, row_numbers
from fxdp.passes.analysis.recorder import Recorder

# The rows of the dry run. They are a prime that no model uses as a size, so its multiples can only come from the batch.
_ROWS = 10_007
_SYMBOL = sympy.Symbol("rows", integer=True, positive=True)
_BATCH = Batch(_SYMBOL, known=frozenset({_SYMBOL}), selections=frozenset())
_STEPS = 2  # one on the prompt, and one on the cache
_COMMON_LOOP = "transformers.generation.utils"


class _Coupled(BaseException):
    """Ends the dry run with the reason. It is no ``Exception``, which the model's own code might catch."""


def find_coupling(owner: Any, call: Call, home: torch.device) -> str | None:
    """What keeps ``owner.generate`` from being shown to treat its rows independently; ``None`` if nothing does."""
    import transformers as hf

    sequences = sequences_per_row(call, owner.generation_config)
    fake_mode, rows = _torch.FakeTensorMode(allow_non_fake_inputs=True), _RowFollower(sequences)
    # The fake tensors are on the CPU, so that the run is the same on every machine.
    kind = home.type if torch.amp.is_autocast_available(home.type) else "cpu"
    autocast = torch.autocast("cpu", torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
    try:
        with torch.inference_mode(False):  # in which composite operators would not be taken apart
            model = _without_weights(owner, fake_mode)
            with fake_mode:
                call = call.map(_fake_argument)
            call = _without_beams(call, model.generation_config, sequences)
            criteria = hf.StoppingCriteriaList([rows.count_step])
            with autocast, fake_mode, rows:
                for tensor, axis in call.axes:
                    rows.mark(tensor, axis)
                output = model.generate(*call.args, **call.kwargs | {"stopping_criteria": criteria})
    except _Coupled as reason:
        return str(reason)
    except Exception as error:  # if the fault lies in the call, the real run raises it again
        return f"a dry run of it raises {type(error).__name__}"
    return None if isinstance(output, Tensor) else "it returns more than the tokens, which a shard may end too soon for"


def _without_weights(model: nn.Module, fake_mode: Any) -> Any:
    """A deep copy of ``model`` that has fake tensors in place of its own."""
    held = (value for part in model.modules() for value in vars(part).values() if isinstance(value, Tensor))
    with fake_mode:
        fakes = {id(own): torch.empty(own.shape, dtype=own.dtype) for own in (*model.buffers(), *held)}
        fakes |= {id(own): nn.Parameter(torch.empty(own.shape, dtype=own.dtype), False) for own in model.parameters()}
    return copy.deepcopy(model, fakes)


def _fake_argument(slot: Slot) -> Any:
    """A fake tensor like the argument, with the dry run's number of rows if it holds the batch."""
    if slot.role is not None and not isinstance(slot.role, int):
        raise _Coupled(f"{slot.path[0]} is not split as a tensor")
    if not isinstance(slot.value, Tensor):
        return slot.value
    shape = list(slot.value.shape)
    if slot.role is not None:
        shape[slot.role] = _ROWS
    return torch.empty(shape, dtype=slot.value.dtype)


def _without_beams(call: Call, config: Any, sequences: int) -> Call:
    """Sample as many sequences as there are beams, which gives the model the same rows in a simpler loop.

    ``config`` is changed in place. The call's own settings are copied.
    """
    settings = {"num_beams": 1, "length_penalty": 1.0, "early_stopping": False, "disable_compile": True}
    settings |= {"do_sample": True, "num_return_sequences": sequences} if sequences > 1 else {}
    values = {name: settings.get(name, value) for name, value in call.values.items()}
    if values.get("generation_config") is not None:
        values["generation_config"] = copy.copy(values["generation_config"])
        vars(values["generation_config"]).update(settings)
    vars(config).update(settings)
    return replace(call, values=values)


class _RowFollower(Recorder):
    """Follows the rows through each operator as it runs, and raises `_Coupled` at the first that may mix them.

    Args:
        sequences: How often the loop repeats each row. Once it has done so, the repeated rows count as the batch.
    """

    def __init__(self, sequences: int) -> None:
        super().__init__()
        self._rows, self._repeated_rows = _ROWS, _ROWS * sequences
        self._layouts: dict[int, Layout] = {}
        self._steps = 0

    def mark(self, tensor: Tensor, axis: int) -> None:
        self._layouts[self.describe(tensor).key] = Layout(axis)

    def count_step(self, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        """The stopping criterion of the dry run. What ends the loop is the answer to its read of the result."""
        self._steps += 1
        if self._steps > _STEPS:
            raise _Coupled("its loop does not end as transformers' own does")
        return torch.zeros(len(tokens), dtype=torch.bool)

    def describe(self, item: Any) -> Any:
        if type(item) is int and item and not item % _ROWS:
            return _SYMBOL * item / self._rows
        return super().describe(item)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = super().__torch_dispatch__(op, types, args, kwargs)
        except RuntimeError:
            if not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
                raise
            if not _is_in_common_loop():
                raise _Coupled(f"{_place()} depends on a tensor's values") from None
            # Before the last step, the loop asks whether an input is faulty, and whether all rows have ended.
            return self._steps == _STEPS
        for recorded in self.take():
            self._follow(recorded)
        is_repeated = isinstance(result, Tensor) and result.shape[:1] == (self._repeated_rows,)
        if is_repeated and self._rows != self._repeated_rows and _is_in_common_loop():
            self._rows = self._repeated_rows
        return result

    def _follow(self, op: Op) -> None:
        given = {value.key: self._layouts[value.key] for _, value in op.operands if value.key in self._layouts}
        if not (given or op.draws or _BATCH.affects(list(op.args.values()))):
            return
        layouts = _result_layouts(op, given)
        if layouts is None and not _is_in_common_loop():
            raise _Coupled(f"{op.name} at {_place()} may mix the rows")
        if layouts is None:
            layouts = [None if (axis := _BATCH.axis(value)) is None else Layout(axis) for value in op.results]
        self._layouts |= {value.key: own for value, own in zip(op.results, layouts, strict=True) if own is not None}


def _result_layouts(op: Op, given: dict[int, Layout]) -> list[Any] | None:
    """Where the rows lie in each result of ``op``; ``None`` unless it gives a shard what it gives the whole batch."""
    operands: dict[Any, Any] = {index: value for index, (_, value) in enumerate(op.operands)}
    trace = Trace(op.results, operands, [op])
    if numbering := row_numbers(trace, _BATCH):
        return [numbering] if numbering.counts_rows else None
    rule = follow(trace, given, _BATCH)
    if rule is None or rule.numbers:  # a replica would compute with the size of its shard
        return None
    # A replica counts its rows from zero, so their numbers may only be handed on, or index the batch.
    counters = {key for key, layout in given.items() if layout.counts_rows} - rule.row_indices
    return None if counters and not all(layout.counts_rows for layout in rule.layouts) else rule.layouts


def _caller() -> FrameType:
    """The frame that has called the running operator."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "fxdp"):
        frame = frame.f_back
    assert frame is not None
    return frame


def _is_in_common_loop() -> bool:
    return _caller().f_globals.get("__name__") == _COMMON_LOOP


def _place() -> str:
    frame = _caller()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
