import torch

from fxdp.passes.codegen.emit import emit
from fxdp.passes.codegen.regions import find_regions
from tests.support.programs import NORM, after, centred, node_named, normed


def test_one_exchange_needs_no_region():
    assert find_regions(after(emit, centred)[0]).numbers == {}


def test_a_collective_puts_all_stages_in_one_region():
    program, _ = after(emit, normed, members=NORM, sync_batchnorm=True)
    numbers = find_regions(program).numbers
    assert [numbers[unit] for unit in (*program.schedule.stages, node_named(program.graph, "batch_norm"))] == [0, 0, 0]


def test_random_numbers_on_the_first_device_end_a_region():
    program, _ = after(emit, lambda s, x: centred(s, s.a(x) * torch.rand_like(x.sin().sum(0))))
    numbers = find_regions(program).numbers
    assert [numbers[stage] for stage in program.schedule.stages] == [0, 1, 1]
    assert node_named(program.graph, "rand_like") not in numbers
