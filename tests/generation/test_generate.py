"""transformers' ``generate`` through `net.run` gives one device's tokens."""

import copy
import inspect

import pytest
import torch
import transformers

import fxdp
from fxdp import costs, virtual
from fxdp.arguments.roles import Roles
from fxdp.generation.coupling import Couplings, unknown_code
from tests.support.costs import change_costs, use_gpu_costs
from tests.support.parity import assert_same, tensors_in

pytestmark = pytest.mark.filterwarnings("error::fxdp.FxdpWarning")

ENDS = [1, 2, 3, 4, 5, 6]  # so that some rows end early; and as many as a batch has rows


def gpt2():
    sizes = {"vocab_size": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))


def t5():
    sizes = {"vocab_size": 16, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=5.0)
    return transformers.T5ForConditionalGeneration(config)


def prompts(model, rows, **settings):
    """Ordered by the length of their continuation, so that the shards end at different steps."""
    ids = torch.randint(7, 16, (rows, 3)).to(model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    settings = {"max_new_tokens": 8, "eos_token_id": ENDS, **settings}
    lengths = [tensors_in(model.generate(row[None], **settings))[0].shape[1] for row in ids]
    assert min(lengths) < max(lengths)
    order = torch.tensor(lengths).argsort().to(model.device)
    return {name: value[order] for name, value in inputs.items()} | settings


@pytest.mark.parametrize("build", [gpt2, t5])
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (7, {}),
        (6, {"pad_token_id": 15}),
        (6, {"num_beams": 3, "num_return_sequences": 2}),
    ],
)
def test_tokens_are_those_of_one_device(devices, build, rows, settings):
    model = build().eval()
    net = fxdp.parallelize(model, devices)
    inputs = prompts(model, rows, **settings)
    expected = model.generate(**inputs)
    virtual.products.clear()
    assert_same(net.run("generate", **inputs), expected)
    assert all(virtual.products[device.index] for device in devices)
    assert (fxdp.report(net).form, fxdp.report(net).traces) == ("replica", 0)


def test_a_static_cache_compiles_nothing_in_the_replicas(devices):
    model, graphs = gpt2().eval(), []
    net, ids = fxdp.parallelize(model, devices), torch.randint(7, 16, (6, 3)).to(devices[0])
    config = transformers.CompileConfig(backend=lambda graph, inputs: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    settings = {"max_new_tokens": 3, "min_new_tokens": 3}
    for _ in range(2):
        actual = net.run("generate", ids, cache_implementation="static", compile_config=config, **settings)
        assert_same(actual, model.generate(ids, **settings))
    assert not graphs


def test_the_pad_token_of_a_generation_config(devices):
    model = gpt2().eval()
    net = fxdp.parallelize(model, devices)
    ids = prompts(model, 7)["input_ids"]
    model.generation_config.pad_token_id = 14
    for pad in (None, 15):
        config = transformers.GenerationConfig(max_new_tokens=8, eos_token_id=ENDS, pad_token_id=pad)
        ids = ids.where(ids < 14, 7)
        assert_same(net.run("generate", ids, config), model.generate(ids, config))


@pytest.mark.parametrize("build", [gpt2, t5])
def test_everything_is_joined_when_the_shards_end_together(devices, build):
    model = build().eval()
    net = fxdp.parallelize(model, devices, methods={"generate": {"capture": "eager"}})
    # Shards of two rows, with two heads and two new tokens: only axis 0 is the batch.
    inputs = {"input_ids": torch.randint(7, 16, (6, 2)).to(devices[0]), "min_new_tokens": 2, "max_new_tokens": 2}
    inputs |= {"return_dict_in_generate": True, "output_scores": True, "output_hidden_states": True}
    for beams in (1, 2):
        settings = {"num_beams": beams, "num_return_sequences": beams}
        assert_same(net.run("generate", **inputs, **settings), model.generate(**inputs, **settings))


@pytest.mark.parametrize("beams", [1, 2])
def test_scores_up_to_each_end_when_they_do_not(devices, beams):
    model = gpt2().eval()
    net = fxdp.parallelize(model, devices, methods={"generate": {"capture": "eager"}})
    inputs = prompts(model, 7, return_dict_in_generate=True, output_scores=True, num_beams=beams, pad_token_id=0)
    inputs["early_stopping"] = beams > 1
    with pytest.warns(fxdp.FxdpWarning, match="scores holds zeros for the steps.*is left out"):
        actual = net.run("generate", **inputs)
    expected = model.generate(**inputs)
    ends = torch.isin(expected.sequences[:, 3:], torch.tensor(ENDS).to(devices[0])).long()

    def until_the_end(output):
        scores = model.compute_transition_scores(output.sequences, output.scores, output.get("beam_indices"))
        return type(output), output.sequences, output.get("beam_indices"), scores * (ends.cumsum(1) == ends)

    assert_same(until_the_end(actual), until_the_end(expected))


def test_scores_and_the_cache_are_whole_with_no_option_set(devices):
    model = gpt2().eval()
    net, inputs = fxdp.parallelize(model, devices), prompts(model, 7, return_dict_in_generate=True, output_scores=True)
    expected = model.generate(**inputs)
    virtual.products.clear()
    assert_same(net.run("generate", **inputs), expected)
    assert all(virtual.products[device.index] for device in devices)


def test_a_hook_that_mixes_rows_keeps_generate_whole(devices):
    model = gpt2().eval()
    model.lm_head.register_forward_hook(lambda layer, args, logits: logits - logits.mean(0))
    ids = torch.randint(7, 16, (6, 3)).to(devices[0])
    net = fxdp.parallelize(model, devices)
    assert_same(net.run("generate", ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))
    assert fxdp.report(net).form == "islands"


def llama(limit=64, kind=transformers.LlamaForCausalLM, **settings):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    scales = {"initializer_range": 0.4, "max_position_embeddings": limit}
    return kind(transformers.LlamaConfig(**sizes, **scales, num_attention_heads=4, **settings))


def with_dynamic_rope(monkeypatch):
    return llama(10, rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0})


def with_longrope(monkeypatch):
    factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "original_max_position_embeddings": 8}
    return llama(16, rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0, **factors})


def with_batch_statistics(monkeypatch):
    model = llama()
    norm = torch.nn.BatchNorm1d(32, track_running_stats=False)
    model.lm_head = torch.nn.Sequential(torch.nn.Flatten(), norm, model.lm_head, torch.nn.Unflatten(1, (1, 32)))
    return model


def with_patch(change):
    """No module shows a function that is replaced in the library's own namespace."""

    def build(monkeypatch):
        library = transformers.models.llama.modeling_llama
        rotate = library.rotate_half
        monkeypatch.setattr(library, "rotate_half", lambda x: change(rotate(x)))
        return llama()

    return build


@pytest.mark.parametrize("build", [with_dynamic_rope, with_longrope])
def test_rope_that_reads_the_largest_position_sees_the_whole_batch(devices, monkeypatch, build):
    """The second shard is padded more, so its own largest position is smaller."""
    model = build(monkeypatch).eval().to(devices[0])
    net, ids = fxdp.parallelize(copy.deepcopy(model), devices[:2]), torch.randint(3, 32, (6, 7)).to(devices[0])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids).triu(), "pad_token_id": 0}
    inputs |= {"max_new_tokens": 7, "min_new_tokens": 7}
    expected = model.generate(**inputs)
    virtual.products.clear()
    assert_same(net.run("generate", **inputs), expected)
    assert fxdp.report(net).form == "islands" and "modeling_rope_utils.py" in fxdp.report(net).reason
    assert virtual.products[devices[1].index]


def coupling_of(model, couplings=None, **settings):
    call = Roles(model, 0, {}, None).read((torch.ones(6, 3, dtype=torch.long),), {"max_new_tokens": 4, **settings})
    return (couplings or Couplings(torch.device("cpu"))).find(model.eval(), call)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        (lambda x: x - x.mean(0), "mean at test_generate.py"),
        (lambda x: x / len(x), "div at"),
        (lambda x: x * torch.arange(len(x)).view(-1, 1, 1, 1), "mul at"),
        (lambda x: x + x[:1], "slice at"),
        (lambda x: x if x.shape[2] > 1 else x.flip(0), "flip at"),  # only in the steps after the prompt
        (lambda x: x * torch.rand(()), "rand at"),
    ],
)
def test_the_dry_run_finds_what_a_shard_would_compute_otherwise(monkeypatch, change, culprit):
    assert culprit in coupling_of(with_patch(change)(monkeypatch))


def test_batch_statistics_are_found(monkeypatch):
    assert "batch_norm" in coupling_of(with_batch_statistics(monkeypatch))


def test_the_users_code_is_found_outside_forward_too(monkeypatch):
    class Shifted(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids.roll(1, 0), **kwargs)

    assert unknown_code(llama()) is None
    assert unknown_code(llama(kind=Shifted)) == "the code of the model"
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", lambda *args, **kwargs: None)
    assert unknown_code(llama())


def test_a_setting_that_pairs_rows_with_beams_is_found():
    assert coupling_of(t5(), encoder_repetition_penalty=2.0) is None
    assert "logits_process.py" in coupling_of(t5(), encoder_repetition_penalty=2.0, num_beams=2)


def test_a_verdict_does_not_outlive_a_change_of_the_model(monkeypatch):
    model, couplings = llama(), Couplings(torch.device("cpu"))
    assert coupling_of(model, couplings) is None
    model.model.rotary_emb = with_dynamic_rope(monkeypatch).model.rotary_emb
    state = torch.get_rng_state(), copy.deepcopy(model.generation_config)
    assert "modeling_rope_utils.py" in coupling_of(model, couplings, num_beams=2)
    assert "modeling_rope_utils.py" in coupling_of(model, couplings)
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == model.generation_config


def test_a_callback_that_tells_rows_by_number_sees_the_whole_batch(devices):
    model = gpt2().eval()
    net, ids = fxdp.parallelize(model, devices), torch.randint(7, 16, (6, 3)).to(devices[0])
    settings = {"max_new_tokens": 2, "prefix_allowed_tokens_fn": lambda row, tokens: [row + 2]}
    assert_same(net.run("generate", ids, **settings), model.generate(ids, **settings))
    assert fxdp.report(net).form == "islands" and "prefix_allowed_tokens_fn" in fxdp.report(net).reason

    net = fxdp.parallelize(model, devices, methods={"generate": {"in_dims": {"logits_processor": None}}})
    settings = {"max_new_tokens": 2, "logits_processor": transformers.LogitsProcessorList([lambda _, scores: -scores])}
    expected = model.generate(ids, **settings)
    virtual.products.clear()
    assert_same(net.run("generate", ids, **settings), expected)
    assert all(virtual.products[device.index] for device in devices)


def test_a_cache_of_the_callers_is_filled_under_whichever_name_it_has(devices):
    model = gpt2().eval()
    net, ids = fxdp.parallelize(model, devices), torch.randint(7, 16, (6, 3)).to(devices[0])
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    ours, theirs = transformers.DynamicCache(), transformers.DynamicCache()
    tokens = net.run("generate", ids, max_new_tokens=3, **{name: ours})
    assert_same(tokens, model.generate(ids, max_new_tokens=3, **{name: theirs}))
    assert_same(ours.layers[0].keys, theirs.layers[0].keys)


@pytest.fixture
def as_on_gpus(devices, monkeypatch):
    """A model and its prompts, on devices whose launches count as a GPU's do."""
    use_gpu_costs(monkeypatch.setattr)
    return gpt2().eval().to(devices[0]), torch.randint(7, 16, (6, 3)).to(devices[0])


@pytest.mark.parametrize("settings", [{}, {"logits_processor": [lambda ids, scores: scores.flip(0)]}])
def test_on_gpus_short_decoding_steps_stay_on_one_device(devices, as_on_gpus, settings):
    model, ids = as_on_gpus
    net = fxdp.parallelize(model, devices)
    with pytest.warns(fxdp.FxdpWarning, match="decoding steps have too little work"):
        tokens = net.run("generate", ids, max_new_tokens=4, **settings)
    assert_same(tokens, model.generate(ids, max_new_tokens=4, **settings))
    assert (fxdp.report(net).form, fxdp.report(net).traces) == ("single", 0)


def test_on_gpus_short_decoding_steps_of_a_model_in_place_are_not_traced(devices, as_on_gpus, released):
    model, ids = as_on_gpus
    expected = model.generate(ids, max_new_tokens=4)
    assert_same(fxdp.parallelize_(model, devices).generate(ids, max_new_tokens=4), expected)
    assert (fxdp.report(model).form, fxdp.report(model).traces) == ("single", 0)


def test_on_gpus_enough_rows_and_beams_are_spread(devices, as_on_gpus, monkeypatch):
    model, ids = as_on_gpus
    change_costs(monkeypatch.setattr, island_multiply_adds=4096)
    assert (
        len(ids)
        < costs.GPU.fewest_decoded_tokens([w.numel() for w in model.parameters() if w.dim() > 1], len(devices))
        <= 3 * len(ids)
    )
    net, settings = fxdp.parallelize(model, devices), {"max_new_tokens": 4, "num_beams": 3}
    assert_same(net.run("generate", ids, **settings), model.generate(ids, **settings))
    assert fxdp.report(net).form == "replica"


def test_on_gpus_a_batch_that_does_not_fit_on_one_device_is_spread(devices, as_on_gpus, monkeypatch):
    model, ids = as_on_gpus
    expected, embed, refused = model.generate(ids, max_new_tokens=4), torch.nn.functional.embedding, []

    def with_little_memory(tokens, *args, **kwargs):
        if len(tokens) == len(ids):
            refused.append(tokens)
            raise torch.OutOfMemoryError
        return embed(tokens, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "embedding", with_little_memory)
    net = fxdp.parallelize(model, devices)
    for _ in range(2):
        assert_same(net.run("generate", ids, max_new_tokens=4), expected)
    assert (fxdp.report(net).form, len(refused)) == ("replica", 1)
