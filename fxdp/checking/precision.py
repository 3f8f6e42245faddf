"""The precision that a model computes in."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxdp.checking.steps import TOLERANCES


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    known = {dtype.to_real() for dtype in dtypes} & TOLERANCES.keys()
    return max(known, key=TOLERANCES.__getitem__, default=torch.float32)


class HalfPrecisionWatch(TorchFunctionMode):
    """Notes the 16-bit types that operations return, as under an autocast inside ``forward``."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self.dtypes.add(result.dtype)
        return result


@contextmanager
def without_tf32() -> Iterator[None]:
    """Switch TF32 off: it rounds a thousand times more coarsely than float32, which would hide a small fault.

    Torch has an old and a new set of switches, and raises where they disagree. So the old ones are set first, unless
    they cannot be read because the user has set new ones.
    """
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    with ExitStack() as undo:
        for switch in switches:
            undo.callback(_set_precision, switch, switch.fp32_precision)
        with suppress(RuntimeError):
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, matmul)
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                backends.cudnn.allow_tf32 = False
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
        for switch in switches:
            if switch.fp32_precision != "none":
                _set_precision(switch, "ieee")
        yield


def _set_precision(switch: Any, value: str) -> None:
    if switch.fp32_precision != value:  # else it may be inherited, and should stay so
        switch.fp32_precision = value
