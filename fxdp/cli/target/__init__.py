"""TARGET and its options, which every command that takes a model shares. Importing this does not import torch."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxdp.cli.errors import UsageError
from fxdp.cli.streams import chatter_to_stderr

if TYPE_CHECKING:
    import torch

    from fxdp.cli.target.loading import ModelFile

DEFAULT_DEVICES = 2


@dataclass(frozen=True)
class Target:
    """A model with what it takes to call it, as ``parallelize(model, criterion=criterion)(*args, **kwargs)``.

    The model is as the user's code built it: it has been neither moved nor called. The tensors may lie anywhere.

    Attributes:
        label: Such as ``model.py:Net``.
        path: The file that was executed.
        kwargs: With a criterion, ``kwargs["target"]`` is its target.
        inputs_note: The inputs and where they come from, or why there are none.
        has_inputs: Whether ``args`` and ``kwargs`` are a call that works on one device.
        asks_for_gpus: Whether that call asks ``torch.cuda`` for GPUs, and takes virtual devices for them.
    """

    label: str
    path: Path
    model: "torch.nn.Module"
    criterion: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs_note: str
    has_inputs: bool = True
    asks_for_gpus: bool = False

    @contextlib.contextmanager
    def running(self, count: int) -> Iterator[None]:
        """The context in which to call the model on ``count`` devices."""
        import torch

        from fxdp.cli.virtual_gpus import as_if_on_gpus

        if self.asks_for_gpus:  # at its first trace Dynamo lists torch's functions, and must find the real ones
            torch.compile(lambda: torch.ones(1), backend="eager")()
        with chatter_to_stderr(), as_if_on_gpus(count) if self.asks_for_gpus else contextlib.nullcontext():
            yield


def add_target_options(parser: argparse.ArgumentParser, default_devices: str = str(DEFAULT_DEVICES)) -> None:
    """Add TARGET and its flags. ``default_devices`` tells the user what leaving ``--devices`` out means."""
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="model.py, model.py:name or package.module:name, where name is a module, its class or a function that "
        "builds it. The file is executed, as by an import. Or a transformers model: a Hub name such as "
        "distilbert/distilgpt2, or a folder from save_pretrained",
    )
    group = parser.add_argument_group("the model and its inputs")
    group.add_argument(
        "--arg",
        action="append",
        default=[],
        dest="arguments",
        metavar="KEY=VALUE",
        help="an argument for the class or function, such as num_classes=10; repeatable",
    )
    group.add_argument(
        "--input",
        action="append",
        default=[],
        dest="inputs",
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="an input, such as 8x3x224x224 or input_ids=8x128:int64; repeatable "
        "(default: the file's example_inputs, else a guess from the first layer)",
    )
    group.add_argument(
        "--criterion",
        metavar="NAME",
        help="a loss from the file or from torch.nn, such as CrossEntropyLoss, or package.module:name; "
        "its target is --input target=SHAPE[:DTYPE], else a guess from the output",
    )
    group.add_argument("--eval", action="store_true", help="put the model in eval mode")
    count = partial(count_of, "devices", 2)
    group.add_argument("--devices", type=count, metavar="N", help=f"how many devices (default: {default_devices})")


def count_of(things: str, example: int, text: str) -> int:
    """Parse a flag's value, which must be a positive number of ``things``."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of {things}. Give one such as {example}")
    return int(text)


@contextlib.contextmanager
def without_gpus(count: int | None, redirect_cuda: bool = True) -> Iterator[list["torch.device"]]:
    """Virtual devices, which ``.cuda()`` means too. Enter it before anything has asked CUDA for its devices."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # virtual devices cannot share a process with a real one

    from fxdp.virtual import virtual_devices
    from fxdp.virtual.errors import DeviceCountError

    with contextlib.ExitStack() as stack:
        try:
            devices = stack.enter_context(virtual_devices(count or DEFAULT_DEVICES, redirect_cuda=redirect_cuda))
        except DeviceCountError as error:
            raise UsageError(f"--devices: {error}") from error
        yield devices


def load_target(options: argparse.Namespace, devices: Sequence["torch.device"], needs_inputs: bool = True) -> Target:
    """Execute TARGET, build its model, and find inputs on which a copy of it runs without being spread.

    The devices may be real or virtual. Whatever the user's code prints meanwhile goes to standard error.

    Raises:
        UsageError: With the cause and the fix. Without ``needs_inputs``, finding no inputs is not an error.
    """
    import torch

    from fxdp.cli.target.choosing import NoInputsError, choose_inputs
    from fxdp.cli.target.criteria import find_criterion
    from fxdp.cli.target.discovery import find_model, parse_arguments
    from fxdp.cli.target.inputs import parse_inputs
    from fxdp.cli.target.loading import load
    from fxdp.cli.target.pretrained import is_pretrained, load_pretrained
    from fxdp.cli.virtual_gpus import with_fake_gpus

    torch.manual_seed(0)
    arguments, specs = parse_arguments(options.arguments), parse_inputs(options.inputs)

    def build() -> tuple["ModelFile", str, "torch.nn.Module"]:
        if is_pretrained(options.target):
            return load_pretrained(options.target, arguments, devices)
        file, name = load(options.target)
        return file, *find_model(file, name, arguments)

    with chatter_to_stderr():
        (file, name, model), _ = with_fake_gpus(devices, build)
        label = f"{file.label}:{name}"
        if options.eval:
            model.eval()
        criterion = None if options.criterion is None else find_criterion(options.criterion, file)
        try:
            inputs, asks = with_fake_gpus(
                devices, lambda: choose_inputs(model, file, specs, criterion, devices, options.pipeline)
            )
        except NoInputsError as error:
            if needs_inputs:
                raise
            return Target(label, file.path, model, criterion, (), {}, error.note, has_inputs=False)
    return Target(label, file.path, model, inputs.criterion, inputs.args, inputs.kwargs, str(inputs), True, asks)
