import pytest
import torch
from torch import nn

from fxdp.errors import CaptureError
from fxdp.passes.rewrite.assertions import find_assertions, raise_on_the_host
from tests.support.parity import asserting
from tests.support.programs import after, marked, node_named

MEMBERS = {"first": lambda _: nn.Identity(), "second": lambda _: nn.Tanh()}


def test_an_assertion_is_marked():
    program, rows = after(find_assertions, asserting, torch.ones(6, 4), members=MEMBERS)
    assert marked(program.graph, "assertion") == ["_assert_async"]
    assert [row.found for row in rows] == ["assert on a tensor"]


def test_an_assertion_about_one_shard_is_refused():
    with pytest.raises(CaptureError, match="asserts something of a tensor"):
        after(find_assertions, asserting, torch.ones(6, 4), members=MEMBERS, per_shard=True)


def test_it_raises_on_the_host_with_the_users_message_and_line():
    program, _ = after(raise_on_the_host, asserting, torch.ones(6, 4), members=MEMBERS)
    _, message, line = node_named(program.graph, "require").args
    assert message == "negative"
    assert line.startswith("parity.py:")
