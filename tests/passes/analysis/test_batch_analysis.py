from operator import matmul

from fxdp.passes.analysis.batch_analysis import analyse_batch
from fxdp.passes.analysis.facts import Layout
from fxdp.passes.analysis.placement import Where
from tests.support.programs import NORM, after, node_named, normed


def test_each_node_is_shared_spread_reduced_or_run_once():
    def forward(self, x):
        hidden = x * self.a.bias.exp()
        return hidden.softmax(0), hidden.sum()

    program, rows = after(analyse_batch, forward)
    expected = {"exp": Where.SHARED, "mul": Where.SPREAD, "softmax": Where.ONCE, "sum": Where.REDUCED}
    assert {name: program.analysis.where(node_named(program.graph, name)) for name in expected} == expected
    assert "softmax may mix samples" in [row.found for row in rows]


def test_a_product_without_the_batch_is_shared_only_if_it_is_an_outer_one():
    def forward(self, x):
        angles = self.a.bias[:, None] @ self.b.bias[None]
        return x @ angles.mm(self.b.weight).cos()

    program, _ = after(analyse_batch, forward)
    (outer, _), inner = program.graph.find_nodes(op="call_function", target=matmul), node_named(program.graph, "mm")
    assert [program.analysis.where(node) for node in (outer, inner)] == [Where.SHARED, Where.ONCE]


def test_the_batch_axis_is_followed_through_views():
    program, _ = after(analyse_batch, lambda s, x: s.a(x).t().flatten())
    layouts = [program.analysis.placements[node_named(program.graph, name)].layouts for name in ("t", "flatten")]
    assert layouts == [(Layout(dim=1),), (Layout(dim=0, outer=4),)]


def test_the_first_replica_owns_the_buffers_of_batchnorm():
    program, _ = after(analyse_batch, normed, members=NORM)
    owned = {program.state[node] for node in program.analysis.owned}
    assert owned == {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}
    assert program.analysis.least_rows == 2
