"""Training a pipelined model beside a twin on one device."""

import copy

import torch
import transformers as hf
from torch import nn

import fxdp
from fxdp.virtual import counters
from tests.support.parity import assert_same, backward_from, gradients, tensors_in

WIDTH = 12


def chain_of(forward, **members):
    """A builder of a module with this forward, the equal layers ``a``, ``b`` and ``c``, and these further members."""

    def build():
        model = type("Model", (nn.Module,), {"forward": forward})()
        model.a, model.b, model.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        for name, make in members.items():
            setattr(model, name, make())
        return model

    return build


def in_order(self, x):
    return self.c(self.b(self.a(x).tanh()).tanh())


def vectors(rows):
    return {"x": torch.randn(rows, WIDTH)}


def llama(**settings):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | {"num_hidden_layers": 3} | settings))


def text(rows):
    ids, mask = torch.randint(3, 16, (rows, 4)), torch.arange(4) < torch.randint(2, 5, (rows, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def under_a_device_map(model, devices):
    import accelerate

    head = 0 if model.config.tie_word_embeddings else -1
    places = {"model.embed_tokens": 0, "model.rotary_emb": -1, "model.norm": -1, "lm_head": head}
    depth = len(model.model.layers)
    places |= {f"model.layers.{number}": number * len(devices) // depth for number in range(depth)}
    accelerate.dispatch_model(model, {name: str(devices[index]) for name, index in places.items()})


def on_the_cpu(value):
    return [tensor.detach().cpu() for tensor in tensors_in(value)]


def assert_pipelines_like_one_device(
    build, devices, inputs=vectors, *, place=None, call=None, rows=(12, 7, 1, 12), longest=0.65, **options
):
    """Compare outputs, gradients and state at each step. Returns the model, which is parallel in place.

    Without ``place``, fxdp places the layers. The last step may take ``longest`` of its work's time.
    """
    torch.manual_seed(0)
    model, tolerance = build(), options.pop("tolerance", 1e-4)
    twin = copy.deepcopy(model).to(devices[0])
    if place:
        place(model, devices)
    fxdp.parallelize_(model, devices, **({} if place else {"pipeline": True}), **options)
    homes = [weight.device for weight in model.parameters()]
    for number, count in enumerate(rows):
        batch, found = inputs(count), []
        for own in (twin, model):
            own.zero_grad()
            counters.products.clear(), counters.clocks.clear()
            given = {name: value.to(devices[0], copy=True) for name, value in batch.items()}
            backward_from(result := call(own, **given) if call else own(**given))
            unused = [name for name, grad in gradients(own).items() if grad is None]
            found.append((on_the_cpu([result, gradients(own), own.state_dict()]), unused))
            with torch.no_grad():
                for weight in (weight for weight in own.parameters() if weight.grad is not None):
                    weight -= 0.01 * weight.grad / (1 + weight.grad.norm())
        assert_same(found[1], found[0], tolerance, f"step {number}")
    assert homes == [weight.device for weight in model.parameters()] and set(homes) == set(devices)
    if longest:
        assert fxdp.report(model).form == "pipeline", fxdp.report(model).reason
    if longest and devices[0].type == "vdev":
        assert max(counters.clocks.values()) <= longest * counters.products.total()
    return model
