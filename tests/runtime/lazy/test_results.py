"""Which results are lazy, how few bytes they move, and how they leave the process or reach compiled code."""

import gc
import os
import shutil
import sysconfig
import weakref

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils import cpp_extension, dlpack
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import fxdp
from fxdp.runtime.lazy.tensor import memory_of, split_axis
from fxdp.virtual import traffic
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

CPUS = ["cpu"] * 2


def nbytes(weights):
    return sum(weight.nbytes for weight in weights)


def moved_in(step):
    traffic.clear()
    step()
    return traffic.total()


@pytest.mark.parametrize(("columns", "is_lazy"), [(2**18, False), (2**18 + 1, True)])
def test_only_a_result_above_4_mib_is_lazy(columns, is_lazy):
    assert (type(fxdp.parallelize(nn.Linear(1, columns), CPUS)(torch.ones(4, 1))) is not torch.Tensor) == is_lazy


def test_with_output_device_every_result_is_plain(devices, all_lazy):
    model = model_of(lambda self, x: self.b(self.a(x)) if x.isfinite().all() else None)(devices[0])
    for subject in (model, model.a):
        assert type(fxdp.parallelize(subject, devices, output_device=devices[0])(torch.ones(9, 4))) is torch.Tensor


@pytest.mark.parametrize("loss", ["the model's", "the script's"])
@pytest.mark.parametrize("graphs", [False, True], ids=["ungraphed", "graphed"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_models_logits_stay_where_they_are(devices, request, family, graphs, loss):
    if graphs:
        request.getfixturevalue("simulated_graphs")
    sizes = {"vocab_size": 4096, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    gpt2 = family == "gpt2"
    model = (
        GPT2LMHeadModel(GPT2Config(**sizes)) if gpt2 else LlamaForCausalLM(LlamaConfig(intermediate_size=8, **sizes))
    )
    net, ids = fxdp.parallelize(model.eval(), devices[:2]), torch.randint(4096, (5, 64)).to(devices[0])

    def step(subject):
        model.zero_grad()
        if loss == "the model's":
            value = subject(input_ids=ids, labels=ids).loss
        else:
            value = F.cross_entropy(subject(input_ids=ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        value.backward()
        return value, gradients(model)

    for _ in range(3):
        for weight in model.parameters():
            weight.data.mul_(1.01)
        traffic.clear()
        actual = step(net)
        # The CUDA graphs of two stages each sum their own gradient of a tied weight, and have their own copy.
        tied = [model.lm_head.weight] if graphs and gpt2 else []
        assert traffic.total() - 2 * nbytes([*model.parameters(), *tied]) < 2 * 64 * 4096 * 4 / 10
        assert_same(actual, step(model))
    assert (fxdp.report(net).graph_replays > 0) == graphs


def test_a_lora_step_moves_a_small_part_of_the_base(devices):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=512, use_cache=False, **sizes))
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    size = nbytes(base.parameters())
    net = fxdp.parallelize(get_peft_model(base, LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM")), devices[:2])
    optimizer, ids = torch.optim.AdamW(net.parameters(), foreach=False), torch.randint(512, (4, 8))

    def step():
        net(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()

    assert moved_in(step) > size
    assert moved_in(step) < size / 10


class Residual(nn.Module):
    """Its own code runs as plain Python, between islands."""

    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Linear(1, 16), nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        print(end="")
        hidden = self.embed(x)
        for layer in self.layers:
            hidden = hidden + F.gelu(layer(F.layer_norm(hidden, (16,)).flatten(0, 1)).view_as(hidden))
        return hidden.mean()


def test_results_stay_in_shards_between_islands(devices, all_lazy):
    def inputs(rows):
        return (torch.randn(rows, 512, 1),)

    net = assert_trains_like_one_device(Residual().to, devices, inputs, capture="auto", rows=(7,), spread=False)
    assert moved_in(lambda: net(*inputs(7)).backward()) < 7 * 512 * 16 * 4 / 5


def test_a_hidden_state_stays_in_shards_between_calls(devices, all_lazy):
    class Cell(nn.Linear):
        def forward(self, x, state):
            state["h"] = (super().forward(state["h"]) + x).tanh()
            return state["h"].sum()

    def call(net, model, x):
        state = {"h": x.expand(-1, 256, 4)}
        losses = [net(x, state)]
        traffic.clear()
        losses += [net(x, state) for _ in range(2)]
        assert traffic.total() < state["h"].nbytes / 10
        return losses, state

    assert_trains_like_one_device(lambda d: Cell(4, 4).to(d), devices, lambda n: (torch.randn(n, 1, 4),), call=call)


def test_a_result_that_the_model_keeps_and_reads_in_its_next_call(devices, all_lazy):
    def forward(self, x):
        self.last = self.a(x + self.last.mean(0)).detach()
        return layers(self, self.last)

    build = model_of(forward, last=lambda model: torch.zeros_like(model.a.weight).detach())
    assert_trains_like_one_device(build, devices, observe=lambda model: model.last.clone(), rows=(7, 7, 7))


def test_a_lazy_argument_that_the_next_net_overwrites_or_returns(devices, all_lazy):
    def call(net, model, x):
        first = net(x, 0 * x)[0]
        view = first[:, :2]
        second, same = net(x, first)
        assert same is first
        return first, view, second

    assert_trains_like_one_device(model_of(lambda self, x, y: (self.a(x) + y.mul_(2), y)), devices, call=call)


def test_nets_with_other_splits_or_devices(devices, all_lazy):
    first, second = (nn.Linear(4, 4).to(devices[0]) for _ in range(2))
    x = torch.randn(7, 4).to(devices[0])
    for options in ({"devices": devices[:2]}, {"devices": devices, "shares": [1, 1, 5]}, {"capture": "eager"}):
        assert_same(fxdp.parallelize(second, **options)(fxdp.parallelize(first, devices)(x)), second(first(x)))
    for wrap in (nn.DataParallel, fxdp.DataParallel):
        assert_same(wrap(second)(fxdp.parallelize(first, devices)(x)), second(first(x)))


def test_a_checkpoint_whose_input_is_gathered_before_backward(devices, all_lazy):
    def forward(self, x):
        hidden = self.a(x)
        out = checkpoint(lambda h: self.b(self.a(h[:, None] * 2)), hidden, use_reentrant=False)
        return out, hidden.tolist() and hidden

    assert_trains_like_one_device(model_of(forward), devices, capture="auto")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_result_that_is_made_in_one_mode_and_read_in_another(devices, all_lazy, mode):
    def call(net, model, x):
        early = net(x)
        with mode():
            late = net(x)
            inside = [own.reshape(len(x), 1, 3).float().contiguous().softmax(2) + 1 for own in (early, late)]
            read = early.flip(0)
        return late.is_inference(), late[1:].clone(), early.sum(), read.clone(), [own.clone() for own in inside]

    assert_trains_like_one_device(model_of(layers), devices, call=call)


def test_a_result_outlives_the_next_replay_and_its_net(graph_devices, all_lazy):
    model = model_of(layers)(graph_devices[0])
    net, batches = fxdp.parallelize(model, graph_devices), torch.randn(5, 6, 4, device=graph_devices[0])
    with torch.no_grad():
        results = [net(x) for x in batches]
        assert fxdp.report(net).graph_replays > 0
        del net
        assert all(split_axis(result) == 0 for result in results)
        assert_same([result.softmax(1) for result in results], [model(x).softmax(1) for x in batches])


def test_the_shards_go_without_a_collection(devices, all_lazy):
    net = fxdp.parallelize(model_of(layers)(devices[0]), devices)
    for _ in range(2):
        gc.collect()
        result = net(torch.randn(6, 4))
        result[:, 1:].softmax(1).sum().backward()
        memory = weakref.ref(memory_of(result))
        del result
    assert memory() is None


def test_an_operation_that_fails_raises_as_on_one_device_and_leaves_later_ones_spread(devices, all_lazy):
    net = fxdp.parallelize(nn.Linear(1, 512).to(devices[0]), devices)
    labels = torch.zeros(6, dtype=torch.long).to(devices[0])
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(net(torch.ones(6, 1)), labels[:5])
    F.cross_entropy(result := net(torch.ones(6, 1)), labels)
    assert split_axis(result) == 0


def test_through_the_queue_of_a_data_loader(all_lazy):
    model, x = nn.Linear(4, 8), torch.randn(6, 4)
    with torch.no_grad():
        results = [fxdp.parallelize(model, CPUS)(x)]
        (loaded,) = DataLoader(results, batch_size=None, num_workers=1, collate_fn=lambda result: result)
        assert type(loaded) is torch.Tensor
        assert_same(loaded, model(x))


def test_an_encoder_that_zeroes_its_padding_does_so_for_a_lazy_input(all_lazy):
    first = nn.Linear(4, 8)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(4, 3, 4), torch.tensor([[False, False, True], [False] * 3] * 2)
    with torch.no_grad():
        actual = encoder(fxdp.parallelize(first, CPUS)(x), src_key_padding_mask=padding)
        assert_same(actual, encoder(first(x), src_key_padding_mask=padding))


def test_the_users_compiled_code_gets_the_data_in_every_call(all_lazy):
    seen = []

    def backend(graph, inputs):
        return lambda *args: seen.append(dlpack.from_dlpack(dlpack.to_dlpack(args[0]))) or graph(*args)

    model, compiled = nn.Linear(4, 8), torch.compile(lambda x: x.sin(), backend=backend, fullgraph=True)
    net = fxdp.parallelize(model, CPUS)
    for x in torch.randn(3, 6, 4):
        with torch.no_grad():
            assert_same((compiled(net(x)), seen[-1]), (model(x).sin(), model(x)))


def test_a_capsule_is_refused_until_the_data_is_there(all_lazy):
    model, x = nn.Linear(4, 8), torch.randn(6, 4)
    result = fxdp.parallelize(model, CPUS)(x).detach()
    with pytest.raises(RuntimeError, match="still lies in shards"):
        dlpack.to_dlpack(result)
    result.data_ptr()
    assert_same(dlpack.from_dlpack(dlpack.to_dlpack(result)), model(x).detach())


_EXTENSION = """
#include <torch/csrc/utils/pybind.h>
double typed(const at::Tensor& x) { return x.data_ptr<float>()[x.numel() - 1]; }
double untyped(const at::Tensor& x) { return static_cast<const float*>(x.const_data_ptr())[x.numel() - 1]; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("typed", &typed).def("untyped", &untyped); }
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_extension_gets_the_data_or_a_clear_error(all_lazy, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # where ninja is
    (source := tmp_path / "last.cpp").write_text(_EXTENSION)
    extension = cpp_extension.load("last_entry", [str(source)], build_directory=str(tmp_path))
    model, x = nn.Linear(4, 8), torch.randn(6, 4)
    for last in (extension.typed, extension.untyped):
        result = fxdp.parallelize(model, CPUS)(x)
        with pytest.raises(RuntimeError, match=r"still lies in shards.*output_device"):
            last(result)
        result.data_ptr()
        assert last(result) == pytest.approx(model(x)[-1, -1].item())

    def forward(self, x):
        return self.b(hidden := self.a(x)) * extension.typed(hidden)

    assert_trains_like_one_device(model_of(forward), CPUS, capture="auto")


def test_a_small_result_that_is_used_further_crosses_once(devices):
    def forward(self, x):
        return (hidden := self.a(x)), self.b(hidden).sum()

    def call(net, model, x):
        net(x)  # sends the weights
        traffic.clear()
        hidden, loss = net(x)
        before = traffic.total()
        loss.backward(retain_graph=True)
        assert traffic.total() - before < hidden.nbytes / 10
        return torch.autograd.grad(loss, hidden, retain_graph=True)[0].cpu(), hidden.mul_(2)

    assert_trains_like_one_device(
        model_of(forward), devices, lambda rows: (torch.randn(rows, 99, 4),), call=call, spread=False
    )
