import torch

from fxdp.passes.codegen.pin_devices import pin_devices
from tests.support.programs import CPU, NORM, after, calls, node_named, normed


def test_each_copy_names_its_own_device():
    other = torch.device("meta")
    program, rows = after(pin_devices, lambda s, x: x + torch.ones(4, device=x.device), devices=(CPU, other))
    (bodies,) = program.bodies
    assert [node_named(body.graph, "ones").kwargs["device"] for body in bodies] == [CPU, other]
    assert rows[0].found == "ones on cpu"


def test_only_the_first_replica_counts_batches():
    (bodies,) = after(pin_devices, normed, members=NORM)[0].bodies
    assert ["add_" in calls(body.graph.nodes) for body in bodies] == [True, False]
