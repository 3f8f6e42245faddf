"""The memory that is in use on each virtual device."""

import weakref
from collections import Counter

from fxdp.runtime.weights import fingerprint
from fxdp.virtual import memory


class MemoryInUse:
    """Counts the bytes of the tensors that are made from now on, by device index."""

    def __init__(self, setattr):
        self.now, self.peak, self._known = Counter(), Counter(), weakref.WeakSet()
        point_at = memory.point_at
        # A GPU's kernel for fingerprints needs no memory.
        take = fingerprint._by_operators
        setattr(fingerprint, "_by_operators", lambda tensors: take([tensor.cpu() for tensor in tensors]))
        setattr(memory, "point_at", lambda tensor, host: (point_at(tensor, host), self._add(tensor, host)))

    def _add(self, tensor, host):
        if (storage := host.untyped_storage()) not in self._known:
            index = tensor.device.index
            self._known.add(storage)
            self.now[index] += storage.nbytes()
            self.peak[index] = max(self.peak[index], self.now[index])
            weakref.finalize(storage, self.now.subtract, {index: storage.nbytes()})
