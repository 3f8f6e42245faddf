"""Which models are pipelined, and where fxdp puts their layers."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp.forms.pipeline import placement

LAYER_BYTES = 4 * (16 * 16 + 16)


def stack(depth=6):
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)))


def places(model):
    return [layer.weight.device.index for layer in model]


@pytest.fixture
def limit_memory(monkeypatch):
    """Gives each device, by its index, room for so many layers."""

    def limit(*layers):
        monkeypatch.setattr(placement, "room_on", room := lambda device, model: layers[device.index] * LAYER_BYTES)
        monkeypatch.setattr("fxdp.forms.pipeline.choice.room_on", room)

    return limit


def test_the_layers_follow_the_shares(devices):
    assert places(fxdp.parallelize(stack(), devices, pipeline=True).module) == [0, 0, 1, 1, 2, 2]
    assert places(fxdp.parallelize(stack(), devices, pipeline=True, shares=[1, 1, 4]).module) == [0, 1, 2, 2, 2, 2]


def test_a_device_with_little_memory_gets_fewer_layers(devices, limit_memory):
    limit_memory(4, 40, 40)  # a layer in training needs four times its size
    assert places(fxdp.parallelize(stack(7), devices, pipeline=True).module) == [0, 1, 1, 1, 2, 2, 2]


def test_layers_with_a_tied_weight_stay_together(devices):
    model = stack(7)
    model[6].weight = model[0].weight
    fxdp.parallelize(model, devices, pipeline=True)
    assert model[6].weight is model[0].weight
    assert model[6].bias.device == devices[0] and set(places(model)) == {0, 1, 2}


def test_an_encoder_and_a_decoder_that_share_an_embedding_are_divided(devices):
    table = nn.Embedding(4, 4)
    model = nn.ModuleDict({name: nn.Module() for name in ("encoder", "decoder")})
    for half in model.values():
        half.table, half.layers = table, stack(2)
    fxdp.parallelize(model, devices[:2], pipeline=True)
    assert [places(half.layers) for half in model.values()] == [[0, 0], [1, 1]]


def test_a_result_that_the_model_writes_into_its_argument_reaches_the_first_device(devices):
    class Encoder(nn.Sequential):
        def forward(self, features):
            features["embedding"] = super().forward(features["x"])
            return features

    model = Encoder(*stack(3))
    features = {"x": torch.randn(6, model[0].in_features)}
    expected = model(dict(features))["embedding"]
    fxdp.parallelize_(model, devices, pipeline=True)
    features["x"] = features["x"].to(devices[0])
    assert model(features) is features and features["embedding"].device == devices[0]
    torch.testing.assert_close(features["embedding"].cpu(), expected)
    features["embedding"].sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_model_is_placed_unasked_only_if_its_weights_do_not_fit_the_first_device(devices, limit_memory):
    limit_memory(6, 6, 6)
    assert places(fxdp.parallelize(stack(6), devices).module) == [0] * 6
    assert places(fxdp.parallelize(stack(9), devices).module) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_one_warning_names_the_option_if_training_will_not_fit(devices, limit_memory, recwarn):
    limit_memory(12, 12, 12)
    net = fxdp.parallelize(stack(), devices)
    with torch.no_grad():
        net(torch.randn(6, 16))
    assert not recwarn
    for _ in range(2):
        net(torch.randn(6, 16))
    assert ["pipeline=True" in str(warning.message) for warning in recwarn] == [True]


def test_pipeline_false_moves_a_model_to_the_first_device(devices):
    model = stack(2).to(devices[1])
    model[1].to(devices[2])
    assert places(fxdp.parallelize(model, devices).module) == [1, 2]
    assert places(fxdp.parallelize(model, devices, pipeline=False).module) == [0, 0]


def test_release_leaves_a_model_that_runs(devices, limit_memory):
    model, x = stack(), torch.randn(6, 16)
    expected = model(x)
    fxdp.release(fxdp.parallelize_(model, devices, pipeline=True))
    torch.testing.assert_close(model(x.to(devices[0])).cpu(), expected)
    limit_memory(3, 3, 3)
    fxdp.release(fxdp.parallelize_(model, devices))
    torch.testing.assert_close(model(x), expected)


def test_the_report_gives_each_devices_layers_bytes_and_work(devices):
    net = fxdp.parallelize(nn.Sequential(stack(9)), devices, pipeline=True)
    net(torch.randn(12, 16))
    rows = [row[1:] for row in fxdp.report(net).rows]
    assert fxdp.report(net).traces == 1  # since the first placement was balanced
    assert ("vdev:1", "0.3 to 0.5", "holds 3.3 kB") in rows
    assert ("vdev:1", "33% of the multiply-adds", "works on one shard at a time") in rows
    assert ("batch", "12 shards", "each device waits for about 14% of the time") in rows


@torch.library.custom_op("fxdp_tests::pipeline_scale", mutates_args=())
def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight


scaled.register_fake(lambda x, weight: torch.empty_like(x))


def test_the_report_names_work_that_it_cannot_count_and_no_replica(devices):
    class Scaled(nn.Sequential):
        def forward(self, x, gain):
            return scaled(super().forward(x * gain), self[-1].bias)

    net = fxdp.parallelize(Scaled(*stack(3)), devices, pipeline=True, in_dims={"gain": None})
    with torch.no_grad():
        net(torch.randn(6, 16), torch.randn(16))
    report = fxdp.report(net)
    assert report.uncounted == ("fxdp_tests::pipeline_scale",) and "per_sample" in report.advice
    assert report.form == "pipeline" and "replica" not in str(report) and "first device" not in str(report)


def offloaded():
    model = stack().to("vdev:0")
    model[5].to("meta")
    model.hf_device_map = {"0": 0, "5": "disk"}
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (stack, {"pipeline": "yes"}, "Choose"),
        (stack, {"microbatches": 0}, "Give a number of shards"),
        (stack, {"microbatches": 2, "pipeline": False}, "Drop one"),
        (stack, {"pipeline": True, "capture": "eager"}, "Drop that option"),
        (lambda: stack(30), {}, r"take 32\.6 kB.*8\.7 kB on vdev:2"),
        (offloaded, {}, r"keeps 1\.1 kB of its 6\.5 kB on the CPU or on disk"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(devices, limit_memory, build, options, message):
    limit_memory(8, 8, 8)
    model = build()
    before = [weight.device for weight in model.parameters()]
    with pytest.raises(fxdp.FxdpError, match=message):
        fxdp.parallelize(model, devices, **options)
    assert [weight.device for weight in model.parameters()] == before


def test_a_sparse_buffer_counts_by_its_entries_and_a_lazy_layer_as_nothing():
    model = nn.Sequential(nn.Linear(16, 16), nn.LazyLinear(3))
    model.register_buffer("edges", torch.sparse_coo_tensor([[0], [1]], [1.0], (10**5, 10**5)))
    assert placement.bytes_needed(list(placement.tensors_of(model))) == LAYER_BYTES + 4
