from fxdp.passes.codegen.stages import schedule_stages
from tests.support.programs import after, calls, centred


def test_a_reduction_over_the_batch_ends_a_stage():
    first, second = after(schedule_stages, centred)[0].schedule.stages
    assert calls(first.nodes) == calls(first.results) == ["linear", "mean"]
    assert calls(second.nodes) == ["sub", "linear"]


def test_independent_work_joins_the_earliest_stage():
    program, _ = after(schedule_stages, lambda s, x: s.a(x).softmax(0) * x.sin())
    assert [calls(stage.nodes) for stage in program.schedule.stages] == [["linear", "sin"], ["mul"]]
