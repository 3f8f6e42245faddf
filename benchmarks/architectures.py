"""The published architectures that the coverage command runs, each about as small as its constructor allows."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import transformers
from timm.models import byobnet, maxxvit, mlp_mixer
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models import detection, efficientnet, mobilenetv3, regnet, resnet, segmentation, video

ROWS = 5
CLASSES = 7
VOCABULARY = 48
WIDTH = 16
IGNORED = -100
LENGTHS = (8, 6, 3, 7, 4)  # of the rows, so that shards hold different numbers of labels

Inputs = dict[str, Any]

_RATE_NAME = re.compile(r"drop(out|_?path|_prob|_rate|_connect)|layerdrop|stochastic_depth")


@dataclass(frozen=True)
class Architecture:
    library: str
    construct: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]  # a new batch, by argument name
    dtype: torch.dtype = torch.float64

    def build(self) -> nn.Module:
        model = self.construct().train()
        _turn_dropout_off(model)
        _perturb_constant_parameters(model)
        return model


def _turn_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, ops.StochasticDepth)):
            module.p = 0.0
        for owner in (module, getattr(module, "config", module)):
            for name, value in list(vars(owner).items()):
                if isinstance(value, float) and _RATE_NAME.search(name):
                    setattr(owner, name, 0.0)


@torch.no_grad()
def _perturb_constant_parameters(model: nn.Module) -> None:
    """Add noise to constant weights: a head that starts at zero would hide the gradients of all before it."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


# --- Inputs ---


def _noise(name: str, *shape: int) -> Callable[[], Inputs]:
    return lambda: {name: torch.randn(ROWS, *shape)}


def _all_of(*parts: Callable[[], Inputs]) -> Callable[[], Inputs]:
    return lambda: {name: value for part in parts for name, value in part().items()}


def _mask(stretch: int = 1) -> Tensor:
    return (torch.arange(max(LENGTHS) * stretch) < torch.tensor(LENGTHS)[:, None] * stretch).long()


def _tokens() -> Tensor:
    return torch.randint(4, VOCABULARY - 1, _mask().shape)  # the others are special


def _text() -> Inputs:
    return {"input_ids": _tokens(), "attention_mask": _mask()}


def _token_labels() -> Inputs:
    return {"labels": _tokens().masked_fill(_mask() == 0, IGNORED)}


def _class_labels(*shape: int) -> Callable[[], Inputs]:
    return lambda: {"labels": torch.randint(CLASSES, (ROWS, *shape))}


def _answer_spans() -> Inputs:
    return {"start_positions": torch.randint(2, (ROWS,)), "end_positions": torch.randint(1, 3, (ROWS,))}


def _speech() -> Inputs:
    return {"input_values": torch.randn(_mask(40).shape), "attention_mask": _mask(40)}


def _text_about_an_image() -> Inputs:
    inputs = {**_text(), **_token_labels(), **_PIXELS()}
    inputs["input_ids"][:, 0] = VOCABULARY - 1  # where the image goes
    return inputs


def _scenes() -> Inputs:
    def objects(count: int) -> Inputs:
        corners = torch.rand(count, 2) * 24
        boxes = torch.cat([corners, corners + 16 + torch.rand(count, 2) * 20], 1)
        return {"boxes": boxes, "labels": torch.randint(1, CLASSES, (count,))}

    return {"images": list(torch.rand(ROWS, 3, 64, 64)), "targets": [objects(1 + row % 3) for row in range(ROWS)]}


_PIXELS = _noise("pixel_values", 3, 32, 32)
_LABELLED_TEXT = _all_of(_text, _token_labels)
_CLASSIFIED_TEXT = _all_of(_text, _class_labels())
_CLASSIFIED_PIXELS = _all_of(_PIXELS, _class_labels())


# --- torchvision ---


def _torchvision(
    construct: Callable[..., nn.Module], *args: Any, shape: Any = (32, 32), **options: Any
) -> Architecture:
    build = partial(construct, *args, num_classes=CLASSES, **options)
    return Architecture("torchvision", build, _noise("x", 3, *shape))


class _Stages(nn.Module):
    """A backbone for the heads that take one."""

    out_channels = 32

    def __init__(self, *names: str) -> None:
        super().__init__()
        self.stages = nn.ModuleDict(
            (name, ops.Conv2dNormActivation(self.out_channels if index else 3, self.out_channels, stride=4))
            for index, name in enumerate(names)
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = {}
        for name, stage in self.stages.items():
            features[name] = x = stage(x)
        return features


def _deeplab(num_classes: int) -> nn.Module:
    head = segmentation.deeplabv3.DeepLabHead(32, num_classes, atrous_rates=(2,))
    return segmentation.DeepLabV3(_Stages("aux", "out"), head, segmentation.fcn.FCNHead(32, num_classes))


def _lraspp(num_classes: int) -> nn.Module:
    return segmentation.LRASPP(_Stages("low", "high"), 32, 32, num_classes, inter_channels=WIDTH)


def _detector(construct: Callable[..., nn.Module], anchors_option: str, **options: Any) -> Architecture:
    def build() -> nn.Module:
        anchors = {anchors_option: detection.anchor_utils.AnchorGenerator(((16,), (32,)), ((1.0,), (1.0,)))}
        return construct(_Stages("0", "1"), CLASSES, min_size=64, max_size=64, **anchors, **options)

    return Architecture("torchvision", build, _scenes)


_MobileBlock = partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1.0)
_SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2]}
_TORCHVISION = {
    "resnet": _torchvision(models.ResNet, resnet.BasicBlock, [1, 1, 1, 1]),
    "densenet": _torchvision(models.DenseNet, 4, (2, 2), 8),
    "squeezenet": _torchvision(models.SqueezeNet, "1_1"),
    "googlenet": _torchvision(models.GoogLeNet, init_weights=False),
    "shufflenet-v2": _torchvision(models.ShuffleNetV2, [2, 1, 1], [8, 16, 16, 16, 16]),
    "mobilenet-v2": _torchvision(models.MobileNetV2, inverted_residual_setting=[[1, 8, 1, 1], [2, 8, 2, 2]]),
    "mobilenet-v3": _torchvision(
        models.MobileNetV3, [_MobileBlock(8, 3, 16, 8, True, "RE", 2), _MobileBlock(8, 5, 16, 8, True, "HS", 1)], 16
    ),
    "efficientnet-v2": _torchvision(
        models.EfficientNet,
        [efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 1), efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2)],
        0.0,
    ),
    "regnet-y": _torchvision(models.RegNet, regnet.BlockParams([1, 1], [32, 32], [8, 8], [1.0, 1.0], [2, 2], 0.25)),
    "convnext": _torchvision(
        models.ConvNeXt, [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
    ),
    "vit": _torchvision(models.VisionTransformer, 32, 8, 2, 2, WIDTH, 32),
    "swin": _torchvision(models.SwinTransformer, patch_size=[4, 4], window_size=[4, 4], **_SWIN),
    "maxvit": _torchvision(models.MaxVit, (32, 32), 8, 4, [16], [1], 8, 0.0),
    "deeplab-v3": _torchvision(_deeplab),
    "lr-aspp": _torchvision(_lraspp),
    "r(2+1)d": _torchvision(
        video.VideoResNet,
        video.resnet.BasicBlock,
        [video.resnet.Conv2Plus1D] * 4,
        [1, 1, 1, 1],
        video.resnet.R2Plus1dStem,
        shape=(4, 16, 16),
    ),
    "video-swin": _torchvision(
        video.SwinTransformer3d, patch_size=[2, 4, 4], window_size=[2, 4, 4], shape=(8, 32, 32), **_SWIN
    ),
    "mvit-v2": _torchvision(
        video.MViT,
        (32, 32),
        4,
        [video.mvit.MSBlockConfig(2, 8, 8, [3, 3, 3], [3, 3, 3], [1, s, s], [1, 2, 2]) for s in (1, 2)],
        residual_pool=True,
        residual_with_cls_embed=False,
        rel_pos_embed=True,
        proj_after_attn=True,
        shape=(4, 32, 32),
    ),
    "retinanet": _detector(detection.RetinaNet, "anchor_generator"),
    "fcos": _detector(detection.FCOS, "anchor_generator"),
}


# --- timm ---


def _timm(name: str, side: int = 32, **options: Any) -> Architecture:
    return Architecture(
        "timm", partial(timm.create_model, name, num_classes=CLASSES, **options), _noise("x", 3, side, side)
    )


def _timm_from(construct: Callable[..., nn.Module], *args: Any, side: int = 32, **options: Any) -> Architecture:
    return Architecture("timm", partial(construct, *args, num_classes=CLASSES, **options), _noise("x", 3, side, side))


def _byob(*blocks: str, img_size: int | None = None, **options: Any) -> Architecture:
    stages = tuple(byobnet.ByoBlockCfg(type=block, d=1, c=32, s=2 - index) for index, block in enumerate(blocks))
    return _timm_from(byobnet.ByobNet, byobnet.ByoModelCfg(stages, stem_chs=16, **options), img_size=img_size)


_PATCHES = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH}
_VIT = {**_PATCHES, "depth": 2, "num_heads": 2}
_ONE_BLOCK_EACH = (1, 1, 1, 1)
_NARROW = (16, 16, 32, 32)
_TIMM = {
    "resnest": _timm("resnest14d"),
    "res2net": _timm("res2net50_26w_4s", layers=_ONE_BLOCK_EACH, channels=_NARROW),
    "sk-resnet": _timm("skresnet18", layers=_ONE_BLOCK_EACH, channels=(32, 32, 32, 32)),
    "bit": _timm_from(timm.models.ResNetV2, (1, 1), (128, 128), stem_type="fixed", conv_layer=timm.layers.StdConv2d),
    "nfnet": _timm_from(timm.models.NormFreeNet, timm.models.nfnet._dm_nfnet_cfg((1, 1), (256, 256))),
    "repvgg": _byob("rep", "rep", stem_type="rep"),
    "halonet": _byob("bottle", "self_attn", self_attn_layer="halo", self_attn_kwargs={"block_size": 2, "halo_size": 1}),
    "lambda-resnet": _byob("bottle", "self_attn", self_attn_layer="lambda", self_attn_kwargs={"r": 3}),
    "convnext-v2": _timm("convnextv2_atto", depths=_ONE_BLOCK_EACH, dims=_NARROW),
    "inception-next": _timm("inception_next_atto", depths=_ONE_BLOCK_EACH, dims=_NARROW),
    "convmixer": _timm_from(timm.models.ConvMixer, WIDTH, 2, kernel_size=3, patch_size=8),
    "focalnet": _timm_from(timm.models.FocalNet, embed_dim=8, depths=(1, 1)),
    "mlp-mixer": _timm_from(timm.models.MlpMixer, num_blocks=2, **_PATCHES),
    "gmlp": _timm_from(
        timm.models.MlpMixer,
        num_blocks=2,
        mlp_ratio=2,
        block_layer=mlp_mixer.SpatialGatingBlock,
        mlp_layer=timm.layers.GatedMlp,
        **_PATCHES,
    ),
    "poolformer": _timm_from(timm.models.MetaFormer, depths=(1, 1), dims=(8, 16)),
    "sequencer": _timm_from(
        timm.models.Sequencer2d, layers=(1,), patch_sizes=(8,), embed_dims=(WIDTH,), hidden_sizes=(8,), mlp_ratios=(2,)
    ),
    "deit": _timm("deit_tiny_distilled_patch16_224", **_VIT),
    "beit": _timm("beit_base_patch16_224", **_VIT),
    "eva-02": _timm("eva02_tiny_patch14_224", **_VIT),
    "cait": _timm("cait_xxs24_224", depth_token_only=1, **_VIT),
    "xcit": _timm("xcit_nano_12_p8_224", cls_attn_layers=1, **_VIT),
    "convit": _timm("convit_tiny", local_up_to_layer=1, **{**_VIT, "num_heads": 4}),
    "swin-v2": _timm("swinv2_tiny_window8_256", img_size=32, window_size=4, **_SWIN),
    "pvt-v2": _timm("pvt_v2_b0", 64, depths=_ONE_BLOCK_EACH, embed_dims=_NARROW, num_heads=(1, 1, 2, 2)),
    "levit": _timm("levit_128s", 64, img_size=64, embed_dim=(32, 32), num_heads=(2, 2), depth=(1, 1)),
    "coatnet": _timm_from(
        maxxvit.MaxxVit, maxxvit.MaxxVitCfg((32, 32), (1, 1), ("C", "T"), stem_width=16), img_size=32
    ),
    "davit": _timm("davit_tiny", depths=(1, 1), embed_dims=(16, 32), num_heads=(2, 2), window_size=4),
    "volo": _timm_from(
        timm.models.VOLO,
        stem_hidden_dim=8,
        img_size=32,
        layers=_ONE_BLOCK_EACH,
        embed_dims=(16, 32, 32, 32),
        num_heads=(2, 2, 2, 2),
    ),
}


# --- transformers ---


def _transformers(
    name: str, inputs: Callable[[], Inputs], dtype: torch.dtype = torch.float64, **options: Any
) -> Architecture:
    def construct() -> nn.Module:
        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(**options))

    return Architecture("transformers", construct, inputs, dtype)


def _experts(name: str, implementation: str, **options: Any) -> Architecture:
    """A mixture of experts without "grouped_mm", whose histogram of integers virtual devices cannot take."""
    routing = {"experts_implementation": implementation, "num_experts_per_tok": 2, "output_router_logits": True}
    return _transformers(name, _LABELLED_TEXT, **routing, **_DECODER, **options)


_SPECIAL_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
_LAYERS = {**_STACK, "intermediate_size": 32}
_ENCODER = {**_LAYERS, **_SPECIAL_TOKENS, "max_position_embeddings": 32}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "head_dim": 8}
_TWO_STACKS = {
    **_SPECIAL_TOKENS,
    "d_model": WIDTH,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
_T5 = {**_SPECIAL_TOKENS, "d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_heads": 2, "decoder_start_token_id": 0}
_VISION = {**_LAYERS, "image_size": 32, "patch_size": 8}
_TWO_TOWERS = {"text_config": _ENCODER, "vision_config": _VISION}
_WAVEFORM = {
    **_LAYERS,
    **_SPECIAL_TOKENS,
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,  # a dropout over time
}
# In float64, two of these give NaN on one device: their masks overflow a float32 softmax.
_TRANSFORMERS = {
    "bert": _transformers("BertForMaskedLM", _LABELLED_TEXT, **_ENCODER),
    "roberta": _transformers("RobertaForSequenceClassification", _CLASSIFIED_TEXT, num_labels=CLASSES, **_ENCODER),
    "albert": _transformers("AlbertForQuestionAnswering", _all_of(_text, _answer_spans), embedding_size=8, **_ENCODER),
    "deberta-v2": _transformers(
        "DebertaV2ForMaskedLM", _LABELLED_TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], **_ENCODER
    ),
    "modernbert": _transformers(
        "ModernBertForMaskedLM", _LABELLED_TEXT, local_attention=4, cls_token_id=1, sep_token_id=2, **_ENCODER
    ),
    "longformer": _transformers("LongformerForMaskedLM", _LABELLED_TEXT, torch.float32, attention_window=4, **_ENCODER),
    "fnet": _transformers("FNetForMaskedLM", lambda: {"input_ids": _tokens(), **_token_labels()}, **_ENCODER),
    "gpt2": _transformers("GPT2LMHeadModel", _LABELLED_TEXT, **_STACK, **_SPECIAL_TOKENS),
    "opt": _transformers("OPTForCausalLM", _LABELLED_TEXT, ffn_dim=32, **_STACK, **_SPECIAL_TOKENS),
    "bloom": _transformers("BloomForCausalLM", _LABELLED_TEXT, **_STACK, **_SPECIAL_TOKENS),
    "llama": _transformers("LlamaForCausalLM", _LABELLED_TEXT, **_DECODER),
    "gemma2": _transformers("Gemma2ForCausalLM", _LABELLED_TEXT, torch.float32, sliding_window=4, **_DECODER),
    "qwen3": _transformers("Qwen3ForSequenceClassification", _CLASSIFIED_TEXT, num_labels=CLASSES, **_DECODER),
    "mixtral": _experts("MixtralForCausalLM", "eager", num_local_experts=4),
    "qwen3-moe": _experts("Qwen3MoeForCausalLM", "batched_mm", num_experts=4, moe_intermediate_size=8),
    "mamba": _transformers(
        "MambaForCausalLM", _LABELLED_TEXT, hidden_size=WIDTH, num_hidden_layers=1, state_size=4, **_SPECIAL_TOKENS
    ),
    "t5": _transformers("T5ForConditionalGeneration", _LABELLED_TEXT, num_layers=1, **_T5),
    "bart": _transformers("BartForConditionalGeneration", _LABELLED_TEXT, **_TWO_STACKS),
    "dinov2": _transformers("Dinov2ForImageClassification", _CLASSIFIED_PIXELS, num_labels=CLASSES, **_VISION),
    "segformer": _transformers(
        "SegformerForSemanticSegmentation",
        _all_of(_noise("pixel_values", 3, 64, 64), _class_labels(64, 64)),
        num_labels=CLASSES,
        depths=_ONE_BLOCK_EACH,
        hidden_sizes=_NARROW,
        num_attention_heads=(1, 1, 2, 2),
        decoder_hidden_size=WIDTH,
    ),
    "timesformer": _transformers(
        "TimesformerForVideoClassification",
        _all_of(_noise("pixel_values", 2, 3, 32, 32), _class_labels()),
        num_frames=2,
        num_labels=CLASSES,
        **_VISION,
    ),
    "wav2vec2": _transformers("Wav2Vec2ForCTC", _all_of(_speech, _token_labels), **_WAVEFORM),
    "whisper": _transformers(
        "WhisperForConditionalGeneration",
        _all_of(_noise("input_features", 8, 24), _token_labels),
        num_mel_bins=8,
        max_source_positions=12,
        **_TWO_STACKS,
    ),
    "ast": _transformers(
        "ASTForAudioClassification",
        _all_of(_noise("input_values", 36, 26), _class_labels()),
        max_length=36,
        num_mel_bins=26,
        num_labels=CLASSES,
        **_LAYERS,
    ),
    "clip": _transformers("CLIPModel", _all_of(_text, _PIXELS, lambda: {"return_loss": True}), **_TWO_TOWERS),
    "llava": _transformers(
        "LlavaForConditionalGeneration",
        _text_about_an_image,
        text_config={"model_type": "llama", **_DECODER},
        vision_config={"model_type": "clip_vision_model", **_VISION, "patch_size": 32},
        image_token_index=VOCABULARY - 1,
    ),
}

ARCHITECTURES = {**_TORCHVISION, **_TIMM, **_TRANSFORMERS}
