"""Libraries that need only `parallelize_`, each beside the same script on one device."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxdp
from tests.integrations import support
from tests.integrations.support import assert_needs_no_fxdp, assert_same_updates, shared_by, weights
from tests.support.parity import assert_same, moved


def assert_runs_alike(build, script, devices, tolerance=1e-3):
    """``script(model, sharing)`` trains, and returns what to compare. It enters ``sharing()`` for each stage."""
    found = []
    for is_parallel in (False, True):
        torch.manual_seed(0)
        model = build().to(devices[0])
        start = weights(model)
        sharing = (lambda model=model: shared_by(devices, model)) if is_parallel else nullcontext
        found.append((script(fxdp.parallelize_(model, devices) if is_parallel else model, sharing), weights(model)))
    assert_same(found[1][0], found[0][0], tolerance)
    assert_same_updates(found[1][1], found[0][1], start, tolerance)
    return model


def descend(model, loss, rate=0.01):
    loss.backward()
    torch.optim.SGD(model.parameters(), rate).step()
    model.zero_grad()
    return loss.detach()


def assert_pickles_without_fxdp(model, folder):
    torch.save(model, folder / "model.pt")
    assert_needs_no_fxdp(folder)
    assert_same(weights(torch.load(folder / "model.pt", "cpu", weights_only=False)), weights(model), 0)


@pytest.mark.gpu
def test_accelerate(visible, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def script(model, sharing):
        accelerator, losses = accelerate.Accelerator(gradient_accumulation_steps=2), []
        labels = torch.randint(3, (19,)).index_fill(0, torch.tensor([0, 1, 9]), -100)
        loader = DataLoader(TensorDataset(torch.randn(19, 4), labels), batch_size=7)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        for x, y in loader:
            with sharing(), accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
        accelerator.save_model(model, tmp_path, safe_serialization=False)
        with sharing(), torch.no_grad():
            return losses, model.eval()(x)

    model = assert_runs_alike(
        lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)), script, visible
    )
    assert_pickles_without_fxdp(model, tmp_path)


def test_a_diffusers_unet_with_its_average_and_its_pipeline(devices, tmp_path):
    diffusers, devices = pytest.importorskip("diffusers"), devices[:2]
    from diffusers.training_utils import EMAModel

    def script(unet, sharing):
        scheduler, average, losses = diffusers.DDPMScheduler(10), EMAModel(unet.parameters(), min_decay=0.5), []
        for rows in (7, 5):
            images, noise, steps = moved((*torch.randn(2, rows, 3, 4, 4), torch.randint(10, (rows,))), devices[0])
            with sharing():
                loss = F.mse_loss(unet(scheduler.add_noise(images, noise, steps), steps).sample, noise)
                losses.append(descend(unet, loss))
            average.step(unet.parameters())
        average.copy_to(unet.parameters())
        pipeline = diffusers.DDPMPipeline(unet, scheduler)
        pipeline.set_progress_bar_config(disable=True)
        with sharing():
            samples = pipeline(5, torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images
        pipeline.save_pretrained(tmp_path)
        return losses, torch.from_numpy(samples)

    unet = assert_runs_alike(support.unet, script, devices)
    assert_needs_no_fxdp(tmp_path)
    assert_same(weights(diffusers.DDPMPipeline.from_pretrained(tmp_path).unet), weights(unet), 0)


@pytest.mark.gpu
def test_sentence_transformers_trains_with_the_whole_batch_as_negatives_and_encodes(visible, tmp_path):
    library, datasets = pytest.importorskip("sentence_transformers"), pytest.importorskip("datasets")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    data = datasets.Dataset.from_dict({"anchor": support.sentences(11), "positive": support.sentences(11, 1)})

    def trainer(kind, rows):
        model = support.sentence_encoder(tmp_path / "source", visible[0])
        args = support.arguments(library.SentenceTransformerTrainingArguments, tmp_path / "out", rows, rows == 6)
        return kind(model, args, data, data, MultipleNegativesRankingLoss(model))

    plain = trainer(library.SentenceTransformerTrainer, 6)
    ours = trainer(fxdp.parallel_trainer(library.SentenceTransformerTrainer, visible), 3)
    support.assert_train_alike(ours, plain, visible)
    texts = support.sentences(7, 2)
    with shared_by(visible, ours.model):
        embeddings = ours.model.encode(texts)
    assert embeddings == pytest.approx(plain.model.encode(texts), abs=1e-3)
    ours.save_model()
    assert_needs_no_fxdp(tmp_path / "out")
    loaded = library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert embeddings == pytest.approx(loaded.encode(texts), abs=1e-4)


def test_a_torchvision_detector(devices, tmp_path):
    detection, devices = pytest.importorskip("torchvision.models.detection"), devices[:2]

    def build():
        backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.BatchNorm2d(8), nn.ReLU())
        backbone.out_channels = 8
        anchors = detection.anchor_utils.AnchorGenerator(((12,),), ((1.0,),))
        head = detection.retinanet.RetinaNetHead(8, 1, 3)
        head.classification_head.conv = head.regression_head.conv = nn.Identity()
        sizes = {"min_size": 32, "max_size": 32, "score_thresh": 0.0, "detections_per_img": 2}
        return detection.RetinaNet(backbone, 3, anchor_generator=anchors, head=head, **sizes)

    def script(model, sharing):
        images = moved([torch.rand(3, 32, 24 + 2 * number) for number in range(5)], devices[0])
        boxes = torch.tensor([[2.0, 2, 14, 14], [8, 10, 20, 22]])
        targets = [{"boxes": boxes[: n % 3], "labels": torch.tensor([1, 2])[: n % 3]} for n in range(5)]
        with sharing():
            loss = descend(model, sum(model(images, moved(targets, devices[0])).values()))
        with sharing(), torch.no_grad():
            return loss, model.eval()(images)

    assert_pickles_without_fxdp(assert_runs_alike(build, script, devices), tmp_path)


def test_a_graph_network(devices, tmp_path):
    try:
        from torch_geometric.data import Batch, Data
        from torch_geometric.nn import GraphSAGE, global_mean_pool
    except (ImportError, AttributeError) as error:
        pytest.skip(f"PyTorch Geometric does not import on this torch: {error}")

    def script(model, sharing):
        graphs = [Data(torch.randn(nodes, 4), torch.randint(nodes, (2, 2 * nodes))) for nodes in (3, 8, 5, 4, 9)]
        batch = Batch.from_data_list(graphs).to(devices[0])
        labels = torch.tensor([0, -100, 2, 1, -100]).to(devices[0])
        with sharing():
            loss = descend(
                model, F.cross_entropy(global_mean_pool(model(batch.x, batch.edge_index), batch.batch), labels)
            )
        with sharing(), torch.no_grad():
            return loss, model.eval()(batch.x, batch.edge_index)

    model = assert_runs_alike(lambda: GraphSAGE(4, 8, 2, 3, norm="batch_norm"), script, devices)
    assert_pickles_without_fxdp(model, tmp_path)


def test_generate_with_padded_prompts_and_a_cache(devices):
    tokens = torch.randint(3, len(support.WORDS), (5, 4))
    mask = (torch.arange(4) >= torch.tensor([[0], [2], [1], [0], [3]])).long()
    inputs = moved({"input_ids": tokens * mask, "attention_mask": mask, "max_new_tokens": 3}, devices[0])
    model = support.llama().eval().to(devices[0])
    expected = model.generate(**inputs)
    with shared_by(devices[:2]):
        assert_same(fxdp.parallelize_(model, devices[:2]).generate(**inputs), expected, 0)
