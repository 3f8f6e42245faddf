"""A plugin that spares every test the costs of running in a large process under pytest."""

import gc
import logging

import pytest

from fxdp import in_place

# Tracing makes millions of objects, and the default of 700 would have the collector examine them again and again.
gc.set_threshold(20_000, 20, 20)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Hide what earlier files have imported and cached from the collector, so that a full collection stays quick."""
    gc.collect()
    if not in_place._MODELS.living():  # a frozen model would never be collected, and so never released
        gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """pytest has just given this logger a handler, for which torch would print every graph and guard that it makes."""
    logging.getLogger("torch.__trace").handlers.clear()


def pytest_unconfigure():
    gc.unfreeze()  # or extensions such as Triton's would report leaks at exit
