"""The stand-in for CUDA graphs computes nothing in a capture, as the real ones do."""

import pytest
import torch

from tests.support.simulated_graphs import SimulatedStream

WRITES = {
    "in place": lambda x, total, places: total.add_(x[0]),
    "out": lambda x, total, places: torch.add(total, x[0], out=total),
    "two outs": lambda x, total, places: torch.max(x + total, 0, out=(total, places)),
    "a list": lambda x, total, places: torch._foreach_add_([total, places], 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_only_a_replay_writes(name):
    def state():
        return torch.arange(6.0).view(2, 3) + 1, torch.ones(3), torch.full((3,), 7)

    stream, given, expected = SimulatedStream(torch.device("cpu")), state(), state()
    tape, _ = stream.capture(lambda: WRITES[name](*given))
    for _ in range(3):
        torch.testing.assert_close(given, expected)
        stream.replay(tape)
        WRITES[name](*expected)
