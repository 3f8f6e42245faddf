"""QLoRA and the other uses of bitsandbytes' layers are spread, and give one device's result."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp import virtual
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, model_of
from tests.support.quantized import NESTED_NF4, skip_compilation

bnb = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")
hf = pytest.importorskip("transformers")

FP4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}


@pytest.fixture(autouse=True)
def no_compilation(monkeypatch):
    skip_compilation(monkeypatch)


@pytest.fixture(scope="module")
def qlora(tmp_path_factory):
    """Gives a builder of a Llama as PEFT's manual prepares it."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, use_cache=False, **sizes)).save_pretrained(folder)

    def builder(settings, is_reentrant):
        def build(device):
            place = {"": device if device.type == "cuda" else "cpu"}
            quantization = hf.BitsAndBytesConfig(**settings)
            model = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map=place)
            model = peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": is_reentrant})
            config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
            return peft.get_peft_model(model, config).train().to(device)

        return build

    return builder


def text(rows):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(32, (rows, 5)))


def loss(net, model, **batch):
    return net(**batch).loss


def test_qlora_is_captured_whole_and_its_frozen_weights_are_sent_once(qlora, devices):
    received = []

    def counted(net, model, **batch):
        virtual.traffic.clear()
        result = loss(net, model, **batch)
        received.append(virtual.traffic[1])
        return result

    net = assert_trains_like_one_device(qlora(NESTED_NF4, True), devices, text, rows=(6, 6), call=counted)
    assert fxdp.report(net).spread == 1
    frozen = sum(weight.nbytes for weight in net.parameters() if not weight.requires_grad)
    states = [weight.quant_state for weight in net.parameters() if isinstance(weight, bnb.nn.Params4bit)]
    scales = sum(part.nbytes for state in states for part in (state.absmax, state.state2.absmax, state.state2.code))
    _, first, _, second = received
    assert first - second >= frozen + scales


def test_qlora_is_replayed(qlora, graph_devices):
    net = assert_trains_like_one_device(qlora(FP4, False), graph_devices, text, rows=(6,) * 4, call=loss)
    assert fxdp.report(net).graph_replays > 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="paged and 8-bit optimizers need a GPU")
@pytest.mark.parametrize("optimizer", ["PagedAdamW8bit", "PagedAdamW32bit", "AdamW8bit"])
def test_the_replicas_follow_an_optimizer_that_writes_through_pointers(qlora, graph_devices, optimizer):
    settings = NESTED_NF4 | {"bnb_4bit_compute_dtype": torch.bfloat16}
    model = qlora(settings, False)(graph_devices[0])
    net, batch = fxdp.parallelize(model, graph_devices), {k: v.to(graph_devices[0]) for k, v in text(6).items()}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    stepper, losses = getattr(bnb.optim, optimizer)(trained, lr=0.05, min_8bit_size=1), []
    for _ in range(5):
        found = []
        for subject in (model, net):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                result = subject(**batch).loss
            result.backward()
            found.append((result, gradients(model)))
        assert_same(found[1], found[0], 3e-2)
        losses.append(result.item())
        stepper.step()
    assert losses[-1] < 0.95 * losses[0] and fxdp.report(net).graph_replays > 0


def linear(bits):
    if bits == 4:
        return bnb.nn.Linear4bit(64, 64, quant_type="nf4")
    return bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=6.0)


def with_outliers(rows):
    """Only the first and the last row have an outlier, each in a column of its own."""
    x = torch.randn(rows, 2, 64)
    x[0, 0, 3], x[-1, 1, 40] = 20, -9
    return (x.requires_grad_(),)


@pytest.mark.parametrize("form", ["graph", "islands"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_layer_with_a_bias(devices, bits, form):
    def forward(self, x):
        return self.head(self.layer(x if form == "graph" or x.sum().item() < 1e9 else -x))

    build = model_of(forward, layer=lambda _: linear(bits), head=lambda _: nn.Linear(64, 3))
    net = assert_trains_like_one_device(build, devices, with_outliers, rows=(7, 6), capture="auto", tolerance=1e-5)
    assert (fxdp.report(net).form, fxdp.report(net).spread) == (form, 1)


@pytest.mark.filterwarnings("ignore:fxdp can spread only")
@pytest.mark.parametrize(("bits", "share"), [(4, 1 / 2), (8, 1 / 3)])  # 8 bits take a second row for the outliers
def test_a_product_on_the_first_device_is_counted(devices, bits, share):
    def forward(self, x):
        return self.head(self.layer(x[:1] if x.sum().item() < 1e9 else x) + x)

    model = model_of(forward, layer=lambda _: linear(bits), head=lambda _: nn.Linear(64, 16))(devices[0])
    net = fxdp.parallelize(model, devices)
    net(torch.randn(4, 64).to(devices[0]))
    assert (fxdp.report(net).spread, fxdp.report(net).uncounted) == (share, ())
