"""The options that are likely to remove a difference, the likeliest first."""

import math
from collections.abc import Iterator

from torch import Tensor

from fxdp import tree
from fxdp.checking.layers import FaultyLayer, batch_norms
from fxdp.checking.result import Advice, Comparison
from fxdp.checking.trial import Run, Trial
from fxdp.declared.registry import declarations
from fxdp.reporting import Row

_SYNCHRONISE = Advice("sync_batchnorm", True, "BatchNorm uses each shard's own statistics")
_UNSHARD = Advice("capture", "auto", "an operation across samples sees only one shard in the replica form")


def advise(
    trial: Trial, actual: Run, expected: Run, differing: list[Comparison], culprit: FaultyLayer | None
) -> list[Advice]:
    """What to try against the ``differing`` values, given the layer at which they start."""
    assert actual.report is not None
    if _is_batchnorm(trial, culprit, differing):
        return [_SYNCHRONISE]
    if actual.report.form != "replica":
        return list(_for_graph_form(trial, actual, min(found.call for found in differing)))
    outputs = [found for found in differing if found.part == "outputs"]
    joins = list(_for_joining(trial, actual, expected, outputs)) if culprit is None else []
    return [*joins, *_for_sequence_first(trial, culprit), *_for_splitting(trial), _UNSHARD]


def _is_batchnorm(trial: Trial, culprit: FaultyLayer | None, differing: list[Comparison]) -> bool:
    norms = batch_norms(trial.model)
    if trial.syncs_batchnorm:
        return False
    if culprit is not None and culprit.layer in norms and culprit.side != "input":
        return True
    return culprit is None and any(f.part == "buffers" and f.name.rpartition(".")[0] in norms for f in differing)


def _for_graph_form(trial: Trial, actual: Run, call: int) -> Iterator[Advice]:
    """Advice for the graph form and islands, which are exact unless ``sync_batchnorm=False``."""
    if not trial.syncs_batchnorm and batch_norms(trial.model):
        yield _SYNCHRONISE
    if call > 1 and trial.options.compile:
        yield Advice("compile", False, "the first call agrees, and Inductor compiles the later ones")
    if call > 1 and actual.replays[call - 1]:
        yield Advice("cuda_graphs", False, "the first call agrees, and later ones replay CUDA graphs")
    assert actual.report is not None
    declared = {own.name for own in declarations() if not (own.replacement or own.is_traced)}
    if names := sorted(declared & {name for row in actual.report.rows for name in _names_in(row)}):
        why = f"The per_sample declaration of {' or '.join(names)} may be false: see whether that code mixes samples"
        yield Advice("", None, why)
    why = "This form should be exact, so the fault may be in fxdp or in the machine. Run `fxdp doctor`"
    yield Advice("", None, why)


def _names_in(row: Row) -> tuple[str, str]:
    """The name of the declared code that ``row`` is about, if any: in a graph, or as an island."""
    return row.found.partition(" is declared")[0].rpartition(" x ")[2], row.location


def _for_joining(trial: Trial, actual: Run, expected: Run, outputs: list[Comparison]) -> Iterator[Advice]:
    for found in outputs[:1]:
        ours, theirs = (run.steps[found.call - 1].outputs.get(found.name) for run in (actual, expected))
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)) or found.name == "loss":
            continue
        if theirs.numel() == ours.numel() == 1:
            replicas = min(len(trial.options.devices), trial.call.rows)
            if math.isclose(abs(theirs.item()), replicas * abs(ours.item()), rel_tol=0.5 / replicas):
                spec = tree.nest(expected.paths.get(found.name, ())[1:], "sum")
                yield Advice("out_dims", spec, f"{found.name} is averaged over the shards, but looks like a sum")
            yield Advice("criterion", ..., f"if {found.name} is a loss, it is exact when computed outside the model")
        elif ours.shape != theirs.shape:
            yield Advice("out_dims", ..., f'give the batch axis of {found.name}, or None, "sum" or "mean"')
        else:
            yield Advice("out_dims", ..., f"every layer agrees, so {found.name} may be joined in the wrong way")


def _for_sequence_first(trial: Trial, culprit: FaultyLayer | None) -> Iterator[Advice]:
    parents = culprit.layer.split(".") if culprit else []
    layers = [trial.model.get_submodule(".".join(parents[:depth])) for depth in range(len(parents) + 1)]
    if trial.options.dim == 0 and any(getattr(layer, "batch_first", None) is False for layer in layers):
        yield Advice("dim", 1, "the layer has batch_first=False, so the sequence may have been split, not the batch")


def _for_splitting(trial: Trial) -> Iterator[Advice]:
    call, stated = trial.call, trial.options.in_dims
    slots = [slot for slot in call.slots if slot.path[0] not in (call.target_key, *stated)]
    batch = next((slot for slot in call.slots if slot.role is not None), None)
    for slot in slots:
        if slot is batch or not isinstance(slot.value, Tensor):
            continue
        name, axes = tree.describe(slot.path), [axis for axis, size in enumerate(slot.value.shape) if size == call.rows]
        if slot.role is not None:
            yield Advice(
                "in_dims", tree.nest(slot.path, None), f"{name} is split, which is wrong if it is not per sample"
            )
        elif axes:
            yield Advice("in_dims", tree.nest(slot.path, axes[0]), f"the batch of {name} may be on axis {axes[0]}")
