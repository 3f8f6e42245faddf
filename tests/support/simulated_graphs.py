"""CUDA graphs without a GPU: a stream that records operators and replays them into the same memory.

It lets the logic around the graphs be tested anywhere. Streams and the reuse of memory need the real thing.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fxdp import _torch
from fxdp.devices import links
from fxdp.devices.randomness import generator_of, seeded
from fxdp.generation import decoder
from fxdp.runtime.cuda_graphs import cache, recording
from tests.support.costs import change_costs

_STORAGES = weakref.WeakValueDictionary()  # a virtual device's memory cannot be found by its address alone
_real_storage_at = _torch.storage_at


def storage_at(address, device, nbytes):
    return _STORAGES[address] if device.type == "vdev" else _real_storage_at(address, device, nbytes)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for position, argument in enumerate(op._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)  # ``out`` comes by name
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                self.overwritten += [(t.data, t.clone()) for t in tree_leaves(value) if t is not None]
        result = op(*args, **kwargs)
        for value in tree_leaves((args, result)):
            if isinstance(value, torch.Tensor) and value.device.type == "vdev":
                _STORAGES[value.untyped_storage().data_ptr()] = value.untyped_storage()
        # In inference mode ``reshape`` and ``to`` arrive whole, and may copy.
        is_view = op.is_view and all(torch._C._is_alias_of(part, args[0]) for part in tree_leaves(result))
        if not is_view and "empty" not in op.name():
            self.calls.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    def replay(self):
        for op, *recorded in self.calls:
            args, kwargs, static = tree_map_only(torch.Tensor, lambda tensor: tensor.data, recorded)
            for target, value in zip(tree_leaves(static), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and value is not None and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


class SimulatedEvent:
    """Everything runs at once here, so there is nothing to wait for."""

    def record(self):
        pass

    wait = record


class SimulatedTransferStreams:
    def __init__(self, device):
        self.device = device

    def event(self):
        return SimulatedEvent()

    def open(self, *events):
        pass

    sending = receiving = received = release = close = open


class SimulatedStream:
    def __init__(self, device):
        self.device, self.replays = device, 0

    @staticmethod
    def supports(device):
        return True

    def claim(self):
        pass

    def join(self):
        pass

    def wait_for(self, event):
        event.wait()

    def expect(self, activations):
        pass

    def borrow(self, tensor):
        return tensor

    def pool_bytes(self):
        return 0

    def capacity(self):
        return 2**40

    def warm_up(self, work):
        with seeded(self.device, 0):
            work()

    def capture(self, work):
        tape = Tape()
        try:
            with seeded(self.device, 0), tape:
                return tape, work()
        finally:
            tape.undo()

    def replay(self, tape, seed=None):
        with seeded(self.device, seed), torch.inference_mode(False), torch.no_grad():
            tape.replay()
        self.replays += 1


class SimulatedJointStream(SimulatedStream):
    """One tape for all devices, which here share one generator."""

    send = send_between_phases = staticmethod(links.send)

    def separate(self):
        pass

    def __init__(self, streams):
        self.device, self.lead = streams[0].device, streams[0]
        self.is_capturing = False

    def capture(self, work):
        def checked_work():
            state, self.is_capturing = generator_of(self.device).get_state(), True
            try:
                result = work()
            finally:
                self.is_capturing = False
            if not torch.equal(state, generator_of(self.device).get_state()):
                raise RuntimeError("a CUDA graph across devices draws random numbers outside `drawing`")
            return result

        return super().capture(checked_work)

    @contextmanager
    def drawing(self, device):
        with seeded(device, 0 if self.is_capturing else None):  # so that only other draws move the generator
            yield

    def replay(self, tape, seeds=None):
        self.lead.replay(tape, seeds and [*seeds.values()][-1])


def simulate_graphs(setattr=setattr):
    """CUDA graphs on any device, with one bucket per weight."""
    for module in (cache, recording, decoder):
        setattr(module, "ReplicaStream", SimulatedStream)
    for module in (_torch, _torch.cuda_graphs):
        setattr(module, "storage_at", storage_at)
    setattr(recording, "JointStream", SimulatedJointStream)
    setattr(recording, "can_span", lambda devices: True)
    setattr(recording, "TransferStreams", SimulatedTransferStreams)
    change_costs(setattr, smallest_bucket_bytes=1)
