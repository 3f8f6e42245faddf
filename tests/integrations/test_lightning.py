"""Lightning's ``Trainer`` with `FxdpStrategy`, beside the same on one device."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxdp
from tests.integrations.support import assert_needs_no_fxdp, assert_same_updates, overlapping, shared_by, weights
from tests.support import ROOT
from tests.support.parity import assert_same

lightning = pytest.importorskip("lightning.pytorch")

from fxdp.integrations.lightning import FxdpStrategy  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::fxdp.FxdpWarning")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head, self.losses = nn.Linear(8, 3), []

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loader():
    torch.manual_seed(1)
    labels = torch.randint(3, (19,)).index_fill(0, torch.tensor([0, 1, 2, 9]), -100)
    return DataLoader(TensorDataset(torch.randn(19, 4), labels), batch_size=7)


def trainer_on(devices, folder, strategy=None, **options):
    class Virtual(lightning.accelerators.CPUAccelerator):
        def setup_device(self, device):
            """Virtual devices need nothing."""

        @staticmethod
        def get_parallel_devices(count):
            return devices[:count]

    accelerator = Virtual() if devices[0].type == "vdev" else devices[0].type
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    alone = lightning.strategies.SingleDeviceStrategy(devices[0])
    strategy = (strategy or FxdpStrategy()) if len(devices) > 1 else alone
    return lightning.Trainer(
        accelerator=accelerator, strategy=strategy, devices=len(devices), default_root_dir=folder, **quiet, **options
    )


@pytest.mark.gpu
def test_fit_validate_predict_and_resume(visible, tmp_path):
    def run(devices, folder):
        model, first = Classifier(), trainer_on(devices, folder, max_epochs=1, accumulate_grad_batches=2)
        with shared_by(devices, lambda: first.strategy.report) if len(devices) > 1 else torch.enable_grad():
            first.fit(model, loader(), loader())
        second = trainer_on(devices, folder, max_epochs=2)
        second.fit(model, loader(), ckpt_path=first.checkpoint_callback.best_model_path)
        scores = second.validate(model, loader(), verbose=False)[0]["val_loss"]
        with shared_by(devices, lambda: second.strategy.report) if len(devices) > 1 else torch.enable_grad():
            predictions = second.predict(model, loader())
        return model, [*model.losses, scores], predictions, second.checkpoint_callback.best_model_path

    plain, expected, expected_predictions, _ = run(visible[:1], tmp_path / "plain")
    model, losses, predictions, checkpoint = run(visible, tmp_path / "ours")
    assert len(losses) == 7 and losses == pytest.approx(expected, rel=1e-4)
    assert_same(predictions, expected_predictions)
    assert_same_updates(weights(model), weights(plain), weights(Classifier()))
    assert model.device.type == "cpu" and vars(model).keys() == vars(plain).keys()
    assert_needs_no_fxdp(tmp_path / "ours")
    assert_same(weights(Classifier.load_from_checkpoint(checkpoint, map_location="cpu")), weights(model), 0)


class Deep(lightning.LightningModule):
    """It has a metric, uses ``self.device``, and has an optimizer whose state exists before the first step."""

    def __init__(self, devices=()):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.losses = nn.Linear(4, 16), nn.Linear(16, 4), []
        self.mean = pytest.importorskip("torchmetrics").MeanMetric()
        self.is_by_hand = bool(devices)
        for layer, device in zip((self.first, self.second), devices, strict=False):
            layer.to(device)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return (
            self.second(hidden.to(self.second.weight.device)).to(x.device) if self.is_by_hand else self.second(hidden)
        )

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]) + torch.arange(4, device=self.device), batch[1])
        self.log("mean", self.mean(loss.detach()))
        self.losses.append(loss.item())
        self.seen = {weight.device for weight in self.parameters()}
        assert all(state["sum"].device == weight.device for weight, state in self.optimizers().state.items())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), 0.1, initial_accumulator_value=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("is_by_hand", [False, True], ids=["placed", "by hand"])
def test_a_pipeline_trains_and_resumes(visible, tmp_path, is_by_hand):
    def trainer(devices, epochs):
        strategy = FxdpStrategy(pipeline="auto" if is_by_hand else True, microbatches=3)
        return trainer_on(devices, tmp_path / str(len(devices)), strategy, max_epochs=epochs, gradient_clip_val=0.3)

    trainer(visible[:1], 2).fit(plain := Deep(), loader())
    first, second = trainer(visible, 1), trainer(visible, 2)
    model, resumed = (Deep(visible if is_by_hand else ()) for _ in range(2))
    with overlapping(visible, lambda: first.strategy.report):
        first.fit(model, loader())
    with overlapping(visible, lambda: second.strategy.report):
        second.fit(resumed, loader(), ckpt_path=first.checkpoint_callback.best_model_path)
    assert model.losses + resumed.losses == pytest.approx(plain.losses, rel=1e-4)
    assert model.seen == resumed.seen == set(visible)
    assert_same_updates(weights(resumed), weights(plain), weights(Deep()))
    assert {weight.device for weight in resumed.parameters()} == (set(visible) if is_by_hand else {torch.device("cpu")})
    assert_needs_no_fxdp(tmp_path / "2")
    loaded = Deep.load_from_checkpoint(second.checkpoint_callback.best_model_path, map_location="cpu")
    assert_same(weights(loaded), weights(resumed), 0)


@pytest.mark.gpu
def test_mixed_precision_in_a_notebook(request, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    devices = request.getfixturevalue("visible") if torch.cuda.is_available() else [torch.device("cpu")] * 2
    found = []
    for own in (devices[:1], devices):
        trainer = trainer_on(own, tmp_path, max_epochs=1, precision="bf16-mixed", enable_checkpointing=False)
        trainer.fit(model := Classifier(), loader())
        found.append(model.losses)
    assert found[1] == pytest.approx(found[0], rel=2e-2)
    assert (trainer.strategy.report.form, trainer.strategy.report.spread) == ("islands", 1)


def test_a_net_from_parallelize_survives_the_teardown(devices, tmp_path):
    found = []
    for wrap in (lambda body: body, lambda body: fxdp.parallelize(body, devices)):
        model = Classifier()
        model.body = wrap(model.body)
        for _ in range(2):
            trainer_on(devices[:1], tmp_path, max_epochs=1, enable_checkpointing=False).fit(model, loader())
        found.append(model.losses)
    assert found[1] == pytest.approx(found[0], rel=1e-4)


def test_it_serves_the_package_that_the_script_imported_and_loads_no_other():
    script = """
import sys, fxdp
fxdp.parallelize_, fxdp.parallel_trainer
assert not {"transformers", "lightning", "pytorch_lightning"} & set(sys.modules)
import pytorch_lightning
from fxdp.integrations.lightning import FxdpStrategy
assert issubclass(FxdpStrategy, pytorch_lightning.strategies.Strategy)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
