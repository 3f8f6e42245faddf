"""transformers' ``Trainer`` and its subclasses, such as TRL's.

The trainer is told that there is one GPU, and its models are made parallel in place. So it takes none of its branches
for ``nn.DataParallel``, and computes, logs and saves what it would on one device.
"""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from fxdp import in_place
from fxdp.api import parallelize, parallelize_
from fxdp.devices.naming import CPU, DeviceLike, accelerators, resolve_device, resolve_devices
from fxdp.errors import FxdpError
from fxdp.integrations.batch_sizes import multiply_batch_sizes
from fxdp.model.location import other_device
from fxdp.model.wrappers import unwrap
from fxdp.module import ParallelModule

_Trainer = TypeVar("_Trainer", bound=type)

# Marks arguments whose batch sizes are totals already. As an attribute, it stays with their copies and pickles.
_TOTALLED = "_batch_sizes_are_totals"


def parallel_trainer(trainer: _Trainer, devices: Sequence[DeviceLike] | None = None, **options: Any) -> _Trainer:
    """A subclass of ``trainer`` that spreads each batch over ``devices``, in one process.

    A batch has ``per_device_train_batch_size`` rows for each device, and gives what it would on one device.

    Args:
        trainer: ``transformers.Trainer`` or a subclass.
        devices: By default every accelerator. The first must be the trainer's own device.
        options: Those of `parallelize_`.
    """
    from transformers import Trainer

    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise FxdpError(
            f"parallel_trainer needs transformers' Trainer class or a subclass, not {given}. Write "
            "Trainer = fxdp.parallel_trainer(Trainer) before you make the trainer."
        )
    if devices is not None:
        resolve_devices(devices)
    if options.get("capture", "auto") != "auto" or options.get("criterion") is not None:
        raise FxdpError("parallel_trainer takes neither capture nor criterion, which would change the trainer's loss.")
    settings = {"fxdp_devices": devices, "fxdp_options": options, "__module__": trainer.__module__}
    # A notebook may run the line twice.
    bases = (trainer,) if issubclass(trainer, _Parallel) else (_Parallel, trainer)
    return type(trainer)(trainer.__name__, bases, settings)


class _Parallel:
    """What `parallel_trainer` adds to a trainer class."""

    fxdp_devices: ClassVar[Sequence[DeviceLike] | None]
    fxdp_options: ClassVar[dict[str, Any]]
    args: Any
    model: nn.Module
    _was_given_arguments = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for value in (*args, *kwargs.values()):
            _refuse_wrapper(value)
        super().__init__(*map(self._own_copy, args), **{name: self._own_copy(value) for name, value in kwargs.items()})
        self._parallelize_models(has_new_options=bool(self.fxdp_options))

    def _own_copy(self, value: Any) -> Any:
        """Give the trainer a copy of the user's ``TrainingArguments`` that describes the run on one GPU.

        A subclass may read the batch size before it calls ``Trainer.__init__``, so that is multiplied here already.
        """
        from transformers import TrainingArguments

        if not isinstance(value, TrainingArguments):
            return value
        self._was_given_arguments = True
        if hasattr(value, _TOTALLED):
            return value
        own: Any = copy.copy(value)
        if hasattr(own, "model_init_kwargs") and own.n_gpu > 1:  # or TRL would split a model that it loads
            own.model_init_kwargs = {"device_map": None, **(own.model_init_kwargs or {})}
        _describe_one_gpu(own, len(_devices_for(own, self.fxdp_devices)))
        return own

    def create_accelerator_and_postprocess(self) -> None:
        """The first step of ``Trainer.__init__``. By then a subclass has made or converted its arguments."""
        self._devices = _devices_for(self.args, self.fxdp_devices)
        parallelize(nn.Identity(), self._devices, **self.fxdp_options)  # a wrong option raises before anything moves
        _refuse_device_map(self.model)
        # Arguments that a subclass has converted from the given ones hold totals too.
        _describe_one_gpu(self.args, 1 if self._was_given_arguments else len(self._devices))
        super().create_accelerator_and_postprocess()  # type: ignore[misc]

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """It precedes each step, even where a subclass has a ``training_step`` that calls no other."""
        self._parallelize_models()
        return super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelize_models()
        return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelize_models()
        return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelize_models()
        return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def _parallelize_models(self, has_new_options: bool = False) -> None:
        """The model, which ``model_init`` may have replaced, and any other on its device, such as a reference model."""
        model = unwrap(self.model)[0]
        if has_new_options or not self._is_spread(model):
            _refuse_device_map(model)
            parallelize_(model, self._devices, **self.fxdp_options)
        for other in vars(self).values():
            is_due = isinstance(other, nn.Module) and (has_new_options or in_place.net_of(other) is None)
            if is_due and _is_further_model(other, model, self._devices[0]):
                parallelize_(other, self._devices, **self.fxdp_options)

    def _is_spread(self, model: nn.Module) -> bool:
        net = in_place.net_of(model)
        return net is not None and net._dispatcher.options.devices == self._devices


def _is_further_model(other: nn.Module, model: nn.Module, home: torch.device) -> bool:
    if isinstance(other, ParallelModule) or unwrap(other)[0] is not other:
        return False
    is_here = next(other.parameters(), None) is not None and other_device(other, home) is None
    return is_here and not _is_split(other) and all(part is not model for part in other.modules())


def _describe_one_gpu(args: Any, factor: int) -> None:
    """Make ``args`` those of a run on one GPU, whose batches are ``factor`` times as large."""
    vars(args)["_n_gpu"] = min(args.n_gpu, 1)  # as Trainer does for a model that is split over GPUs
    if not hasattr(args, _TOTALLED):
        multiply_batch_sizes(args, factor)
        setattr(args, _TOTALLED, True)


def _devices_for(args: Any, given: Sequence[DeviceLike] | None) -> tuple[torch.device, ...]:
    if args.parallel_mode.value == "distributed":
        raise FxdpError(
            "parallel_trainer uses all the GPUs from one process, but a launcher has started this one. Run the script "
            "with python, or use the plain Trainer."
        )
    home = resolve_device(args.device, "The trainer's device")
    devices = resolve_devices(given if given is not None else [CPU] if home == CPU else accelerators())
    if devices[0] != home:
        raise FxdpError(
            f"The trainer runs on {home}, so that must be the first of devices, not {devices[0]}. To use other GPUs, "
            "set CUDA_VISIBLE_DEVICES."
        )
    return devices


def _refuse_wrapper(value: Any) -> None:
    if isinstance(value, (ParallelModule, nn.DataParallel)):
        raise FxdpError(
            f"The trainer was given a {type(value).__name__}, whose checkpoints would not be the model's. Pass its "
            ".module, which the trainer spreads itself."
        )


def _is_split(model: Any) -> bool:
    return len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1


def _refuse_device_map(model: Any) -> None:
    if _is_split(model):
        raise FxdpError(
            "The model's device_map splits it over several devices, and fxdp needs all of it on the first. Load it "
            "without device_map."
        )
