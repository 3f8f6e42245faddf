"""transformers' ``Trainer`` and its subclasses, such as TRL's.

The trainer is told that there is one GPU, and its models are made parallel in place. So it takes none of its branches
for ``nn.DataParallel``, and computes, logs and saves what it would on one device. Wherever it would move a model to
that GPU, a pipelined model is left as it lies.
"""

import copy
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from fxdp import in_place
from fxdp.api import parallelize, parallelize_
from fxdp.devices.naming import CPU, DeviceLike, accelerators, resolve_device, resolve_devices
from fxdp.errors import FxdpError
from fxdp.forms.pipeline.choice import is_to_be_pipelined
from fxdp.forms.pipeline.placement import move_off_the_cpu
from fxdp.integrations.batch_sizes import multiply_batch_sizes
from fxdp.integrations.pipelines import is_pipelined, load_generators, move_state_to_weights, save_generators
from fxdp.model.location import other_device
from fxdp.model.wrappers import unwrap
from fxdp.module import ParallelModule

_Trainer = TypeVar("_Trainer", bound=type)

# Marks arguments whose batch sizes are totals already. As an attribute, it stays with their copies and pickles.
_TOTALLED = "_batch_sizes_are_totals"


def parallel_trainer(trainer: _Trainer, devices: Sequence[DeviceLike] | None = None, **options: Any) -> _Trainer:
    """A subclass of ``trainer`` that spreads each batch over ``devices``, in one process.

    A batch has ``per_device_train_batch_size`` rows for each device, and gives what it would on one device. Under a
    ``device_map`` that splits the model, that setting is the size of the whole batch, as it is without fxdp.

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
    is_for_sentences = any(base.__module__.startswith("sentence_transformers.") for base in trainer.__mro__)
    mixin = _ParallelForSentences if is_for_sentences else _Parallel
    bases = (trainer,) if issubclass(trainer, _Parallel) else (mixin, trainer)  # a notebook may run the line twice
    return type(trainer)(trainer.__name__, bases, settings)


class _Parallel:
    """What `parallel_trainer` adds to a trainer class."""

    fxdp_devices: ClassVar[Sequence[DeviceLike] | None]
    fxdp_options: ClassVar[dict[str, Any]]
    args: Any
    model: nn.Module
    accelerator: Any
    is_in_train: bool
    _was_given_arguments = False
    _has_device_map = False
    _batch_factor = 1  # by which this trainer has multiplied the batch sizes

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for value in (*args, *kwargs.values()):
            _refuse_wrapper(value)
        self._has_device_map = _is_split(kwargs.get("model", args[0] if args else None))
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
        if hasattr(own, "model_init_kwargs"):
            loading = own.model_init_kwargs or {}
            self._has_device_map |= _splits(loading.get("device_map"))
            if own.n_gpu > 1 and not self._has_device_map:  # or TRL would split a model that it loads
                own.model_init_kwargs = {"device_map": None, **loading}
        self._describe_one_gpu(own, len(_devices_for(own, self.fxdp_devices)))
        return own

    def _describe_one_gpu(self, args: Any, factor: int) -> None:
        """Make ``args`` those of a run on one GPU, whose batches are ``factor`` times as large."""
        vars(args)["_n_gpu"] = min(args.n_gpu, 1)  # as Trainer does for a model that is split over GPUs
        if not hasattr(args, _TOTALLED):
            setattr(args, _TOTALLED, True)
            if factor > 1 and not self._has_device_map:
                multiply_batch_sizes(args, factor)
                self._batch_factor = factor

    def _keep_batch_sizes_if_split(self, model: Any) -> None:
        """A model that the trainer has made itself shows its ``device_map`` only after the sizes were multiplied."""
        if _is_split(model):
            multiply_batch_sizes(self.args, Fraction(1, self._batch_factor))
            self._batch_factor = 1

    def create_accelerator_and_postprocess(self) -> None:
        """The first step of ``Trainer.__init__``. By then a subclass has made or converted its arguments."""
        self._devices = _devices_for(self.args, self.fxdp_devices)
        parallelize(nn.Identity(), self._devices, **self.fxdp_options)  # a wrong option raises before anything moves
        # Arguments that a subclass has converted from the given ones hold totals too.
        self._describe_one_gpu(self.args, 1 if self._was_given_arguments else len(self._devices))
        self._keep_batch_sizes_if_split(self.model)
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        self.accelerator.prepare_model = self._prepare_without_gathering
        self.accelerator.prepare_optimizer = self._prepare_state_without_gathering

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)  # type: ignore[misc]
        if self.model is None:  # the trainer is being constructed
            self._keep_batch_sizes_if_split(model)
        return model

    # --- Where the trainer would move things to its one GPU ---

    @property
    def _has_pipeline(self) -> bool:
        return self._is_to_be_pipelined(self.model, self.fxdp_options)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._make_pipeline(model, self.fxdp_options):
            super()._move_model_to_device(model, device)  # type: ignore[misc]

    def _prepare_without_gathering(
        self, model: nn.Module, device_placement: bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A further model that the trainer leaves to accelerate, such as a reference model, follows a pipelined one."""
        options = self.fxdp_options
        if self._has_pipeline and not _is_split(model) and not _holds(model, self.model):
            options = options | {"pipeline": True}
        if device_placement is not False and self._make_pipeline(model, options):
            device_placement = False
        return type(self.accelerator).prepare_model(self.accelerator, model, device_placement, *args, **kwargs)

    def _prepare_state_without_gathering(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if self._has_pipeline:
            move_state_to_weights(optimizer)
            device_placement = False
        return type(self.accelerator).prepare_optimizer(self.accelerator, optimizer, device_placement)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelize_models()
        flags = {name: getattr(self.args, name) for name in ("fp16_full_eval", "bf16_full_eval")}
        if any(flags.values()) and not self.is_in_train and self._has_pipeline:
            # The trainer would cast the model and move it in one call.
            self.model.to(dtype=torch.float16 if self.args.fp16_full_eval else torch.bfloat16)
            vars(self.args).update(dict.fromkeys(flags, False))
        try:
            return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]
        finally:
            vars(self.args).update(flags)

    # --- Checkpoints, in which the trainer keeps the random state of its one GPU ---

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        if self._has_pipeline:
            save_generators(self._devices[1:], output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)  # type: ignore[misc]
        if checkpoint is not None:
            load_generators(self._devices[1:], checkpoint)

    # --- Making the models parallel ---

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """It precedes each step, even where a subclass has a ``training_step`` that calls no other."""
        self._parallelize_models()
        return super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]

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
            self._parallelize(model, self.fxdp_options)
        for other in vars(self).values():
            is_due = isinstance(other, nn.Module) and (has_new_options or in_place.net_of(other) is None)
            if is_due and self._is_further_model(other, model):
                self._parallelize(other, self.fxdp_options)

    def _parallelize(self, model: nn.Module, options: dict[str, Any]) -> None:
        if not self._is_to_be_pipelined(model, options):
            parallelize_(model, self._devices, **options)
            return
        # The trainer needs the results on its own device. A device_map sees to that, but TRL bypasses its hook.
        parallelize_(model, self._devices, **{"output_device": self._devices[0]} | options)
        move_off_the_cpu(model, self._devices[0])

    def _make_pipeline(self, model: nn.Module, options: dict[str, Any]) -> bool:
        """Pipeline ``model`` if these options ask for that. Returns whether it is or holds a pipeline."""
        if options.get("pipeline") is not False and any(map(is_pipelined, model.modules())):
            move_off_the_cpu(model, self._devices[0])
            return True
        if is_due := self._is_to_be_pipelined(model, options):
            self._parallelize(unwrap(model)[0], options)
        return is_due

    def _is_to_be_pipelined(self, model: nn.Module, options: dict[str, Any]) -> bool:
        return is_to_be_pipelined(model, self._devices, options.get("pipeline", "auto"))

    def _is_spread(self, model: nn.Module) -> bool:
        net = in_place.net_of(model)
        return is_pipelined(model) or (net is not None and net._dispatcher.options.devices == self._devices)

    def _is_further_model(self, other: nn.Module, model: nn.Module) -> bool:
        if isinstance(other, ParallelModule) or unwrap(other)[0] is not other or _holds(other, model):
            return False
        if next(other.parameters(), None) is None or other_device(other, self._devices[0]) or _is_offloaded(other):
            return False
        # Beside a pipeline, the other devices may have no room for its replicas.
        if is_pipelined(model):
            return not _holds(model, other) and self._is_to_be_pipelined(other, self.fxdp_options)
        return True


class _ParallelForSentences(_Parallel):
    """What it adds to a trainer of sentence-transformers."""

    def prepare_loss(self, loss: Any, model: nn.Module) -> nn.Module:
        """The trainer would move the loss to one device, and the loss holds the model."""
        if not self._has_pipeline:
            return super().prepare_loss(loss, model)  # type: ignore[misc]
        self._make_pipeline(model, self.fxdp_options)
        move_off_the_cpu(loss := loss if isinstance(loss, nn.Module) else loss(model), self._devices[0])
        return loss


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return any(part is inner for part in outer.modules())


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


def _splits(device_map: Any) -> bool:
    """Whether a value of ``from_pretrained``'s ``device_map`` asks for several devices."""
    if isinstance(device_map, dict):
        return len(set(map(str, device_map.values()))) > 1
    return device_map in ("auto", "balanced", "balanced_low_0", "sequential")


def _is_split(model: Any) -> bool:
    return _splits(getattr(model, "hf_device_map", None))


def _is_offloaded(model: nn.Module) -> bool:
    return any(weight.is_meta for weight in model.parameters())
