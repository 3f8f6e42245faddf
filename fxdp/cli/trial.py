"""Calls the parallel model once, on the best inputs to be had, so that there is something to report."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import nn

import fxdp
from fxdp.cli.errors import InputError, describe
from fxdp.cli.inputs import Inputs, guess_inputs, inputs_in
from fxdp.cli.loading import ModelFile
from fxdp.virtual import DeviceMismatchError

_ROWS_PER_DEVICE = 2
_HOW_TO_GIVE_INPUTS = "pass --input SHAPE[:DTYPE] for each input, or define example_inputs in the file"


def parallelize_and_call(
    model: nn.Module, file: ModelFile, given: Inputs | None, devices: list[torch.device]
) -> tuple[Any, str, bool]:
    """Return the parallel model, a note on the inputs that it has seen, and whether it has run."""
    if given is not None:
        return _call(model, given, file, devices), str(given), True

    examples = inputs_in(file)
    if examples is not None and _signature_fits(model, examples):
        return _call(model, examples, file, devices), str(examples), True
    # In a file with several models, the examples may be meant for another.
    aside = "" if examples is None else "\nThe file's example_inputs do not fit the arguments of this model's forward."

    guess = guess_inputs(model, _ROWS_PER_DEVICE * len(devices))
    if guess is not None:
        try:
            return _call(model, guess, file, devices), f"{guess}{aside}", True
        except InputError as error:
            aside += f"\nThe model fails on {guess}:\n{describe(error.__cause__ or error, file.path)}"
    note = f"none, so only the rows that need no input follow.{aside}\nFor the rest, {_HOW_TO_GIVE_INPUTS}."
    return fxdp.parallelize(model, devices=devices), note, False


def _signature_fits(model: nn.Module, inputs: Inputs) -> bool:
    try:
        inspect.signature(model.forward).bind(*inputs.args, **inputs.model_kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature to read; calling it will tell
        return True
    return True


def _call(model: nn.Module, inputs: Inputs, file: ModelFile, devices: list[torch.device]) -> Any:
    net = fxdp.parallelize(model, devices=devices, criterion=inputs.criterion)
    # Held back until the call succeeds: bad inputs also cause a warning, which would blame the model.
    with warnings.catch_warnings(record=True) as caught:
        try:
            net(*inputs.args, **inputs.kwargs)
        except Exception:
            _blame_inputs_if_one_device_fails(model, inputs, file, devices[0])
            raise
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}", file=sys.stderr)
    return net


def _blame_inputs_if_one_device_fails(model: nn.Module, inputs: Inputs, file: ModelFile, device: torch.device) -> None:
    try:
        output = model(*_moved(inputs.args, device), **_moved(inputs.model_kwargs, device))
        if inputs.criterion is not None:
            inputs.criterion(output, _moved(inputs.kwargs["target"], device))
    except DeviceMismatchError:
        return  # a tensor left on the CPU, which says nothing about the inputs
    except Exception as error:
        raise InputError(
            f"the model fails even on one device, with inputs {inputs}:\n{describe(error, file.path)}\n"
            f"To try others, {_HOW_TO_GIVE_INPUTS}."
        ) from error


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value
