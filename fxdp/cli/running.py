"""The options of `parallelize` as flags, and the devices to run on. Importing this does not import torch."""

import argparse
import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fxdp.cli.errors import UsageError
from fxdp.cli.target import DEFAULT_DEVICES, Target, without_gpus
from fxdp.errors import FxdpError

if TYPE_CHECKING:
    import torch

    from fxdp.module import ParallelModule

DEVICES_BY_DEFAULT = f"one per GPU, and at least {DEFAULT_DEVICES}"
_OPTIONS = (
    "sync_batchnorm",
    "capture",
    "dim",
    "in_dims",
    "out_dims",
    "cuda_graphs",
    "compile",
    "pipeline",
    "microbatches",
)


def add_parallel_options(parser: argparse.ArgumentParser, on_gpus: bool = True) -> None:
    """Add the flags of `parallelize`; without ``on_gpus``, those that mean something on virtual devices."""
    group = parser.add_argument_group("options of fxdp.parallelize")
    group.add_argument(
        "--sync-batchnorm",
        action=argparse.BooleanOptionalAction,
        default=argparse.SUPPRESS,
        help="whether BatchNorm uses the whole batch's statistics (default: yes, except with --capture eager)",
    )
    group.add_argument("--capture", choices=["auto", "graph", "eager"], default="auto", help="the form (default: auto)")
    group.add_argument("--dim", type=int, default=0, metavar="AXIS", help="the inputs' batch axis (default: 0)")
    group.add_argument("--in-dims", type=_literal, metavar="SPEC", help="such as \"{'table': None}\"")
    group.add_argument("--out-dims", type=_literal, metavar="SPEC", help="such as sum or \"{'loss': 'sum'}\"")
    group.add_argument(
        "--pipeline",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="whether to divide the layers among the devices (default: if the model lies on several, or exceeds one)",
    )
    group.add_argument("--microbatches", type=int, metavar="N", help="a pipeline's shards (default: by the work)")
    if not on_gpus:
        return
    group.add_argument("--no-cuda-graphs", action="store_false", dest="cuda_graphs", help="do not use CUDA graphs")
    group.add_argument("--compile", action="store_true", help="compile each replica with Inductor; needs a GPU")
    parser.add_argument("--autocast", choices=["float16", "bfloat16"], help="run under torch.autocast; needs a GPU")


def _literal(text: str) -> Any:
    try:
        return text if text.isidentifier() and text != "None" else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python literal. Quote names, as in {{'x': 1}}") from None


def flag_for(option: str, value: Any) -> str:
    """What to type for ``option=value``; ``...`` stands for a value that only the user knows."""
    if option == "compile" and not value:
        return "no --compile"
    flag = f"--{'no-' * (value is False)}{option.replace('_', '-')}"
    if isinstance(value, bool):
        return flag
    return f"{flag} {'...' if value is ... else value if isinstance(value, (str, int)) else repr(repr(value))}"


@dataclass(frozen=True)
class DeviceChoice:
    """A device for each replica. ``gpus`` is the number of distinct real ones among them."""

    devices: list["torch.device"]
    gpus: int

    @property
    def can_pipeline(self) -> bool:
        return len(set(self.devices)) > 1

    def synchronize(self) -> None:
        """Wait until the GPUs have finished."""
        import torch

        for index in range(self.gpus):
            torch.cuda.synchronize(index)

    def __str__(self) -> str:
        import torch

        count = len(self.devices)
        if not self.gpus:
            return f"{count}, {'on the CPU' if self.devices[0].type == 'cpu' else 'virtual'} (no CUDA GPU is visible)"
        names = ", ".join(dict.fromkeys(torch.cuda.get_device_name(device) for device in self.devices))
        if self.gpus == count:
            return f"{count} GPU{'s' * (count > 1)} ({names})"
        return f"{count} replicas that share {self.gpus} GPU{'s' * (self.gpus > 1)} ({names})"


@contextlib.contextmanager
def best_devices(count: int | None) -> Iterator[DeviceChoice]:
    """The GPUs, repeated if there are too few; without any, virtual devices."""
    import torch

    if not torch.cuda.is_available() and torch.accelerator.is_available() and not _has_virtual_backend():
        yield DeviceChoice([torch.device("cpu")] * (count or DEFAULT_DEVICES), 0)  # Apple's GPU rules virtual ones out
        return
    if not torch.cuda.is_available():
        with without_gpus(count) as devices:
            yield DeviceChoice(devices, 0)
        return
    gpus = torch.cuda.device_count()
    count = count or max(gpus, DEFAULT_DEVICES)
    yield DeviceChoice([torch.device("cuda", index % gpus) for index in range(count)], min(gpus, count))


def _has_virtual_backend() -> bool:
    import torch

    from fxdp.virtual.backend import NAME

    return getattr(torch.accelerator.current_accelerator(), "type", None) == NAME


def autocast(options: argparse.Namespace, choice: DeviceChoice) -> contextlib.AbstractContextManager:
    import torch

    if options.autocast is None:
        return contextlib.nullcontext()
    if not choice.gpus:
        raise UsageError("--autocast needs a GPU, as virtual devices have no autocast.\nLeave it out.")
    return torch.autocast("cuda", getattr(torch, options.autocast))


def parallelize_target(target: Target, choice: DeviceChoice, options: argparse.Namespace) -> "ParallelModule":
    from fxdp.api import parallelize

    chosen = {name: value for name, value in vars(options).items() if name in _OPTIONS}
    if chosen.get("compile") and not choice.gpus and choice.devices[0].type != "cpu":
        raise UsageError("--compile needs a GPU, as Inductor has no kernels for virtual devices.\nLeave it out.")
    if options.pipeline is True and not choice.can_pipeline:
        raise UsageError(f"--pipeline needs two devices that differ, and here are {choice}.\nLeave it out.")
    try:
        return parallelize(target.model, choice.devices, criterion=target.criterion, **chosen)
    except FxdpError as error:
        raise UsageError(str(error)) from error


def heading(target: Target, choice: DeviceChoice) -> list[str]:
    return [f"Model: {target.label}", f"Devices: {choice}", f"Inputs: {target.inputs_note}"]


def say(*lines: str) -> None:
    from fxdp.reporting.terminal import paragraph, terminal_width

    print(*(paragraph(line, terminal_width()) for line in lines), sep="\n", flush=True)
