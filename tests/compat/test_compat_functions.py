"""The free functions beside those of ``torch.nn.parallel``."""

import threading
from collections import OrderedDict, UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import parallel as stock
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import fxdp
from tests.support.parity import assert_same, layers, model_of

Pair = namedtuple("Pair", "left right")
IDS = [0, 1, 2]


@pytest.mark.parametrize("rows", [1, 2, 4, 7])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_scatter(devices, rows, dim):
    x = torch.randn(rows, rows, rows, requires_grad=True)
    for inputs in (x, (x, "text", 3, None, [], {}), Pair(x, [x, (x,)]), OrderedDict(a=x, b={"c": [1, 2]}), [1, 2], 5):
        assert_same(fxdp.scatter(inputs, IDS, dim), stock.scatter(inputs, IDS, dim))


def test_scatter_copies_containers_and_shares_other_objects(devices):
    shared, options = SimpleNamespace(table=torch.randn(6)), {"flag": True}
    shards = fxdp.scatter((torch.randn(6), shared, options), IDS)
    assert all(shard[1] is shared and shard[2] == options and shard[2] is not options for shard in shards)


def test_scatter_enters_what_stock_does_not(devices):
    x = torch.arange(5.0)
    shards = fxdp.scatter(UserDict(x=x, scale=torch.tensor(2.0)), IDS)
    assert [(type(s), s["x"].tolist(), s["scale"].device) for s in shards] == [
        (UserDict, chunk.tolist(), device) for chunk, device in zip(x.chunk(3), devices, strict=True)
    ]


def test_a_packed_sequence_travels_by_sequence(devices):
    sequences = [torch.randn(length, 2) for length in (2, 5, 1, 3)]
    shards = fxdp.scatter(pack_sequence(sequences, enforce_sorted=False), IDS)
    assert [int(shard.batch_sizes[0]) for shard in shards] == [2, 2]
    assert_same(unpack_sequence(fxdp.gather(shards, "cpu")), sequences)


@pytest.mark.parametrize(("target", "dim"), [(0, 0), (2, 1), (-1, 0), ("cpu", -1)])
def test_gather(devices, target, dim):
    parts = [torch.randn(2, 3, device=device, requires_grad=True) for device in devices]
    for wrap in (lambda x: x, lambda x: Pair(x, [None, (x,)]), lambda x: OrderedDict(b=x, a={"c": x})):
        outputs = list(map(wrap, parts))
        assert_same(fxdp.gather(outputs, target, dim), stock.gather(outputs, target, dim))


@pytest.mark.parametrize("gather", [fxdp.gather, stock.gather])
def test_gather_of_scalars_numbers_and_mismatches(devices, gather):
    scalars = [torch.tensor(float(device.index), device=device) for device in devices]
    with pytest.warns(UserWarning, match="vector"):
        assert gather(scalars, 0).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="not iterable"):
        gather([3, 3, 3], 0)
    with pytest.raises(ValueError, match="keys"):
        gather([{"a": scalars[0]}, {"a": scalars[1], "b": scalars[1]}], 0)


def test_gather_keeps_text_and_takes_cpu_tensors(devices):
    assert_same(fxdp.gather([("a", torch.ones(1))] * 2, 1), ("a", torch.ones(2, device=devices[1])))
    with pytest.raises(fxdp.FxdpError, match=r"output\[0\]"):
        fxdp.gather([("a",), ("b",)], 0)


@pytest.mark.parametrize("detach", [False, True])
def test_replicate(devices, detach):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(devices[0])
    x, found = torch.randn(5, 4), []
    for replicate in (fxdp.replicate, stock.replicate):
        model.zero_grad()
        model[1].reset_running_stats()
        replicas = replicate(model, IDS, detach)
        assert model not in replicas
        outputs = [
            replica(x.to(device) * (device.index + 1)) for replica, device in zip(replicas, devices, strict=True)
        ]
        if not detach:
            sum((out[0] ** 3).sum().cpu() for out in outputs).backward()
        assert replicate is stock.replicate or [out.requires_grad for out in outputs] == [not detach] * 3
        found.append(
            ([out.detach() for out in outputs], [p.grad for p in model.parameters()], model[1].running_mean.clone())
        )
    assert_same(*found)
    assert fxdp.replicate(model, []) == []


def test_replicas_have_their_parameters_and_hidden_tensors(devices):
    model = model_of(layers, masks=lambda _: [torch.ones(4, device=devices[0])])(devices[0])
    for replica, device in zip(fxdp.replicate(model, devices), devices, strict=True):
        assert [tensor.device for tensor in (*replica.parameters(), *replica.masks)] == [device] * 5


def where(*args, **kwargs):
    return torch.accelerator.current_device_index(), args, kwargs, torch.is_grad_enabled()


def test_parallel_apply(devices):
    inputs, kwargs = [(1, 2), [3], torch.ones(1, device=devices[0])], [{}, {"a": 1}, {}]
    with torch.no_grad():
        found = [
            apply([where] * 3, inputs, kwargs, [2, 1, None]) for apply in (fxdp.parallel_apply, stock.parallel_apply)
        ]
    assert_same(*found)


def test_parallel_apply_takes_any_inputs_and_honours_a_single_device(devices):
    assert fxdp.parallel_apply([where], ["text"], devices=[2]) == [(2, ("text",), {}, True)]
    assert [result[1] for result in fxdp.parallel_apply([where] * 2, [None, {"a": 1}])] == [(None,), ({"a": 1},)]
    assert torch.accelerator.current_device_index() == 0
    with pytest.raises(AssertionError, match="inputs has 1 entries for 2 modules"):
        fxdp.parallel_apply([where] * 2, [1])


def test_parallel_apply_passes_on_the_autocast_type_and_inference_mode():
    def state():
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype, torch.is_inference_mode_enabled()

    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert fxdp.parallel_apply([state] * 2, [()] * 2, devices=["cpu"] * 2) == [(torch.bfloat16, True)] * 2


def test_parallel_apply_waits_for_all_and_raises_the_first_error(devices):
    finished = []

    def work(index):
        finished.append(index)
        if index:
            raise (KeyError, IndexError)[index - 1]("culprit")

    with pytest.raises(KeyError, match="in replica 1 on vdev:1"):
        fxdp.parallel_apply([work] * 3, IDS, devices=IDS)
    assert sorted(finished) == IDS


def test_parallel_apply_keeps_its_threads_and_can_be_nested(devices):
    def idents():
        return fxdp.parallel_apply([threading.get_ident] * 2, [()] * 2, devices=[1, 0])

    assert idents() == idents()
    assert len(fxdp.parallel_apply([idents] * 2, [()] * 2, devices=[1, 0])) == 2


@pytest.mark.parametrize("ids", [None, [0, 2], [0]])
def test_data_parallel(devices, ids):
    model = model_of(lambda self, x, y=0, scale=1: layers(self, x - x.mean(0) + y) * scale)(devices[0])
    x = torch.randn(7, 4)
    for inputs, kwargs in ((x, None), ((x, x), {"scale": 2})):
        found = []
        for run in (fxdp.data_parallel, stock.data_parallel):
            out = run(model, inputs, ids, 1, 0, kwargs)
            found.append((out, torch.autograd.grad(out.square().sum(), list(model.parameters()))))
        assert_same(*found)


def test_data_parallel_needs_an_accelerator(monkeypatch):
    monkeypatch.setattr("fxdp.compat.parallel.accelerators", list)
    with pytest.raises(RuntimeError, match="no accelerator"):
        fxdp.data_parallel(nn.Linear(2, 2), torch.ones(2, 2))
