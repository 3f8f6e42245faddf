from fxdp.passes.analysis.batch_analysis import analyse_batch
from fxdp.passes.analysis.work import Work, Workload
from tests.support.parity import layers
from tests.support.programs import after


def test_work_is_counted_at_any_batch_size():
    program, _ = after(analyse_batch, layers)
    workload, per_row = Workload(program.analysis), 4 * 4 + 4 * 3
    assert workload.at({program.batch: 100}) == Work(total=100 * per_row, spread=100 * per_row)
    assert workload.operations == 3
    assert not workload.is_poorly_split


def test_a_product_of_all_samples_is_not_spread():
    program, _ = after(analyse_batch, lambda s, x: s.a(x) @ x.T)
    workload = Workload(program.analysis)
    assert workload.at({program.batch: 10}) == Work(total=10 * 16 + 10 * 10 * 4, spread=10 * 16)
    assert workload.is_poorly_split
