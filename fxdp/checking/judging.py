"""Telling a fault from rounding.

No fixed tolerance does that: a deep network with ReLUs turns the last bits of a sum into percents of a gradient. So
where the two sides are further apart than the precision explains, one device is run again with its weights nudged by
a little more than rounding, which shows how far rounding moves each tensor.
"""

import functools
import math
import statistics

import torch
from torch import nn

from fxdp.checking.result import DIFFERS, NOT_COMPARED, SAME, Comparison
from fxdp.checking.steps import ABSENT, TOLERANCES, Key, Values, errors, is_inexact, magnitude, mismatch
from fxdp.checking.trial import Run, Trial
from fxdp.devices.naming import CPU

_NUDGES = {torch.float64: 1e-7, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_MARGIN = 3  # between what a nudge does and a fault
# A value that a nudge changes by this share of itself is mostly rounding, whose size depends on the order of a sum.
_MOSTLY_ROUNDING, _WIDE_MARGIN = 0.5, 30
_PLAIN_FAULT = 10  # an error this many times its limit needs no further nudges
_MOST_NUDGES = 4
_LOOSEST_MATCH = 0.1
# A gradient is judged by its mean square, since one ReLU that tips over moves a few entries a long way.
_NORMS = {"outputs": math.inf, "gradients": 2, "buffers": math.inf}


def judge(trial: Trial, actual: Run, expected: Run, hasty: bool = False) -> tuple[list[Comparison], torch.dtype]:
    """A comparison for each value, from its worst call, and the precision that they are judged by.

    ``hasty`` makes no further runs, for where a difference is known to be more than rounding.
    """
    distances, precision = errors(actual.steps, expected.steps, _by_typical_size), trial.evident_precision()
    if not hasty and max(distances.values(), default=0.0) > TOLERANCES[precision]:
        precision = trial.observed_precision()
    limits = dict.fromkeys(distances, TOLERANCES[precision])
    for attempt in range(0 if hasty else _MOST_NUDGES):
        excess = max((error / limits[key] for key, error in distances.items() if error), default=0.0)
        if excess <= 1 or (attempt and excess > _PLAIN_FAULT):
            break
        # Both ways, so that one of them tips over whichever ReLU is on the edge.
        for number, size in enumerate((_NUDGES[precision], -_NUDGES[precision]), 2 * attempt + 1):
            nudged = trial.run(seed=number, prepare=functools.partial(_nudge, size, attempt))
            shares = errors(nudged.steps, expected.steps, _by_own_size)
            for key, moved in errors(nudged.steps, expected.steps, _by_typical_size).items():
                margin = _WIDE_MARGIN if shares[key] > _MOSTLY_ROUNDING else _MARGIN
                limits[key] = max(limits.get(key, 0.0), TOLERANCES[precision] + margin * moved)
    worst: dict[tuple[str, str], Comparison] = {}
    for key, error in distances.items():
        found = _compare(key, error, limits[key], TOLERANCES[precision], actual, expected)
        worst[key[1:]] = max(worst.get(key[1:], found), found, key=_gravity)
    return list(worst.values()), precision


def _gravity(found: Comparison) -> tuple[int, float]:
    """The key by which a value's worst call is chosen. Of the calls that differ, the first tells most."""
    rank = (SAME, NOT_COMPARED, DIFFERS).index(found.verdict)
    return rank, -found.call if found.verdict == DIFFERS else found.error


def _compare(key: Key, error: float, limit: float, tolerance: float, actual: Run, expected: Run) -> Comparison:
    call, part, name = key
    ours, theirs = (getattr(run.steps[call], part).get(name, ABSENT) for run in (actual, expected))
    verdict, remark = SAME, ""
    if error > limit:
        verdict, remark = DIFFERS, mismatch(ours, theirs) or ("not finite" if error == math.inf else "")
    elif error > tolerance and expected.draws:
        verdict, remark = NOT_COMPARED, "depends on random numbers"
    elif error > _LOOSEST_MATCH:
        verdict, remark = NOT_COMPARED, "rounding alone changes it as much"
    elif is_inexact(theirs) and theirs.numel() and theirs.isnan().all():
        verdict, remark = NOT_COMPARED, "NaN on one device too"
    return Comparison(part, name, verdict, error, limit, call + 1, remark)


def _by_own_size(part: str, expected: Values) -> tuple[float, float]:
    return 0.0, _NORMS[part]


def _by_typical_size(part: str, expected: Values) -> tuple[float, float]:
    # Some values are zero but for rounding, as the gradient of a bias before a norm is, and borrow the others' scale.
    sizes = [size for value in expected.values() if (size := magnitude(value, _NORMS[part]))]
    typical = statistics.median_high(sizes or [0.0])
    return 1e-2 * typical if part == "gradients" else 1e-3 * min(typical, 1.0), _NORMS[part]


def _nudge(size: float, seed: int, model: nn.Module) -> None:
    generator = torch.Generator().manual_seed(seed)
    for weight in filter(is_inexact, model.parameters()):
        shares = size * (2 * torch.rand(weight.shape, generator=generator, dtype=torch.float32, device=CPU) - 1)
        weight.data.copy_(weight.data + weight.data * shares.to(weight.device))
