"""Tiny models and data for the frameworks' tests, and how those tell that the devices shared the work."""

import zipfile
from contextlib import contextmanager

import pytest
import torch

import fxdp
from fxdp import virtual
from fxdp.virtual import counters
from tests.support.parity import assert_same

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(29))]
NO_KERNELS = {"use_kernels": False}  # transformers would download them, and has none for virtual devices
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}


@contextmanager
def shared_by(devices, subject=None, least=0.25):
    """Each device does at least this part of the first one's multiply-adds. GPUs count none, so the report tells."""
    virtual.products.clear()
    yield
    if devices[0].type == "vdev":
        work = [virtual.products[device.index] for device in devices]
        assert min(work) >= least * max(work) > 0, f"multiply-adds by device: {work}"
    else:
        report = subject() if callable(subject) and not isinstance(subject, torch.nn.Module) else fxdp.report(subject)
        assert report.form in ("graph", "islands") and report.spread > least, str(report)
        assert report.devices == tuple(map(str, devices))


@contextmanager
def overlapping(devices, report, longest=0.85):
    """The work takes at most ``longest`` of its time on one device. GPUs have no clocks, so only the report tells."""
    counters.products.clear(), counters.clocks.clear()
    yield
    assert report().calls.get("pipeline"), str(report())
    if devices[0].type == "vdev":
        assert max(counters.clocks.values()) <= longest * counters.products.total(), dict(counters.products)


def places(model):
    return {name: weight.device for name, weight in model.named_parameters()}


def map_of_two_layers(devices):
    """A ``device_map`` for a Llama with two layers."""
    first, second = (device.index if device.type == "cuda" else str(device) for device in devices)
    later = ("model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
    return dict.fromkeys(("model.embed_tokens", "model.layers.0"), first) | dict.fromkeys(later, second)


def weights(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}


def assert_same_updates(actual, expected, start, tolerance=1e-3):
    """Compared as changes, beside the largest one, so that weights that hardly move cannot hide a difference."""
    assert list(actual) == list(expected)
    changes = [{name: found[name].double() - start[name].double() for name in start} for found in (actual, expected)]
    largest = max(change.abs().max() for name, change in changes[1].items() if start[name].is_floating_point())
    assert largest > 0
    assert_same(*({name: change / largest for name, change in own.items()} for own in changes), tolerance * 10)


def assert_needs_no_fxdp(folder):
    """No file in ``folder`` names a module of fxdp, as a pickle would have to."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    for path in files:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                assert not any(b"fxdp." in archive.read(name) for name in archive.namelist()), path
        else:
            assert b"fxdp." not in path.read_bytes(), path


def tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=32, **special)


def sentences(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(3, len(WORDS), (count, 6), generator=generator)
    return [" ".join(WORDS[token] for token in row[: 3 + number % 4]) for number, row in enumerate(rows)]


def llama(kind="LlamaForCausalLM", **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, initializer_range=0.2, **tokens, **SIZES | settings)
    return getattr(transformers, kind)(config)


def bert(kind="BertForTokenClassification", dropout=0.0):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": 0}
    return getattr(transformers, kind)(transformers.BertConfig(num_attention_heads=2, num_labels=5, **SIZES, **rates))


def t5():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"sample_size": 4, "block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
    return pytest.importorskip("diffusers").UNet2DModel(**sizes, **blocks)


def sentence_encoder(folder, device):
    library = pytest.importorskip("sentence_transformers")
    bert("BertModel").save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return library.SentenceTransformer(str(folder), device=str(device), model_kwargs=dict(NO_KERNELS))


def token_rows(count, classes=None):
    """Rows of different lengths, in which different numbers of labels are ignored."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, len(WORDS), (count, 7), generator=generator)
    mask = torch.arange(7) < torch.randint(3, 8, (count, 1), generator=generator)
    is_ignored = ~mask | ((tokens < 12) & (torch.arange(7) != 1))
    labels = (tokens % (classes or len(WORDS))).masked_fill(is_ignored, -100)
    columns = {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def arguments(kind, folder, rows, one_device=False, **options):
    """Training arguments of this class, for batches of ``rows`` on each device."""
    settings = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "num_train_epochs": 1,
        "learning_rate": 0.1,
        "optim": "sgd",
        "max_grad_norm": 0,  # clipping would hide a loss of the wrong scale
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = kind(str(folder), **settings | options)
    if args.device.type != "cpu":  # Trainer counts CUDA devices only
        args._n_gpu = 1 if one_device else 2
    return args


def logged(trainer):
    """The numbers in the trainer's log, but for times."""
    entries = [item for entry in trainer.state.log_history for item in entry.items()]
    found = [(name, value) for name, value in entries if not any(word in name for word in ("time", "second"))]
    return {f"{name} {number}": value for number, (name, value) in enumerate(found)}


def assert_train_alike(ours, plain, devices, tolerance=1e-3):
    start = weights(plain.model)
    plain.train(), plain.evaluate()
    for stage in (ours.train, ours.evaluate):
        with shared_by(devices, ours.model):
            stage()
    assert ours.model_wrapped is ours.model
    assert any(name.startswith("eval_loss") for name in logged(ours))
    assert logged(ours) == pytest.approx(logged(plain), rel=tolerance)
    assert_same_updates(weights(ours.model), weights(plain.model), start, tolerance)
