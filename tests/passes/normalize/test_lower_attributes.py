import torch

from fxdp.passes.normalize.lower_attributes import lower_attributes
from tests.support.programs import CPU, after


def test_a_tensor_in_a_list_joins_the_state_under_its_path():
    members = {"scales": lambda _: [torch.ones(4)]}
    program, rows = after(lower_attributes, lambda s, x: s.a(x) * s.scales[0], members=members)
    assert set(program.state.values()) == {"a.weight", "a.bias", "scales[0]"}
    assert [(row.location, row.done) for row in rows] == [("scales[0]", "made an input of every replica")]


def test_a_stored_device_is_reported():
    _, rows = after(lower_attributes, lambda s, x: s.a(x.to(s.home)), members={"home": lambda _: CPU})
    assert [(row.location, row.found) for row in rows] == [("home", "stored device cpu")]
