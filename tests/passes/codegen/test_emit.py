from fxdp.passes.codegen.emit import emit, emit_for
from tests.support.parity import layers
from tests.support.programs import after, calls, centred


def steps(module):
    return [name for name in calls(module.graph.nodes) if name not in ("getattr", "getitem")]


def test_the_program_scatters_runs_each_replica_and_gathers():
    program, _ = after(emit, layers)
    assert steps(emit_for(program, 2)) == ["scatter", "broadcast", "replica_0", "replica_1", "join", "gather"]
    assert steps(emit_for(program, 1)) == ["scatter", "broadcast", "replica_0", "join", "gather"]


def test_only_partial_results_travel_between_stages():
    found = steps(emit_for(after(emit, centred)[0], 2))
    between = found[found.index("join") + 1 : found.index("broadcast_stage_1")]
    assert between == ["gather_partials", "combine_mean", "finish", "replicate"]
