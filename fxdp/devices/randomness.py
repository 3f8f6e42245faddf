"""Random streams that differ between replicas and follow from the user's seed."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


def generator_of(device: torch.device) -> torch.Generator:
    """The generator that operators on ``device`` draw from."""
    own = getattr(torch.get_device_module(device), "default_generators", None)
    return own[device.index] if own else torch.default_generator


def _mix(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest())


def draw_seeds(home: torch.device, count: int) -> list[int]:
    """One seed per replica. It advances the first device's generator and waits for no kernel."""
    generator = generator_of(home)
    if generator is torch.default_generator:
        position = int(torch.randint(2**62, (), device="cpu"))
    else:
        position = generator.get_offset()
        generator.set_offset(position + 4)  # Philox counts in fours
    return [_mix(generator.initial_seed(), position, index) for index in range(count)]


@contextmanager
def seeded(device: torch.device, seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    generator = generator_of(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def separate_generators(devices: Sequence[torch.device]) -> None:
    """Reseed the GPUs that have the first one's seed, as after ``torch.manual_seed``, so that their dropout differs."""
    first = generator_of(devices[0])
    for device in devices[1:]:
        generator = generator_of(device)
        is_another_gpu = generator is not first and generator is not torch.default_generator
        if is_another_gpu and generator.initial_seed() == first.initial_seed():
            generator.manual_seed(_mix(first.initial_seed(), device.index))
