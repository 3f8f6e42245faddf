"""Random tensor programs give what they give on one device.

``FXDP_PROGRAMS=5000`` sets their number and ``FXDP_SEED`` picks others; ``pytest -s`` shows the counts.
"""

import functools
import os
from collections import Counter
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from torch import nn

import fxdp
from fxdp import virtual
from fxdp.errors import CaptureError
from fxdp.forms.pipeline import choice
from fxdp.runtime.lazy.tensor import split_axis
from tests.support.costs import change_costs
from tests.support.parity import assert_same, tensors_in
from tests.support.random_programs import (
    TOLERANCE,
    MovingProgram,
    Program,
    TreeProgram,
    programs,
    random_places,
    tree_programs,
)

PROGRAMS = int(os.environ.get("FXDP_PROGRAMS", 36))
SEED = int(os.environ.get("FXDP_SEED", 0))


def compare(program, devices, repeats=1):
    """Raises if ``program`` differs from one device; else says how it ran."""
    model, twin = program.build(devices[0]), program.build(devices[0])
    capture = "auto" if isinstance(program, TreeProgram) else "graph"
    net = fxdp.parallelize(model, devices[: len(program.shares)], shares=program.shares, capture=capture)
    for rows in (rows for rows in program.rows for _ in range(repeats)):
        expected = program.observe(twin, twin, rows)
        virtual.products.clear()
        try:
            actual = program.observe(net, model, rows)
        except CaptureError:
            return "refused"
        assert_same(actual, expected, TOLERANCE, f"{rows} rows")
    if fxdp.report(net).graph_replays:
        return "replayed"
    if not virtual.products[devices[1].index]:
        return "not spread"
    return "fully spread" if fxdp.report(net).spread == 1 else "partly spread"


def compare_as_script(program, devices):
    """Like `compare`, but the program is the user's script, and its inputs are the lazy results of a net."""
    model, twin = program.build(devices[0]), program.build(devices[0])
    net = fxdp.parallelize(Copy(), devices[: len(program.shares)], shares=program.shares)
    stays = False

    def after(first, script):
        def call(*inputs):
            nonlocal stays
            results = script(*(given := first(*inputs)))
            stays |= any(split_axis(value) is not None for value in results)
            return results, given

        return call

    for rows in program.rows:
        expected = program.observe(after(Copy(), twin), twin, rows)
        assert_same(program.observe(after(net, model), model, rows), expected, TOLERANCE, f"{rows} rows")
    return "in shards" if stays else "gathered"


def compare_as_pipeline(program, devices):
    """Like `compare`, with the layers on random devices. fxdp moves the values, unless the program does so itself."""

    def place(model):
        for module, device in random_places(model, devices, program.seed):
            module._apply(lambda tensor, device=device: tensor.to(device), recurse=False)
        return model

    def observe(call, model, rows):
        found = program.observe(call, model, rows, devices[0])
        unused = [name for name, grad in found["gradients"].items() if grad is None]
        return unused, [(tensor.detach().cpu(), tensor.requires_grad) for tensor in tensors_in(found)]

    model, twin = program.build(devices[0]), program.build(devices[0])
    if is_by_hand := isinstance(program, MovingProgram):
        place(model), place(twin)  # a write to a moved value does not reach the original, with fxdp or without
    with mock.patch.object(choice, "place", lambda _: place(model)):
        net = fxdp.parallelize(model, devices, pipeline=not is_by_hand or "auto", microbatches=len(program.shares))
    for rows in program.rows:
        assert_same(observe(net, model, rows), observe(twin, twin, rows), TOLERANCE, f"{rows} rows")
    return fxdp.report(net).form


class Copy(nn.Module):
    def forward(self, *inputs):
        return [value * 1 for value in inputs]


def shrink(program, devices, fault, compare):
    """Drop lines and results for as long as the same type of fault remains."""
    for simpler in program.simpler():
        try:
            if simpler.is_well_defined():
                compare(simpler, devices)
        except Exception as error:
            if type(error) is fault:
                return shrink(simpler, devices, fault, compare)
    return program


def outcomes_of(strategy, devices, compare=compare, count=PROGRAMS):
    outcomes = Counter()

    @seed(SEED)
    @settings(
        max_examples=count,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def check(program):
        try:
            outcomes[compare(program, devices)] += 1
        except Exception as error:
            error.add_note(f"The shortest program that fails:{shrink(program, devices, type(error), compare)!r}")
            raise

    check()
    print(dict(outcomes))
    assert outcomes.total() >= 0.95 * count
    return outcomes


@pytest.mark.filterwarnings("ignore")
def test_random_programs_match_one_device(devices):
    outcomes = outcomes_of(programs(), devices)
    assert outcomes["refused"] <= 0.3 * PROGRAMS, outcomes
    assert outcomes["fully spread"] >= 0.35 * PROGRAMS, outcomes


@pytest.mark.filterwarnings("ignore")
def test_random_programs_under_cuda_graphs(devices, monkeypatch, simulated_graphs):
    change_costs(monkeypatch.setattr, stages_per_region=2)
    outcomes = outcomes_of(programs(), devices, functools.partial(compare, repeats=3))
    assert outcomes["replayed"] >= 0.35 * PROGRAMS, outcomes


@pytest.mark.filterwarnings("ignore")
def test_random_trees_of_modules_with_an_uncapturable_line_match_one_device(devices):
    outcomes = outcomes_of(tree_programs(), devices)
    assert outcomes["fully spread"] + outcomes["partly spread"] >= 0.9 * PROGRAMS, outcomes


@pytest.mark.filterwarnings("ignore")
def test_random_trees_of_modules_with_lazy_tensors_between_their_islands(devices, all_lazy):
    outcomes = outcomes_of(tree_programs(), devices)
    assert outcomes["fully spread"] + outcomes["partly spread"] >= 0.9 * PROGRAMS, outcomes


@pytest.mark.filterwarnings("ignore")
def test_random_scripts_on_lazy_tensors_match_one_device(devices, all_lazy):
    outcomes = outcomes_of(programs(), devices, compare_as_script)
    assert outcomes["in shards"] >= 0.3 * PROGRAMS, outcomes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Program, MovingProgram, TreeProgram])
def test_random_programs_with_their_layers_on_random_devices(devices, kind):
    strategy = programs(layers=8).map(lambda program: kind(**vars(program)))
    outcomes = outcomes_of(strategy, devices, compare_as_pipeline, PROGRAMS // 6)
    assert kind is TreeProgram or outcomes["pipeline"] >= 0.2 * outcomes.total(), outcomes
