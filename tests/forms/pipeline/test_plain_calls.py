"""Calls that cannot be cut into shards: they are exact, and cost the host about what they do under a device map."""

import copy
import os
import sys

import pytest
import torch
import transformers as hf
from torch import nn

import fxdp
from fxdp.virtual import counters
from tests.forms.pipeline.support import assert_pipelines_like_one_device, chain_of, llama, text, under_a_device_map
from tests.support.parity import assert_same

_VIRTUAL = (f"fxdp{os.sep}virtual", f"_torch{os.sep}virtual", f"torch{os.sep}_dynamo", "compiled_calls")


def python_calls(run):
    """How many Python functions ``run`` calls, apart from those that imitate a device."""
    count = depth = 0

    def see(frame, event, _):
        nonlocal count, depth
        if event == "call":
            depth += bool(depth or any(part in frame.f_code.co_filename for part in _VIRTUAL))
            count += not depth
        elif event == "return" and depth:
            depth -= 1

    run()
    sys.setprofile(see)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


CALLS = {
    "generate": lambda model, ids: model.eval().generate(ids, max_new_tokens=2, min_new_tokens=2, pad_token_id=0),
    "one row": lambda model, ids: model(ids[:1], labels=ids[:1]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_host_does_little_more_than_under_a_device_map(devices, call):
    mapped, placed = llama(num_hidden_layers=6), llama(num_hidden_layers=6)
    ids = torch.randint(3, 16, (2, 4)).to(devices[0])
    under_a_device_map(mapped, devices)
    plain = python_calls(lambda: call(mapped, ids))
    for model, pipeline in ((mapped, "auto"), (placed, True)):  # a look at each operation would make it 5 times
        fxdp.parallelize_(model, devices, pipeline=pipeline)
        assert python_calls(lambda model=model: call(model, ids)) < 1.3 * plain


def test_the_blocks_on_a_device_share_the_copies_of_their_constant_arguments(devices):
    sent, ids = [], torch.randint(3, 16, (1, 4)).to(devices[0])
    for depth in (3, 6):
        model = fxdp.parallelize_(llama(num_hidden_layers=depth), devices, pipeline=True)
        counters.traffic.clear()
        with torch.inference_mode():
            model(ids)
        sent.append(sum(counters.traffic.values()))
    assert sent[0] == sent[1]


def test_a_block_sees_what_was_written_to_its_argument_since_the_previous_one(devices):
    def forward(self, x):
        total = self.a(x) + self.block(x)
        x.data = x.data * 2
        return self.c(self.b(total + self.block(x)))

    model, x = chain_of(forward, block=lambda: nn.Sequential(nn.Linear(12, 12)))(), torch.randn(1, 12)
    with torch.no_grad():
        expected = model(x.clone()).to(devices[0])
        assert_same(fxdp.parallelize_(model, devices, pipeline=True)(x.to(devices[0])), expected)


def test_a_hook_that_is_added_within_a_block_gets_its_operands(devices):
    model, ids, shift = llama(), torch.randint(3, 16, (1, 4)).to(devices[0]), torch.randn(16).to(devices[0])
    twin = copy.deepcopy(model).to(devices[0])
    fxdp.parallelize_(model, devices, pipeline=True)(ids)
    for own in (model, twin):
        own.model.layers[2].mlp.register_forward_hook(lambda module, args, result: result + shift)
    assert_same(model(ids).logits, twin(ids).logits)


def test_a_watched_layer_works_on_its_own_device(devices):
    model = fxdp.parallelize_(llama(), devices, pipeline=True)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    cache = model(torch.randint(3, 16, (1, 4)).to(devices[0])).past_key_values
    assert [layer.keys.device for layer in cache.layers] == list(devices)


def test_a_cache_that_was_filled_on_one_device(devices):
    model, ids = llama().to(devices[0]), torch.randint(3, 16, (1, 4)).to(devices[0])
    with torch.no_grad():
        cache = model(ids).past_key_values
        expected = model(ids, past_key_values=copy.deepcopy(cache)).logits
        assert_same(fxdp.parallelize_(model, devices, pipeline=True)(ids, past_key_values=cache).logits, expected)


def test_a_block_that_writes_to_a_moved_value_changes_its_original(devices):
    def forward(self, x):
        hidden = self.a(x) * 2
        return self.c(self.block(hidden.to(self.block[1].weight.device)) + self.b(hidden))

    build = chain_of(forward, block=lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(12, 12)))
    assert_pipelines_like_one_device(build, devices, rows=(1,), longest=None)


def test_blocks_under_a_transform_and_one_that_was_added_on_the_cpu(devices):
    *blocks, added = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))
    x = torch.randn(1, 4)
    expected = torch.func.jacrev(nn.Sequential(*blocks, added))(x).to(devices[0])
    model = fxdp.parallelize_(nn.Sequential(*blocks), devices, pipeline=True).append(added)
    assert_same(torch.func.jacrev(model)(x.to(devices[0])), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_repeats_its_dropout(devices, reentrant):
    model, found = fxdp.parallelize_(llama(attention_dropout=0.5, use_cache=False), devices, pipeline=True), []
    batch = {name: value.to(devices[0]) for name, value in text(1).items()}
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        model(**batch).loss.backward()
        found.append([weight.grad for weight in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*found)


@pytest.mark.parametrize("replaced", ["cache", "function"])
def test_the_scripts_code_that_a_block_calls_gets_its_operands(devices, monkeypatch, replaced):
    class Scaled(hf.DynamicCache):
        def update(self, keys, *args, **kwargs):
            return super().update(keys * scale, *args, **kwargs)

    model, scale, ids = llama().to(devices[0]), torch.rand(8).to(devices[0]), torch.randint(16, (1, 4)).to(devices[0])
    cache, code = Scaled if replaced == "cache" else hf.DynamicCache, sys.modules[type(model).__module__]
    if replaced == "function":
        rotate = code.apply_rotary_pos_emb
        monkeypatch.setattr(code, "apply_rotary_pos_emb", lambda queries, *args: rotate(queries * scale, *args))
    with torch.no_grad():
        expected = model(ids, past_key_values=cache()).logits
        assert_same(fxdp.parallelize_(model, devices, pipeline=True)(ids, past_key_values=cache()).logits, expected)


def test_a_blocks_write_reaches_the_original_of_a_value_that_was_moved_twice(devices):
    def forward(self, x):
        hidden = self.a(x) * 2
        return self.c(self.block(hidden.to(self.c.weight.device))[:, :12] + self.b(hidden))

    build = chain_of(forward, block=lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(12, 24)))
    model = assert_pipelines_like_one_device(build, devices, rows=(1,), longest=None)
    assert [own.weight.device for own in (model.a, model.c, model.block[1])] == list(devices)


def test_a_block_sees_what_a_pipelined_part_has_written_to_its_argument(devices):
    def forward(self, x):
        x = x * 1 if x.sum() > 0 else -x
        first = self.block(x)
        return self.part(x), first, self.block(x)

    def doubling(self, x):
        return self.c(self.b(self.a(x.mul_(2))))

    model = type("Model", (nn.Module,), {"forward": forward})()
    model.part, model.block, x = chain_of(doubling)(), nn.Sequential(nn.Linear(12, 12)), torch.rand(4, 12)
    with torch.no_grad():
        expected = tuple(own.to(devices[0]) for own in model(x))
        assert_same(fxdp.parallelize_(model, devices, pipeline=True)(x.to(devices[0])), expected)
