from fxdp.passes import run_passes
from fxdp.reporting import Row


def test_passes_run_in_order_and_a_repeated_row_is_counted():
    layer, model = Row("first", "layer", "a mask", "moved"), Row("second", "model", "a loss", "split")
    rows = run_passes(None, [lambda program: [layer, layer], lambda program: [model]])
    assert rows == [layer._replace(found="2 x a mask"), model]
