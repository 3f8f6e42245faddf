"""Chooses the inputs, by trying them on a copy of the model: on one device, or placed as for a pipeline."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxdp.arguments.roles import accepts
from fxdp.checking.twins import twin_of
from fxdp.cli.errors import InputError, UsageError, describe
from fxdp.cli.memory import require_room
from fxdp.cli.target.guessing import guess_inputs, guess_targets
from fxdp.cli.target.inputs import IGNORED, ROWS_PER_DEVICE, TARGET, Inputs, Spec, filled, inputs_in
from fxdp.cli.target.loading import ModelFile
from fxdp.devices.links import send_all
from fxdp.devices.naming import CPU
from fxdp.devices.redirect import EagerRedirect
from fxdp.errors import FxdpError
from fxdp.forms.pipeline.choice import as_pipeline
from fxdp.forms.pipeline.scope import PlainPipeline
from fxdp.options import Options

_LIVE_STEPS = 2  # one device's, and the one that is compared with it
_SMALL_INPUT = 2**16  # entries
HOW_TO_GIVE_INPUTS = "pass --input [NAME=]SHAPE[:DTYPE] for each input, or define example_inputs in the file"


class NoInputsError(UsageError):
    """No inputs were given, and no guess works."""

    def __init__(self, reasons: list[str]) -> None:
        self.note = " ".join(["none.", *reasons])
        super().__init__("\n".join(["found no inputs for the model.", *reasons, f"Please {HOW_TO_GIVE_INPUTS}."]))


def choose_inputs(
    model: nn.Module,
    file: ModelFile,
    specs: list[Spec],
    criterion: Callable | None,
    devices: Sequence[torch.device],
    pipeline: bool | Literal["auto"],
) -> Inputs:
    """Find inputs on which the model runs: those of ``--input``, else the file's, else a guess."""
    options = replace(Options.plain(tuple(devices), 0), pipeline=pipeline)
    trial, reasons, cause = _DryRun(model, file, criterion, options), [], None
    if any(spec.name != TARGET for spec in specs):
        if devices[0].type != "cuda":
            require_room(_LIVE_STEPS * _activation_bytes(model, specs), "with this --input, one step")
        inputs = trial.first_that_works(filled(specs))
        return trial.with_ignored_labels(inputs, [name for name in inputs.kwargs if name == TARGET or "label" in name])
    target = filled(specs)[0].kwargs
    if examples := inputs_in(file):
        is_own_target = TARGET in examples.kwargs and not target
        examples = replace(examples, kwargs=examples.kwargs | target)
        if accepts(model.forward, examples.args, trial.with_criterion(examples).model_kwargs):
            inputs = trial.first_that_works([examples])
            return inputs if is_own_target else trial.with_ignored_labels(inputs, [TARGET])
        # In a file with several models, the examples may be meant for another.
        reasons.append("The file's example_inputs do not fit the arguments of this model's forward.")
    guesses = [replace(guess, kwargs=target) for guess in guess_inputs(model, ROWS_PER_DEVICE * len(devices))]
    if guesses:
        try:
            guess = trial.with_ignored_labels(trial.first_that_works(guesses), [TARGET])
        except InputError as error:
            cause = error.__cause__ or error
            reasons.append(f"The model fails on {guesses[0]}: {describe(cause, file.path)}.")
            if model.training and "train" in str(cause):  # as a detector that wants its targets
                reasons.append("It may run with --eval.")
        else:
            return replace(guess, origin=f"{guess.origin}; the file's example_inputs do not fit") if reasons else guess
    raise NoInputsError(reasons) from cause


def _activation_bytes(model: nn.Module, specs: list[Spec]) -> int:
    """What forward saves for backward, from a run without data, as far as that gets."""
    if sum(math.prod(spec.shape) for spec in specs) < _SMALL_INPUT:
        return 0
    meta, saved = torch.device("meta"), set()

    def note(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        with meta:
            inputs = filled([spec for spec in specs if spec.name != TARGET])[0]
        blank = twin_of(model).to(meta)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), EagerRedirect(meta, True):
            blank(*inputs.args, **inputs.kwargs)
    return sum(storage.nbytes() for storage in saved)


class _DryRun:
    """Tries inputs on copies of the model, without spreading them."""

    def __init__(self, model: nn.Module, file: ModelFile, criterion: Callable | None, options: Options) -> None:
        self._model, self._file, self._criterion = model, file, criterion
        self._options, self._device = options, options.devices[0]

    def with_criterion(self, inputs: Inputs) -> Inputs:
        """Add the criterion of ``--criterion``; else the file's, if the inputs have a target."""
        criterion = self._criterion
        if criterion is None and TARGET in inputs.kwargs:
            criterion = self._file.names.get("criterion")
        if criterion is None:
            return inputs
        if not callable(criterion):
            raise UsageError(
                f"criterion in {self._file.label} is a {type(criterion).__name__}, which cannot be called.\n"
                "Make it a module or a function of (output, target)."
            )
        return replace(inputs, origin=f"{inputs.origin}, with criterion", criterion=criterion)

    def first_that_works(self, candidates: list[Inputs]) -> Inputs:
        errors = []
        for inputs in map(self.with_criterion, candidates):
            try:
                output = self._call(self._model, *inputs.args, **inputs.model_kwargs)
            except UsageError:
                raise
            except (Exception, SystemExit) as error:
                errors.append(error)
            else:
                return inputs if inputs.criterion is None else self._with_target(inputs, inputs.criterion, output)
        raise InputError(
            f"the model fails even on one device, with inputs {candidates[0]}:\n"
            f"{describe(errors[0], self._file.path)}\nTo try others, {HOW_TO_GIVE_INPUTS}."
        ) from errors[0]

    def with_ignored_labels(self, inputs: Inputs, names: list[str]) -> Inputs:
        """Have the last of these made-up labels ignored, where the loss allows it. A mean of means then shows."""
        ignored, kwargs = getattr(inputs.criterion, "ignore_index", IGNORED), dict(inputs.kwargs)
        names = [
            name for name in names if name in kwargs and kwargs[name].dtype == torch.int64 and kwargs[name].numel() > 2
        ]
        if not names or not isinstance(ignored, int):
            return inputs
        for name in names:
            kwargs[name] = kwargs[name].clone()
            kwargs[name].view(-1)[-(kwargs[name].numel() // 3) :] = ignored
        changed = replace(inputs, origin=f"{inputs.origin}, some labels ignored", kwargs=kwargs)
        # A bad label would end all use of a GPU.
        on_host = _DryRun(self._model, self._file, None, Options.plain((CPU,), 0))
        try:
            output = on_host._call(self._model, *changed.args, **changed.model_kwargs)
            if changed.criterion is not None:
                on_host._call(changed.criterion, output, kwargs[TARGET])
        except Exception:
            return inputs
        return changed

    def _with_target(self, inputs: Inputs, criterion: Callable, output: Any) -> Inputs:
        is_given, errors = TARGET in inputs.kwargs, []
        for target in [inputs.kwargs[TARGET]] if is_given else guess_targets(output):
            try:
                self._call(criterion, output, target, rejects_broadcast=not is_given)
            except Exception as error:
                errors.append(error)
            else:
                origin = inputs.origin if is_given else f"{inputs.origin} and a guessed target"
                return replace(inputs, origin=origin, kwargs={**inputs.kwargs, TARGET: target})
        reason = describe(errors[-1], self._file.path) if errors else "the output holds no tensor"
        fix = "Pass --input target=SHAPE[:DTYPE] with what it expects, or name another --criterion."
        if not isinstance(output, Tensor):
            fix += f" It gets a {type(output).__name__}; a function of (output, target) can pick a part of that."
        raise UsageError(
            f"the criterion fails on the model's output and {'the' if is_given else 'any guessed'} target:\n{reason}\n"
            + fix
        ) from (errors[-1] if errors else None)

    def _call(self, function: Callable, /, *args: Any, rejects_broadcast: bool = False, **kwargs: Any) -> Any:
        """Call a copy as fxdp would on one device: tensors that it keeps on the CPU are no fault of the inputs."""
        is_model = function is self._model
        function, args, kwargs = twin_of((function, *send_all((args, kwargs), self._device)))
        mode = self._place(function, is_model)
        with warnings.catch_warnings(action="ignore"), mode:
            if rejects_broadcast:
                warnings.filterwarnings("error", "Using a target size")
            return function(*args, **kwargs)

    def _place(self, twin: Any, is_model: bool) -> EagerRedirect:
        """Put ``twin`` where fxdp would, and return the mode to call it in."""
        try:
            if is_model and (options := as_pipeline([twin], self._options)):
                return PlainPipeline(options, moves_operands=True)
        except FxdpError as error:
            raise UsageError(str(error)) from error
        if isinstance(twin, nn.Module):
            twin.to(self._device)
        return EagerRedirect(self._device, moved_from_cpu=True)
