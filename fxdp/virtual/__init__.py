"""Distinct accelerators (``vdev:0``, ``vdev:1``, ...) on a machine with no GPU.

::

    with virtual_devices(2) as (first, second):
        torch.ones(2, device=first) + torch.ones(2, device=second)  # DeviceMismatchError

Virtual tensors are plain ``torch.Tensor`` objects of the PrivateUse1 backend whose storage is host memory.
Every operator checks its arguments' devices, then runs the ordinary CPU kernel on zero-copy aliases.

The backend is registered on first use, not on import. That cannot be undone and takes torch's one accelerator
slot, so it is refused in a process that can see a real GPU.

Not modelled: streams, memory use, autocast, sparse and nested tensors, per-device generators.
``x.is_cuda`` and ``torch.cuda.is_available()`` stay False.
"""

from fxdp.virtual.context import virtual_devices
from fxdp.virtual.counters import products, traffic
from fxdp.virtual.errors import DeviceMismatchError
from fxdp.virtual.redirect import on_device

__all__ = ["DeviceMismatchError", "on_device", "products", "traffic", "virtual_devices"]
