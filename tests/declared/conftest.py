import pytest

from fxdp import libraries
from fxdp.declared import registry


@pytest.fixture(autouse=True)
def no_declarations_left(monkeypatch):
    libraries.load()  # or their declarations would go with those of the test
    for table in ("_by_target", "_by_callee"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
