"""Telling from their contents whether tensors have changed. No flag on the host sees every write."""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.devices.naming import CPU
from fxdp.errors import FxdpWarning

_ROW_WORDS = 64
_CHUNK_ROWS = 2**16  # 16 MiB at a time, which bounds the temporaries

_SPAN_BYTES, _LANES = 2**16, 64
# An elementwise kernel, which torch compiles without a CUDA toolkit. An element is one lane of one span of memory, so
# neighbouring threads read neighbouring words.
_KERNEL = """
template <typename U> U mix(U x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  return x ^ x >> 32;
}
template <typename T> T fxdp_fingerprint(T start, T end, T lane) {
  const unsigned long long odd = 0x9e3779b97f4a7c15ULL;
  const T aligned = (start + 15) / 16 * 16, first = aligned < end ? aligned : end;
  const T last = first + (end - first) / 16 * 16;
  unsigned long long total = 0;
  #pragma unroll 8
  for (T at = first + 16 * lane; at < last; at += 16 * LANES) {
    const ulonglong2 words = *(const ulonglong2 *)at;
    total += mix(mix(at * odd + words.x) + words.y);
  }
  if (start + lane < first) total += mix((start + lane) * odd + *(const unsigned char *)(start + lane));
  if (last + lane < end) total += mix((last + lane) * odd + *(const unsigned char *)(last + lane));
  return total;
}
""".replace("LANES", str(_LANES))


class Fingerprinter:
    """Takes 64-bit hashes of tensors that keep their shapes and strides. The host does not wait for a hash.

    Attributes:
        spans: On a GPU, the starts and ends of the pieces of memory that it last read, and the lanes' numbers.
    """

    def __init__(self) -> None:
        self.spans: list[Tensor] = []
        self._addresses: list[int] = []

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """A change of one word always shows. Any other is missed with a chance of about 2^-32 at worst."""
        if not tensors[0].is_cuda or (kernel := _kernel(tensors[0].device)) is None:
            return _by_operators(tensors)
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            self.spans, self._addresses = _spans(tensors), addresses
        with torch.cuda.device(tensors[0].device):
            return kernel(*self.spans).sum()


@functools.cache
def _kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """The kernel, or ``None`` if it cannot be compiled for this GPU, as where NVRTC is missing or too old for it."""
    kernel, lanes = _torch.elementwise_kernel(_KERNEL), torch.arange(_LANES, device=device)
    empty_spans = lanes.new_zeros(2, 2).split(1, 1)
    try:
        with torch.cuda.device(device):
            kernel(*empty_spans, lanes)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        reason = str(error).strip().rpartition("\n")[2]  # the compiler's log follows the whole source
        message = (
            f"fxdp cannot compile its kernel for comparing weights on {device} ({reason}), so it compares them with "
            "torch's operators. The result is the same, but steps are slower. Check torch's installation of NVRTC."
        )
        warnings.warn(message, FxdpWarning, stacklevel=2)
        return None
    return kernel


def _extent(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _spans(tensors: Sequence[Tensor]) -> list[Tensor]:
    # The host waits for an upload, so the table of a single tensor, which is new in each call, is made on its device.
    device = tensors[0].device if len(tensors) == 1 else CPU
    with torch.inference_mode(False):
        table = send(torch.cat([_bounds(tensor, device) for tensor in tensors]), tensors[0].device)
        return [*table.split(1, 1), torch.arange(_LANES, device=table.device)]


def _bounds(tensor: Tensor, device: torch.device) -> Tensor:
    """A row for each span of the tensor's memory, with the addresses of its start and its end."""
    nbytes = _extent(tensor) * tensor.itemsize
    starts = torch.arange(0, nbytes, _SPAN_BYTES, device=device)
    # No kernel gets the address of the end as an argument. It may be the start of another device's memory.
    return torch.stack([starts, (starts + _SPAN_BYTES).clamp(max=nbytes)], 1) + tensor.data_ptr()


@functools.cache
def _factors(device: torch.device) -> tuple[Tensor, Tensor]:
    """An odd random 64-bit number for each column, and one for each row. The user's generators are untouched."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        numbers = torch.empty(_ROW_WORDS + _CHUNK_ROWS, dtype=torch.int64, device=CPU)
        numbers = numbers.random_(-(2**63), None, generator=generator).bitwise_or_(1).to(device)
    return numbers[:_ROW_WORDS], numbers[_ROW_WORDS:]


def _by_operators(tensors: Sequence[Tensor]) -> Tensor:
    """A hash of each 16 MiB: each 32-bit word is multiplied by the factors of its place, and the sum wraps around."""
    parts = [tensor.detach().resolve_conj().resolve_neg().reshape(-1) for tensor in tensors]
    parts = [part.clone(memory_format=torch.contiguous_format).view(torch.uint8) for part in parts]
    flat = torch.cat([*parts, parts[0].new_zeros(-sum(map(len, parts)) % (4 * _ROW_WORDS))])
    by_column, by_row = _factors(flat.device)
    chunks = flat.view(torch.int32).view(-1, _ROW_WORDS).split(_CHUNK_ROWS)
    return torch.stack([((chunk * by_column).sum(1) * by_row[: len(chunk)]).sum() for chunk in chunks])
