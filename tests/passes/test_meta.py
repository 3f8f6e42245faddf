import re

from torch import fx

from fxdp.passes.meta import Block, Meta
from tests.support import ROOT


def test_meta_reads_and_writes_the_nodes_own_table():
    node = fx.Graph().placeholder("x")
    assert Meta(node).block is None
    Meta(node).block = Block(0, is_reentrant=False)
    assert node.meta == {"block": Block(0, is_reentrant=False)}


def test_no_pass_uses_a_key_that_is_not_declared():
    source = "".join(path.read_text() for path in (ROOT / "passes").rglob("*.py") if path.name != "meta.py")
    assert set(re.findall(r'\.meta\b(?:\["|\.get\(")?(\w*)', source.replace("passes.meta", ""))) == {"example_value"}
