"""The analysis runs each kind of call once, and finds what it would find by running all."""

import itertools
from collections import defaultdict

import torch
from torch import nn

from fxdp.passes.analysis.batch_analysis import analyse_batch
from fxdp.passes.analysis.facts import Value
from fxdp.passes.analysis.repeats import Repeats
from fxdp.passes.analysis.tracing import FakeRun
from tests.support.programs import after


def stack(self, x):
    given = x
    for layer in self.layers:
        x = layer(x).relu_()
        left, right = x.chunk(2, 1)
        x = torch.cat([left * right, left.detach() * left], 1) + x.max(1, keepdim=True).values
        total, flat = given * 2, given * 3
        part, view = total[:, :2], flat.t()
    flat.unsqueeze_(0)  # these change tensors, and views of them, that no call has had to make so far
    part += right
    return view.t() + flat[0] + total + x, x.sum().item() + x.sum().item()


def findings(layers):
    """What each node was found to do, with the keys and the storages numbered in order."""
    members = {"layers": lambda _: nn.ModuleList(nn.Linear(4, 4) for _ in range(layers))}
    keys, storages = (defaultdict(itertools.count().__next__) for _ in range(2))

    def plain(item):
        if isinstance(item, Value):
            return str(vars(item.renamed(keys[item.key], storages[item.storage])))
        return list(map(plain, item)) if isinstance(item, list) else str(item)

    traces = after(analyse_batch, stack, members=members)[0].analysis.traces.values()
    ops = (([own.result], *([op.op, *op.args.values(), op.results] for op in own.ops)) for own in traces)
    return [list(map(plain, parts)) for parts in ops]


def test_more_layers_need_no_more_runs_and_the_findings_are_the_same(monkeypatch):
    runs, run = [], FakeRun._run
    monkeypatch.setattr(FakeRun, "_run", lambda *args: runs.append(1) or run(*args))
    findings(2)
    few, found = len(runs), findings(4)
    assert len(runs) == 2 * few
    monkeypatch.setattr(Repeats, "recall", lambda *_: None)
    assert findings(4) == found and len(runs) > 3 * few
