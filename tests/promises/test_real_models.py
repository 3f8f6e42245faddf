"""Published architectures, small and with random weights, against one device."""

import pytest
import torch
from torch import nn

import fxdp
from tests.support.parity import assert_trains_like_one_device

torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def vit():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=10)
    nn.init.normal_(model.heads.head.weight)  # it starts at zero, which would hide every other gradient
    return model


VISION = {
    "resnet18": lambda: torchvision.models.resnet18(num_classes=10).eval(),
    "vit": vit,
    "timm convnext": lambda: pytest.importorskip("timm").create_model("convnext_atto", num_classes=10),
}
LANGUAGE = {
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**TEXT, intermediate_size=32, attention_probs_dropout_prob=0.0)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**TEXT, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, intermediate_size=32)),
}


def images(size):
    return lambda rows: (torch.randn(rows, 3, size, size),)


def sentences(rows):
    ids, mask = torch.randint(3, 50, (rows, 9)), torch.ones(rows, 9, dtype=torch.long)
    mask[1, 5:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[-2:] = -100  # a shard with no valid label
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("name", VISION)
def test_vision_models(devices, name):
    net = assert_trains_like_one_device(
        lambda d: VISION[name]().to(d), devices, images(32), rows=(7, 4), tolerance=1e-3
    )
    assert fxdp.report(net).spread == 1


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_pretrainedmodels_resnet_whose_methods_are_bound_to_the_instance(devices):
    pretrainedmodels = pytest.importorskip("pretrainedmodels")
    net = assert_trains_like_one_device(
        lambda device: pretrainedmodels.resnet18(pretrained=None).eval().to(device),
        devices[:2],
        images(32),
        rows=(4,),
        tolerance=1e-3,
    )
    assert fxdp.report(net).spread == 1


def test_resnet_in_training_with_synchronised_batchnorm(devices):
    def build(device):
        return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10).double().to(device)

    inputs = lambda rows: (torch.randn(rows, 3, 32, 32).double(),)  # noqa: E731
    assert_trains_like_one_device(build, devices, inputs, rows=(7, 4), sync_batchnorm=True, tolerance=1e-8)


@pytest.mark.parametrize("name", LANGUAGE)
def test_language_models_with_labels(devices, name):
    net = assert_trains_like_one_device(lambda d: without_dropout(LANGUAGE[name]()).to(d), devices, sentences)
    assert fxdp.report(net).spread > 0.99


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
def test_lstm(devices):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(20, 6), nn.Linear(10, 3)
            self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)

        def forward(self, words):
            self.lstm.flatten_parameters()
            states, (last, _) = self.lstm(self.embed(words))
            return self.head(states), last

    inputs = lambda rows: (torch.randint(20, (rows, 6)),)  # noqa: E731
    assert_trains_like_one_device(lambda device: Tagger().to(device), devices, inputs, capture="auto")


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
def test_faster_rcnn_trains_and_detects(devices):
    detection = torchvision.models.detection
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    model = detection.FasterRCNN(backbone, 3, 48, 64, rpn_anchor_generator=anchors, box_batch_size_per_image=16)
    net = fxdp.parallelize(model, devices[:2])
    pictures = [torch.rand(3, 48, 48 + 4 * index) for index in range(3)]
    targets = [{"boxes": torch.tensor([[4.0, 4, 30, 30]] * n), "labels": torch.ones(n).long()} for n in (1, 3, 2)]
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.01), []
    for _ in range(6):
        optimizer.zero_grad()
        loss = sum(net(pictures, targets).values())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert fxdp.virtual.products[1] > 0

    # Equal sizes, since each shard pads its own pictures.
    pictures = [torch.rand(3, 48, 48, device=devices[0]) for _ in range(3)]
    with torch.no_grad():
        torch.testing.assert_close(net.eval()(pictures), model(pictures), atol=1e-3, rtol=1e-3)
