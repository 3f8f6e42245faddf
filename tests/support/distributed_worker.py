"""What each of the two processes of test_distributed.py does. It writes each case's verdict to a file."""

import contextlib
import copy
import datetime
import itertools
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxdp
from tests.support.parity import assert_same, gradients
from tests.support.simulated_graphs import simulate_graphs

REPLICAS, ROWS = ["cpu", "cpu"], 5
FORMS = {
    "graph": {"capture": "graph", "cuda_graphs": False},
    "replica": {"capture": "eager"},
    "replayed": {"capture": "graph"},
}
SETTINGS = {
    "plain": {},
    "static graph, bucket views": {"static_graph": True, "gradient_as_bucket_view": True},
    "unused": {"find_unused_parameters": True},
    "unused, bucket views": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
}
CASES = [f"{form}: {setting}" for form, setting in itertools.product(FORMS, SETTINGS)]


class Branches(nn.Module):
    def __init__(self, has_unused):
        super().__init__()
        self.stem, self.heads = nn.Linear(4, 6), nn.ModuleList(nn.Linear(6, 3) for _ in range(1 + 2 * has_unused))
        self.register_buffer("scale", torch.rand(6))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, second):
        self.calls += 1
        z = (self.stem(x) * self.scale).tanh()
        return self.heads[1](z) if second else self.heads[0](z)


def follows_one_device(form, setting):
    rank, has_unused = dist.get_rank(), "unused" in setting
    torch.manual_seed(0)
    twin = Branches(has_unused)
    torch.manual_seed(rank)  # DDP has to send the first process's weights and buffers
    parallel = fxdp.parallelize(Branches(has_unused), REPLICAS, criterion=nn.CrossEntropyLoss(), **FORMS[form])
    net = DistributedDataParallel(parallel, bucket_cap_mb=1e-4, **SETTINGS[setting])
    optimizer = torch.optim.SGD([*net.parameters(), *twin.parameters()], lr=0.5)
    torch.manual_seed(1)
    for step in range(4):
        optimizer.zero_grad(set_to_none=step != 2)
        for module in (twin, parallel) if rank == 0 else (twin,):
            module.scale.mul_(0.9)  # the other process must get this from DDP
        for is_last in (False, True) if step % 2 else (True,):
            x, y = torch.randn(2, ROWS, 4), torch.randint(3, (2, ROWS))
            # The second head is used by one process only, and not in every call; the third by none.
            second = [False, has_unused and step != 2 and (step == 0 or not is_last)]
            with contextlib.nullcontext() if is_last else net.no_sync():
                net(x[rank], second[rank], target=y[rank]).backward()
            outputs = torch.cat([twin(rows, choice) for rows, choice in zip(x, second, strict=True)])
            twin.calls -= 1  # two calls stood for one
            F.cross_entropy(outputs, y.flatten()).backward()
        assert_same(gradients(parallel), gradients(twin), where=f"step {step}")
        optimizer.step()
    assert_same(dict(parallel.state_dict()), dict(twin.state_dict()))
    report = fxdp.report(parallel)
    assert "replica_1" in parallel.code
    assert report.form == ("replica" if form == "replica" else "graph")
    assert report.graph_replays or form != "replayed"
    restored = fxdp.parallelize(copy.deepcopy(twin), REPLICAS)
    assert restored.load_state_dict(net.state_dict()) == ([], [])


def refuses_what_cannot_work():
    with pytest.raises(fxdp.FxdpError, match="belongs outside"):
        fxdp.parallelize(DistributedDataParallel(nn.Linear(2, 2)), REPLICAS)
    with pytest.raises(fxdp.FxdpError, match=r"0 is an nn\.SyncBatchNorm"):
        fxdp.parallelize(nn.Sequential(nn.SyncBatchNorm(2)), REPLICAS, capture="eager")(torch.randn(4, 2))


class Normalised(nn.Module):
    def __init__(self, norm, is_opened):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(4, 4), norm(4, momentum=rate)) for rate in (0.1, None))
        self.last, self.is_opened = norm(4), is_opened

    def forward(self, x):
        if self.is_opened and x.isnan().any():
            raise ValueError("NaN")
        return self.last(self.second(self.first(x).tanh()) * x)


def sync_batchnorm_covers_all_processes(is_opened):
    torch.manual_seed(0)
    twin, model = Normalised(nn.BatchNorm1d, False), Normalised(nn.SyncBatchNorm, is_opened)
    model.load_state_dict(twin.state_dict())
    with mock.patch.object(DistributedDataParallel, "_passing_sync_batchnorm_handle"):  # which refuses the CPU
        net = DistributedDataParallel(parallel := fxdp.parallelize(model, REPLICAS))
    own = [slice(0, 5), slice(5, 8)][dist.get_rank()]
    for _ in range(3):
        x, slopes = torch.randn(8, 4) + torch.arange(8)[:, None], torch.randn(8, 4)
        output, expected = net(x[own]), twin(x)
        (2 * (output * slopes[own]).sum() + (expected * slopes).sum()).backward()  # DDP averages over two processes
        assert_same(
            (output, gradients(model), model.state_dict()), (expected[own], gradients(twin), twin.state_dict()), 1e-3
        )
    assert fxdp.report(parallel).form == ("islands" if is_opened else "graph")


def sync_batchnorm_in_a_process_without_values():
    twin, model, rank = nn.BatchNorm1d(4), nn.SyncBatchNorm(4), dist.get_rank()
    net = fxdp.parallelize(model, REPLICAS)
    torch.manual_seed(0)
    for lengths in [(3, 0), (0, 3), (0, 0)]:
        parts = [torch.randn(ROWS, 4, length, requires_grad=True) for length in lengths]
        output, expected = net(parts[rank]), twin(torch.cat(parts, 2))
        grad, expected_grad = (torch.autograd.grad(result.sin().sum(), parts[rank]) for result in (output, expected))
        own = expected.split(lengths, 2)[rank]
        assert_same((output, grad, model.state_dict()), (own, expected_grad, twin.state_dict()), 1e-3)


def verdict(check, *args):
    try:
        check(*args)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "passed"


def main(folder):
    from examples import several_machines

    several_machines.main(["--init-method", (folder / "example").as_uri()])
    simulate_graphs()
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", (folder / "cases").as_uri(), datetime.timedelta(minutes=2), 2, rank)
    verdicts = {case: verdict(follows_one_device, *case.split(": ")) for case in CASES}
    verdicts |= {f"SyncBatchNorm {flag}": verdict(sync_batchnorm_covers_all_processes, flag) for flag in (False, True)}
    verdicts["SyncBatchNorm without values"] = verdict(sync_batchnorm_in_a_process_without_values)
    verdicts["refusals"] = verdict(refuses_what_cannot_work)
    (folder / f"{rank}.json").write_text(json.dumps(verdicts))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
