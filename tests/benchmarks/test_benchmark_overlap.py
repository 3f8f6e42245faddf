"""The overlap of transfers and kernels, read from a made-up trace."""

import json

import pytest

from benchmarks import overlap, timeline


def event(category, name, start, end, thread=1, correlation=None):
    args = {"correlation": correlation}
    return {"cat": category, "name": name, "ts": start, "dur": end - start, "pid": 1, "tid": thread, "args": args}


TRACE = [
    {"ph": "M", "name": "process_name"},
    event("user_annotation", "fxdp::send_weights", 0, 10),
    event("gpu_user_annotation", "fxdp::send_weights", 0, 1000),
    event("cuda_runtime", "cudaMemcpyAsync", 1, 2, correlation=1),
    event("cuda_runtime", "cudaLaunchKernel", 3, 4, correlation=2),
    event("cuda_runtime", "cudaLaunchKernel", 5, 6, thread=2, correlation=3),  # another thread
    event("cuda_runtime", "cudaGraphLaunch", 11, 12, correlation=4),
    event("cuda_runtime", "cudaLaunchKernel", 13, 14, correlation=5),  # after the range
    event("gpu_memcpy", "Memcpy DtoD", 100, 120, correlation=1),
    event("kernel", "copy", 110, 140, correlation=2),
    event("kernel", "stranger", 90, 200, correlation=3),
    event("kernel", "gemm", 125, 130, correlation=4),
    event("kernel", "gelu", 135, 160, correlation=4),
    event("kernel", "optimizer", 100, 400, correlation=5),
    event("cuda_runtime", "cudaGraphLaunch", 20, 21, thread=2, correlation=6),
    event("user_annotation", "fxdp::sum_gradients", 22, 30, thread=2),
    event("cuda_driver", "cuLaunchKernel", 23, 24, thread=2, correlation=7),
    event("kernel", "gemm", 300, 315, correlation=6),
    event("kernel", "add", 300, 320, correlation=7),
]


def test_time_that_is_covered_twice_counts_once():
    assert timeline.union([(5, 6), (0, 4), (1, 2), (4, 4.5)]) == [(0, 4.5), (5, 6)]
    assert timeline.shared([(0, 4), (1, 5)], [(3, 9), (4, 6)]) == 2
    assert timeline.shared([(0, 1)], [(1, 2)]) == timeline.shared([(0, 1)], []) == 0


def test_transfers_are_those_launched_inside_a_range_on_its_thread():
    assert timeline.overlaps(TRACE) == {"forward": (2, 40, 10), "backward": (1, 20, 15)}


def test_a_saved_trace_is_read_without_a_gpu(tmp_path, capsys):
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": TRACE}))
    assert overlap.main(["--read", str(tmp_path / "trace.json")]) == 0
    forward, backward = capsys.readouterr().out.splitlines()[2:]
    assert "25%" in forward and "75%" in backward


@pytest.mark.parametrize(
    ("missing", "message"), [("cudaGraphLaunch", "no kernel"), ("fxdp::sum_gradients", "0 ranges")]
)
def test_a_trace_that_lacks_either_side_gives_no_figure(missing, message):
    with pytest.raises(ValueError, match=message):
        timeline.overlaps([found for found in TRACE if found["name"] != missing])
