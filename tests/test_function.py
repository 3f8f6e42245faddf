"""`parallelize` on a function that uses several models."""

import copy
import functools
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import virtual
from tests.support.parity import assert_same, assert_work_is_shared, gradients, saved_and_loaded


def networks(device="cpu"):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(2))
    return nn.ModuleList(layers).to(device)


def distil(student, teacher, x):
    with torch.no_grad():
        wanted = teacher(x).softmax(1)
    return F.kl_div(student(x).log_softmax(1), wanted, reduction="batchmean")


def distillation(models):
    student, teacher = models
    return lambda x: distil(student, teacher, x)


def gan(models):
    """It runs backward and an optimizer itself, so it cannot be one graph."""
    generator, critic = models
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)

    def step(x):
        fake = generator(x)
        (F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(x)).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return F.softplus(-critic(fake)).mean()

    return step


def named(function):
    return {row.location: row.found for row in fxdp.report(function).rows if row[0] == "function"}


@pytest.mark.parametrize(("make", "form"), [(distillation, "graph"), (gan, "islands")])
def test_it_gives_one_devices_result_in_each_mode(devices, make, form):
    models, twins = networks(), networks(devices[0])
    step, plain = fxdp.parallelize(make(models), devices), make(twins)
    for modes in [(True, True), (True, False), (False, False), (True, True)]:
        x, found = torch.randn(7, 4).to(devices[0]), []
        for function, own in ((plain, twins), (step, models)):
            own.zero_grad()
            for module, mode in zip(own, modes, strict=True):
                module.train(mode)
            needed = sum(virtual.products.values())
            virtual.products.clear()
            (loss := function(x)).backward()
            found.append((loss, gradients(own), copy.deepcopy(dict(own.state_dict()))))
        assert_work_is_shared(devices, needed)
        assert_same(found[1], found[0])
        assert fxdp.report(step).form == form
        assert ["training" in text for text in named(step).values()].count(True) == sum(modes)


TEACHER = None


def of_a_global(x):
    return TEACHER(x)


@fxdp.parallelize(devices=["cpu", "cpu"])
def decorated(x, scale=2):
    """Scores."""
    return of_a_global(x) * scale


def test_a_decorated_function_follows_globals_that_are_set_later(monkeypatch):
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scores.")
    assert str(inspect.signature(decorated)) == "(x, scale=2)"
    assert pickle.loads(pickle.dumps(decorated)) is decorated is copy.deepcopy(decorated)
    x = torch.randn(7, 4)
    for model in networks().eval():
        monkeypatch.setitem(globals(), "TEACHER", model)
        assert_same(decorated(x), model(x) * 2)
        assert named(decorated) == {"TEACHER": "Sequential in evaluation mode"}
    assert fxdp.check(decorated, x).ok


class Recipe:
    def __init__(self, models):
        self.models, self.unused = dict(zip(("student", "teacher"), models, strict=True)), nn.Linear(1, 1)

    def loss(self, x):
        return distil(self.models["student"], self.models["teacher"], x)

    __call__ = loss


def assert_check_compares_gradients(function, *args):
    result = fxdp.check(function, *args)
    assert result.ok and result.is_parallel and "There were no gradients to compare." not in result.notes


IN_A_DICT = ["self.models['student']", "self.models['teacher']"]


@pytest.mark.parametrize(
    ("make", "given", "names"),
    [
        (distillation, 0, ["student", "teacher"]),
        (lambda models: functools.partial(distil, *models), 0, ["student", "teacher"]),
        (lambda models: distil, 2, ["student", "teacher"]),
        (lambda models: Recipe(models).loss, 0, IN_A_DICT),
        (Recipe, 0, IN_A_DICT),
        (lambda models: torch.enable_grad()(distillation(models)), 0, ["student", "teacher"]),
    ],
    ids=["closure", "partial", "arguments", "method", "object", "decorated"],
)
def test_it_finds_moves_and_names_the_modules(devices, make, given, names):
    models, x = networks(), torch.randn(7, 4).to(devices[0])
    step, expected = fxdp.parallelize(make(models), devices), distil(*networks(devices[0]), x)
    virtual.products.clear()
    assert_same(step(*models[:given], x), expected)
    assert all(virtual.products[device.index] for device in devices)
    assert sorted(named(step)) == names
    assert {weight.device for weight in models.parameters()} == {devices[0]}
    assert_check_compares_gradients(step, *models[:given], x)


def test_it_decorates_a_method(devices):
    class Parallel(Recipe):
        loss = fxdp.parallelize(Recipe.loss)

    recipe, x = Parallel(networks()), torch.randn(7, 4).to(devices[0])
    assert_same(recipe.loss(x), distil(*networks(devices[0]), x))
    assert fxdp.report(recipe.loss).spread == 1 and list(named(recipe.loss)) == IN_A_DICT
    assert_check_compares_gradients(recipe.loss, x)


def test_a_model_that_the_user_keeps_on_the_cpu_stays_there(devices):
    held = types.SimpleNamespace(model=networks(devices[0])[0].eval(), average=networks()[1].eval())

    def step(x):
        return held.model(x) + held.average(x.cpu()).to(x.device)

    x = torch.randn(7, 4).to(devices[0])
    expected = step(x)
    assert_same(fxdp.parallelize(step, devices)(x), expected)
    assert held.average[0].weight.is_cpu


def test_bad_input_moves_nothing(devices):
    models = networks()
    with pytest.raises(fxdp.FxdpError, match="in_dims names 'y'"):
        fxdp.parallelize(distillation(models), devices, in_dims={"y": None})
    assert models[0][0].weight.is_cpu
    with pytest.raises(fxdp.FxdpError, match="parallel already"):
        fxdp.parallelize(decorated)


class Learner(nn.Module):
    """Its step reads an attribute named ``step``, which is also the name of the parallel function."""

    def __init__(self, devices=None):
        super().__init__()
        self.models = networks(devices[0] if devices else "cpu")
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.step = fxdp.parallelize(self.update, devices) if devices else self.update

    def update(self, x):
        self.optimizer.zero_grad()
        (loss := distil(*self.models, x)).backward()
        self.optimizer.step()
        return loss

    @staticmethod
    @fxdp.parallelize(devices=["cpu", "cpu"])
    def double(x):
        return 2 * x


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_model_that_holds_its_parallel_method_can_be_copied(duplicate):
    learner, plain, x = Learner(["cpu", "cpu"]), Learner(), torch.randn(7, 4)
    assert_same(learner.step(x), plain.step(x))
    other, expected = duplicate(learner), plain.step(x)
    assert_same(other.step(x), expected)
    assert_same(learner.step(x), expected)
    assert duplicate(Learner.double) is Learner.double


def test_a_copy_that_is_put_on_the_cpu_stays_there(devices):
    average, x = copy.deepcopy(Learner(devices)).cpu(), torch.randn(7, 4)
    assert_same(average.step(x), Learner().step(x))


def test_it_may_reach_itself(devices):
    class Holder:
        def __init__(self, wrap):
            self.model = networks(devices[0])[0]
            self.step = wrap(self.repeat)

        def repeat(self, x, times):
            return self.step(self.model(x), times - 1) if times else x

    ours, plain = Holder(fxdp.parallelize(devices=devices)), Holder(lambda method: method)
    x = torch.randn(7, 4).to(devices[0])
    assert_same(ours.step(x, 2), plain.step(x, 2))
    assert list(named(ours.step)) == ["self.model"]


@pytest.mark.parametrize("make", [lambda models: Recipe(models).loss, Recipe, lambda m: functools.partial(distil, *m)])
def test_as_a_class_attribute_only_a_function_is_bound(devices, make):
    owner, x = type("Owner", (), {"loss": fxdp.parallelize(make(networks()), devices)})(), torch.randn(7, 4)
    assert_same(owner.loss(x.to(devices[0])), distil(*networks(devices[0]), x.to(devices[0])))


@pytest.mark.parametrize("is_opened", [False, True])
def test_a_call_keeps_no_argument_alive(devices, is_opened):
    def loss(models, x):
        return None if is_opened and x.isnan().any() else distil(*models, x)

    step, models = fxdp.parallelize(loss, devices), networks()
    step(models, torch.randn(7, 4).to(devices[0])).backward()
    references = [weakref.ref(part) for part in (*models.modules(), *models.parameters())]
    del models
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert fxdp.report(step).spread > 0.5


def test_a_model_on_the_cpu_that_comes_later_stays_there(devices):
    model, average = networks(devices[0])[0].eval(), networks()[1].eval()

    def step(other, x):
        return model(x) + other(x.cpu()).to(x.device)

    x = torch.randn(7, 4).to(devices[0])
    expected = step(average, x)
    assert_same(fxdp.parallelize(step, devices)(average, x), expected)
    assert average[0].weight.is_cpu


def test_a_template_on_the_meta_device_stays_there(devices):
    template, model, x = networks("meta")[0], networks()[0], torch.randn(7, 4).to(devices[0])
    step = fxdp.parallelize(lambda x: model(x) * len(template), devices)
    assert_same(step(x), networks(devices[0])[0](x) * len(template))


@pytest.mark.parametrize("parallelize", [fxdp.parallelize, fxdp.parallelize_])
def test_a_model_that_is_parallel_already_keeps_its_devices(devices, parallelize, released):
    def make(student, teacher):
        return lambda x: student(x) + teacher(x.to(devices[1])).to(x.device)

    (student, teacher), x = networks(), torch.randn(7, 4).to(devices[0])
    step = fxdp.parallelize(make(student, parallelize(teacher, devices[1:])), devices)
    assert_same(step(x), make(networks(devices[0])[0], networks(devices[1])[1])(x))
