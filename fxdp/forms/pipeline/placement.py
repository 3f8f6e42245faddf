"""Finding where a model's layers lie, and placing them on several devices."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.devices.memory import free_bytes
from fxdp.errors import FxdpError
from fxdp.model.location import tensors_of
from fxdp.reporting import Row
from fxdp.reporting.sizes import in_words

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_WORK_OF_AN_EMBEDDING = 0.01  # against a matrix of its size; it only breaks ties
_LARGEST_LAYER = 1.2  # of one device's share of the work; a larger module is placed child by child
_LARGEST_STACK = 0.25  # the same, for a module that holds a list of like blocks
_LARGEST_TABLE = 0.01  # of the model's bytes; a module with only buffers up to this size goes to the first device
# Room for this many copies of each trained weight: with its gradient and Adam's state, with its gradient, or alone.
TRAINING_COPIES = (4, 2, 1)

Work = Mapping[int, float]  # what is computed with each weight, by its id


def accelerators_of(module: nn.Module) -> list[torch.device]:
    """The accelerators that hold the weights of ``module``, in the order of its layers."""
    return list(dict.fromkeys(w.device for w in module.parameters() if w.device.type not in ("cpu", "meta")))


def bytes_needed(tensors: Sequence[Tensor], copies: int = 1) -> int:
    return sum(_entries(t) * t.element_size() * (copies if t.requires_grad else 1) for t in tensors if _entries(t))


def _entries(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor):
        return 0
    return tensor.numel() if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values().numel()


def room_on(device: torch.device, model: nn.Module) -> float:
    """The bytes that the model could have on ``device``, those that it has there already included."""
    return free_bytes(device) + bytes_needed([tensor for tensor in tensors_of(model) if tensor.device == device])


@dataclass(eq=False)
class Layer:
    """Modules that go to one device, each with whether its children go with it. Those after the first share weights."""

    modules: list[tuple[nn.Module, bool]]

    @property
    def tensors(self) -> list[Tensor]:
        return list({id(tensor): tensor for own in self.modules for tensor in tensors_of(*own)}.values())


Placement = list[tuple[Layer, torch.device]]


def plan_placement(model: nn.Module, devices: Sequence[torch.device], shares: Sequence[float]) -> Placement:
    """Place a model before any batch is known, with work in proportion to ``shares`` as far as memory allows.

    It takes the layers in the order in which they were registered, and a layer's work to be its number of weights.
    """
    work = dict[int, float]()
    for module in model.modules():
        for weight in module.parameters(False):
            own = _entries(weight) * (_WORK_OF_AN_EMBEDDING if isinstance(module, _EMBEDDINGS) else 1)
            work[id(weight)] = work.get(id(weight), 0) + own
    layers, room = layers_of(model, work, shares), [room_on(device, model) for device in devices]
    for copies in TRAINING_COPIES:
        sizes = [bytes_needed(layer.tensors, copies) for layer in layers]
        if (plan := cut_into_runs(layers, work, sizes, devices, shares, room)) is not None:
            return plan
    free = ", ".join(f"{in_words(own)} on {device}" for own, device in zip(room, devices, strict=True))
    raise FxdpError(
        f"The model's weights take {in_words(sum(sizes))}, and {in_words(max(sizes))} of them must lie on one device. "
        f"They do not fit into the free memory, which is {free}. Add devices, or load the model in a smaller type."
    )


def place(plan: Placement) -> None:
    """Move one layer at a time, so that no device ever holds more than it held or will hold."""
    for layer, device in plan:
        for module, recurse in layer.modules:
            move(module, device, recurse)


def move(module: nn.Module, device: torch.device, recurse: bool = True) -> None:
    """Unlike ``module.to``, which transformers refuses for some quantized models, it moves any module."""
    _torch.convert_tensors(module, lambda tensor: tensor.to(device), recurse)


def move_off_the_cpu(module: nn.Module, device: torch.device) -> None:
    """Move the tensors that lie on the CPU, and leave the others where they are."""
    _torch.convert_tensors(module, lambda tensor: tensor.to(device) if tensor.is_cpu else tensor)


def _work_of(tensors: Iterable[Tensor], work: Work) -> float:
    return sum(work.get(key, 0) for key in set(map(id, tensors)))


def _uses(module: nn.Module) -> Counter[int]:
    """Under how many names ``module`` holds each tensor, by its id."""
    named = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return Counter(id(tensor) for _, tensor in named)


def layers_of(model: nn.Module, work: Work, shares: Sequence[float]) -> list[Layer]:
    """The pieces that ``model`` can be cut into, in the order in which they were registered."""
    uses, share = _uses(model), _work_of(tensors_of(model), work) * max(shares) / sum(shares)

    def is_cut(module: nn.Module) -> bool:
        if isinstance(module, torch.jit.ScriptModule):  # within which nothing could move an operand
            return False
        # An encoder and a decoder that share an embedding would otherwise have to lie on one device.
        is_tied = any(count < uses[tensor] for tensor, count in _uses(module).items())
        largest = _LARGEST_STACK if any(map(_is_stack, module.modules())) else _LARGEST_LAYER
        is_large = _work_of(tensors_of(module), work) > largest * share
        return module is model or is_tied or is_large or isinstance(module, _CONTAINERS)

    def walk(module: nn.Module) -> Iterator[Layer]:
        yield Layer([(module, not (is_open := is_cut(module)))])
        for child in module.children() if is_open else ():
            yield from walk(child)

    # A table such as a rotary embedding's is often registered last. What it computes would pull each layer's work to
    # the last device, since operands meet at the later of their devices.
    listed = {id(part) for own in model.modules() if isinstance(own, _CONTAINERS) for part in own.modules()}
    most_bytes = _LARGEST_TABLE * bytes_needed(list(tensors_of(model)))

    def is_table(layer: Layer) -> bool:
        (module, _), tensors = layer.modules[0], layer.tensors
        if id(module) in listed or type(module).__module__.startswith("torch."):
            return False
        return bytes_needed(tensors) <= most_bytes and not any(isinstance(own, nn.Parameter) for own in tensors)

    return sorted(_tie(walk(model)), key=lambda layer: not is_table(layer))


def _is_stack(module: nn.Module) -> bool:
    """Whether it lists several like blocks, as a stage of a convolutional network does."""
    blocks = [type(child) for child in module.children() if next(child.children(), None) is not None]
    return isinstance(module, _CONTAINERS) and len(set(blocks)) < len(blocks)


def _tie(layers: Iterator[Layer]) -> list[Layer]:
    """Merge the layers that share a tensor into the first of them, and drop those that hold none."""
    found: list[Layer] = []
    owners: dict[int, Layer] = {}
    for layer in layers:
        tied = {owners.get(id(tensor)) for tensor in layer.tensors}
        first, *others = *(own for own in found if own in tied), layer
        for other in others:
            first.modules += other.modules
        found = [own for own in (*found, layer) if own not in others]
        owners |= {id(tensor): first for tensor in first.tensors}
    return [layer for layer in found if layer.tensors]


def cut_into_runs(
    layers: Sequence[Layer],
    work: Work,
    sizes: Sequence[int],
    devices: Sequence[torch.device],
    shares: Sequence[float],
    room: Sequence[float],
) -> Placement | None:
    """Give each device one run of ``layers``, or return ``None`` if they cannot fit.

    It minimizes the squares of the loads.
    """
    loads = [_work_of(layer.tensors, work) for layer in layers]
    done, held = ([0, *itertools.accumulate(values)] for values in (loads, sizes))
    best: dict[int, tuple[float, list[int]]] = {0: (0, [])}  # by the number of layers placed so far
    for share, free in zip(shares, room, strict=True):
        earlier, best = best, {}
        for start, (cost, ends) in earlier.items():
            for end in (end for end in range(start, len(done)) if held[end] - held[start] <= free):
                total = cost + (done[end] - done[start]) ** 2 / share
                if total <= best.get(end, (math.inf,))[0]:  # in a tie, the earlier devices get more
                    best[end] = total, [*ends, end]
    if len(layers) not in best:
        return None
    runs = (layers[start:end] for start, end in itertools.pairwise([0, *best[len(layers)][1]]))
    return [(layer, device) for run, device in zip(runs, devices, strict=True) for layer in run]


def placement_rows(model: nn.Module) -> list[Row]:
    """For each device, the outermost modules that lie on it alone, and their bytes."""
    names, held = dict[torch.device, list[str]](), Counter[torch.device]()
    for tensor in tensors_of(model):
        held[tensor.device] += bytes_needed([tensor])

    def walk(module: nn.Module, path: str) -> None:
        if len(devices := {tensor.device for tensor in tensors_of(module)}) == 1:
            names.setdefault(devices.pop(), []).append(path or "the whole model")
        for name, child in module.named_children() if len(devices) > 1 else ():
            walk(child, f"{path}.{name}".lstrip("."))

    walk(model, "")
    return [Row("placement", str(d), _listed(names.get(d, [])), f"holds {in_words(n)}") for d, n in held.items()]


def _listed(names: Sequence[str]) -> str:
    """The names, with each run of a list's items given by its ends."""
    runs = [list(run) for _, run in itertools.groupby(names, lambda name: name.rstrip("0123456789"))]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)
