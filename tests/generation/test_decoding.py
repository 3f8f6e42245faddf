"""On GPUs, ``generate`` replays its short steps on the first device, and gives the same tokens."""

import functools

import pytest
import torch
import transformers as hf

import fxdp
from fxdp.generation import step
from tests.support.costs import use_gpu_costs
from tests.support.parity import assert_same
from tests.support.simulated_graphs import Tape

pytestmark = pytest.mark.filterwarnings("ignore:.*decoding steps have too little work")

STEPS = 12
LENGTH = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "pad_token_id": 0}
REPLAYS = STEPS - 2  # of the steps after the prompt's, two are plain; and one replay is a test
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.4,
}
GROUPED = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2}


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, **settings))


def with_lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


def t5():
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0))


def bart():
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    return hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=32, d_model=16, init_std=0.4, **sizes))


MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, bos_token_id=1, eos_token_id=1)),
    "llama": llama,
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZES, intermediate_size=32)),
    "lora": with_lora,
    "t5": t5,
    "bart": bart,
}


@pytest.fixture
def run(graph_devices, monkeypatch):
    """Compares a call of ``generate`` with the model's own, and gives the number of replays."""
    use_gpu_costs(monkeypatch.setattr)
    if graph_devices[0].type != "cuda":  # transformers asks, and then reads no value on the host
        is_taping = lambda: isinstance(torch.utils._python_dispatch._get_current_dispatch_mode(), Tape)  # noqa: E731
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", is_taping)
    nets = {}

    def compare(model, is_padded=True, options=None, **settings):
        if model not in nets:
            nets[model] = fxdp.parallelize(model.to(graph_devices[0]).eval(), graph_devices, **(options or {}))
        ids = torch.randint(3, 32, (4, 5), device=graph_devices[0])
        mask = torch.ones_like(ids).triu(-1) if is_padded else torch.ones_like(ids)
        before, found = fxdp.report(nets[model]).graph_replays, []
        for method in (model.generate, lambda **given: nets[model].run("generate", **given)):
            torch.manual_seed(1)
            found.append(method(input_ids=ids, attention_mask=mask, **LENGTH | settings))
        assert_same(found[1], found[0], tolerance=1e-3)
        return fxdp.report(nets[model]).graph_replays - before

    return compare


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens(run, name, is_padded):
    model = MODELS[name]()
    assert [run(model, is_padded) for _ in range(2)] == [REPLAYS] * 2


@pytest.mark.parametrize(
    "settings",
    [{"do_sample": True}, {"num_beams": 3}, {"return_dict_in_generate": True, "output_logits": True}],
    ids=str,
)
def test_sampling_beams_and_returned_logits_and_caches(run, settings):
    assert run(llama(), **settings) == REPLAYS


def test_inference_mode_and_then_not(graph_devices, run):
    model = llama().to(graph_devices[0])
    with torch.inference_mode():
        assert run(model) == REPLAYS
    assert run(model) == REPLAYS


def test_a_cache_that_fills_up_is_replaced_by_a_larger_one(run, monkeypatch):
    monkeypatch.setattr(step, "_ROOM", 2)
    assert run(llama(), return_dict_in_generate=True, output_logits=True) == REPLAYS


def test_a_change_of_the_models_python_between_two_calls_is_followed(run):
    model = with_lora()
    run(model)
    with model.disable_adapter():
        assert run(model) == REPLAYS


def hooked():
    model = llama()
    model.lm_head.register_forward_hook(lambda layer, args, logits: logits.roll(next(counter) % STEPS, -1))
    counter = iter(range(1000))
    return model


def steered():
    model, counter = llama(), iter(range(1000))
    forward = model.lm_head.forward
    model.lm_head.forward = functools.wraps(forward)(
        lambda hidden: forward(hidden).roll(next(counter) % STEPS // 6, -1)
    )
    return model


def with_a_counting_activation():
    model, counter = llama(), iter(range(1000))
    mlp = model.model.layers[0].mlp
    del mlp.act_fn
    mlp.act_fn = lambda hidden: hidden * (next(counter) % STEPS // 6 * 9 + 1)
    return model


def with_attention_of_its_own():
    """It is given no mask, as FlashAttention may be."""
    hf.AttentionInterface.register("unmasked", hf.AttentionInterface()["sdpa"])
    return llama(attn_implementation="unmasked")


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (hooked, {}),
        (steered, {}),
        (with_a_counting_activation, {}),
        (with_attention_of_its_own, {"is_padded": False}),
        (llama, {"options": {"cuda_graphs": False}}),
        (llama, {"options": {"max_graph_bytes": 100}}),
        (llama, {"use_cache": False}),
        (llama, {"max_new_tokens": 2, "min_new_tokens": 2}),
        (llama, {"return_dict_in_generate": True, "output_hidden_states": True}),
        (t5, {"num_beams": 2}),
        (lambda: hf.MistralForCausalLM(hf.MistralConfig(**GROUPED, sliding_window=6)), {}),
        (lambda: llama(max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0}), {}),
    ],
)
def test_what_a_cuda_graph_cannot_serve_runs_without_one(run, build, settings):
    assert run(build(), **settings) <= 1


def test_steps_that_read_across_the_rows_are_replayed_on_the_whole_batch(run, monkeypatch):
    """Longrope changes its frequencies in the middle of the replays."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "original_max_position_embeddings": 10}
    run(llama(max_position_embeddings=20, rope_parameters={"rope_type": "longrope", "factor": 2.0, **factors}))
    library = hf.models.llama.modeling_llama
    rotate = library.rotate_half
    monkeypatch.setattr(library, "rotate_half", lambda x: rotate(x - 4 * x.mean(0)))
    assert run(llama()) == REPLAYS


def test_a_step_that_a_static_cache_changes_is_not_replayed(run, monkeypatch):
    forward = hf.LlamaForCausalLM.forward

    def by_capacity(self, attention_mask, **kwargs):
        output = forward(self, attention_mask=attention_mask, **kwargs)
        output.logits = output.logits.roll(attention_mask.shape[1], -1) - 1000
        return output

    monkeypatch.setattr(hf.LlamaForCausalLM, "forward", functools.wraps(forward)(by_capacity))
    monkeypatch.setattr("fxdp.generation.policy.unknown_code", lambda *_: None)  # as if a library did this
    assert run(llama()) == 1


def test_under_autocast_the_logits_are_within_rounding(graph_devices, run):
    model = llama().to(graph_devices[0]).eval()
    net, ids = fxdp.parallelize(model, graph_devices), torch.randint(3, 32, (4, 5), device=graph_devices[0])
    settings = LENGTH | {"return_dict_in_generate": True, "output_logits": True, "attention_mask": torch.ones_like(ids)}
    with torch.autocast(graph_devices[0].type, torch.float16):
        output = net.run("generate", ids, **settings)
    assert_same(torch.stack(output.logits, 1), model(output.sequences).logits[:, 4:-1].detach(), tolerance=0.05)
    assert fxdp.report(net).graph_replays == REPLAYS
