"""TRL's chunked head is spread, and gives one device's result."""

import pytest
import torch
from torch import nn

import fxdp
from tests.support.parity import assert_trains_like_one_device, model_of

utils = pytest.importorskip("trl.trainer.utils")
kernels = pytest.importorskip("trl.kernels.chunked_logprob")
hf = pytest.importorskip("transformers")

VOCABULARY = 40


def with_head(is_tied=False, **settings):
    """A builder of a language model without layers, so that the head is all of its work."""

    def build(device):
        sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 0, "num_attention_heads": 1}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=is_tied, initializer_range=0.2, **sizes))
        if not is_tied:
            model.lm_head = nn.Linear(16, VOCABULARY)  # with a bias
        utils.add_fused_lm_head(model, **settings)
        return model.to(device)

    return build


def text(rows):
    tokens = torch.randint(VOCABULARY, (rows, 6))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 8, -100), "fused_lm_head": True}


def with_candidates(rows):
    batch = text(rows)
    support = (batch["input_ids"][..., None] + torch.arange(3)) % VOCABULARY
    return batch | {"support_ids": support, "score_ids": support[..., 1:].clone()}


@pytest.mark.parametrize("selects", [True, False], ids=["labelled tokens, as on GPUs", "all tokens"])
def test_every_result_of_the_head(devices, monkeypatch, selects):
    monkeypatch.setattr(utils, "_use_triton", lambda device: selects)
    build = with_head(temperature=0.7, outputs=kernels.OPTIONAL_OUTPUTS)
    net = assert_trains_like_one_device(build, devices, with_candidates, rows=(7, 6))
    assert fxdp.report(net).spread > 0.95  # some releases of transformers compute the positions once, by a product


@pytest.mark.gpu
def test_tied_weights_under_autocast_where_a_shard_or_the_batch_has_no_labels(graph_devices, monkeypatch):
    monkeypatch.setattr(utils, "_use_triton", lambda device: True)
    ignored = iter([0, 0, 0, 0, 2, 2, 4, 4, 1, 1])  # each batch is made twice

    def inputs(rows):
        batch = text(rows)
        batch["labels"][: next(ignored)] = -100
        return batch

    def call(net, model, **batch):
        with torch.autocast(graph_devices[0].type, torch.bfloat16):
            return net(**batch)

    build, options = with_head(True, outputs=("entropy", "is_top1")), {"rows": [4] * 5, "tolerance": 1e-2}
    net = assert_trains_like_one_device(build, graph_devices, inputs, call=call, **options)
    assert fxdp.report(net).spread > 0.95


def test_the_head_of_an_opened_model(devices):
    def forward(self, x):
        hidden = x.cumsum(0) * float(x.sum().detach().cpu().numpy() > -100)
        targets = x[:, :3].argmax(1)
        return kernels.ChunkedLogProbFunction.apply(hidden, self.b.weight, self.b.bias, targets, 1.0, 2)

    net = assert_trains_like_one_device(model_of(forward), devices, capture="auto")
    assert (fxdp.report(net).form, fxdp.report(net).spread) == ("islands", 1)
