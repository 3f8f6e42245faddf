import torch
import torch.nn.functional as F

from fxdp.passes.analysis.batch_analysis import analyse_batch
from fxdp.passes.analysis.effects import find_effects
from tests.support.programs import NORM, after, normed


def test_dropout_draws_and_leaves_nothing_to_undo():
    effects = find_effects(after(analyse_batch, lambda s, x: F.dropout(s.a(x)))[0])
    assert effects.draws
    assert not (effects.written or effects.are_late or effects.needs_rollback or effects.depends_on_split)


def test_batchnorm_writes_its_buffers_and_depends_on_the_split():
    program, _ = after(analyse_batch, normed, members=NORM)
    effects = find_effects(program)
    assert set(effects.written) == program.analysis.owned
    assert effects.needs_rollback and effects.depends_on_split
    assert not (effects.draws or effects.are_late)


def test_a_write_after_the_last_differentiable_operation_is_late():
    def forward(self, x):
        output = self.a(x)
        self.calls.add_(1)
        return output

    assert find_effects(after(analyse_batch, forward, members={"calls": lambda _: torch.zeros(1)})[0]).are_late
