from fxdp.passes.codegen.emit import emit
from fxdp.passes.codegen.replay_key import replay_key
from tests.support.programs import NORM, after, centred, normed


def test_the_batch_size_and_the_weights_addresses_are_baked_in():
    program, _ = after(emit, centred)
    key = replay_key(program)
    assert (key.stages, key.obstacle) == (2, None)
    assert key.numbers == {program.analysis.symbols[program.batch]}
    assert key.addresses == set(program.state)


def test_a_stage_that_needs_the_host_is_ruled_out():
    key = replay_key(after(emit, lambda s, x: s.a(x)[x[:, 0] > 0])[0])
    assert key.stages == 1
    assert key.obstacle[1] == "getitem needs the host"


def test_a_collective_rules_out_every_stage():
    key = replay_key(after(emit, normed, members=NORM, sync_batchnorm=True)[0])
    assert (key.stages, key.obstacle[1]) == (0, "an exchange of statistics")
