"""Operations whose shapes look per-sample but which are not, and the other way round."""

import pytest
import torch
import torch.nn.functional as F

import fxdp
from tests.support.parity import assert_trains_like_one_device, model_of


def rows_of(h):
    return torch.arange(len(h), device=h.device)


def write_through_a_view(h):
    h = h.clone()
    h[:, :2].sub_(h.mean(0)[:2])
    h[0] = 1
    return h


def write_to_a_copy(h):
    h.T.contiguous().mul_(2)  # on a shard of one row, this would be no copy
    return h


def attend_across_the_batch(h):
    return F.scaled_dot_product_attention(h[None], h[None], h[None])[0]


MIXING = {
    "softmax": lambda h: h.softmax(0),
    "negative dim": lambda h: h.cumsum(-2),
    "sort": lambda h: h.sort(0).values,
    "flip and roll": lambda h: h.flip(0) + h.roll(1, 0),
    "index by data": lambda h: h[h[:, 0].argsort()],
    "shifted rows": lambda h: torch.cat([h[1:], h[:1]]),
    "attention": attend_across_the_batch,
    "reshape across rows": lambda h: h.view(4, -1).T,
    "write through a view": write_through_a_view,
}
SPREAD = {
    "batch size as a number": lambda h: h / h.shape[0] * len(h) ** 0.5,
    "row number as a value": lambda h: h + rows_of(h)[:, None],
    "row number as an index": lambda h: h * h[rows_of(h), h.argmax(1)][:, None],
    "centred": lambda h: (h - h.mean(0)) / h.std(0).add(1),
    "tied maxima": lambda h: h * h.clamp(max=0.1).amax(0) + h.max(0).indices,
    "merged behind another axis": lambda h: h.T.reshape(-1).tanh().view(4, -1).T,
    "concatenated and chunked": lambda h: torch.mul(*torch.cat([h, h.exp()]).tanh().chunk(2)),
    "squeeze": lambda h: h[:, None].squeeze().softmax(1),
    "write to a copy": write_to_a_copy,
    "filled factory": lambda h: h.new_zeros(len(h), 4).index_add_(1, h.new_ones(4).long(), h),
}


@pytest.mark.filterwarnings("ignore:fxdp can spread only")
@pytest.mark.parametrize("name", [*MIXING, *SPREAD])
def test_between_two_layers(devices, name):
    middle = (MIXING | SPREAD)[name]
    net = assert_trains_like_one_device(
        model_of(lambda s, x: s.b(middle(s.a(x)))), devices, rows=(7, 3, 4, 7), spread=name != "attention"
    )
    report = fxdp.report(net)
    assert any("may mix" in row.found for row in report.rows) == (name in MIXING)
    assert report.spread == 1 or name == "attention"


def test_buffer_updated_from_the_batch(devices):
    def forward(self, x):
        hidden = self.a(x)
        self.centre.lerp_(hidden.detach().mean(0), 0.5)
        return self.b(hidden - self.centre)

    def build(device):
        model = model_of(forward)(device)
        model.register_buffer("centre", torch.zeros(4, device=device))
        return model

    assert_trains_like_one_device(build, devices)


def test_write_to_the_callers_input(devices):
    call = lambda net, model, x: (net(x), x)  # noqa: E731
    assert_trains_like_one_device(model_of(lambda s, x: s.a(x.mul_(2))), devices, call=call)


@torch.library.custom_op("fxdp_tests::subtract_first_row", mutates_args=())
def subtract_first_row(x: torch.Tensor) -> torch.Tensor:
    return x - x[:1]


subtract_first_row.register_fake(torch.empty_like)


def test_an_unknown_operator_is_taken_to_mix(devices):
    assert_trains_like_one_device(model_of(lambda s, x: s.a(subtract_first_row(x))), devices)
