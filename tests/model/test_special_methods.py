"""A model, its arguments and its results may hold objects whose special methods raise, as e3nn's tuples do."""

import dataclasses
import weakref
from collections import OrderedDict, UserDict, deque

import pytest
import torch
from torch import nn

import fxdp
from fxdp import tree, virtual
from tests.support.parity import assert_same, gradients

pytestmark = [pytest.mark.usefixtures("released"), pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")]

METHODS = """
    __len__ __iter__ __reversed__ __contains__ __getitem__ __bool__ __eq__ __ne__ __hash__ __getattr__ __repr__ __str__
    __format__ __copy__ __deepcopy__ __reduce_ex__ items keys values
"""


def refuse(*args, **kwargs):
    raise NotImplementedError


@dataclasses.dataclass
class Record:
    value: int = 1


def refusing(base, **members):
    return type(f"Refusing{base.__name__}", (base,), dict.fromkeys(METHODS.split(), refuse) | members)


def odd_objects():
    """One of each kind that fxdp enters, and some that are not what they claim to be."""
    containers = [refusing(base)([10, 20]) for base in (tuple, list, set, deque)]
    mappings = [refusing(base)() for base in (dict, OrderedDict, UserDict)]
    plain = [refusing(object)(), refusing(object, __slots__=("unset",))(), refusing(Record)(), refusing(str)("cpu")]
    disguised = [refusing(object, __class__=kind)() for kind in (list, dict, tuple)]
    hidden = [refusing(object, __class__=property(refuse))(), refusing(object, __getattribute__=refuse)()]
    key = refusing(object, __hash__=object.__hash__)()
    return [*containers, *mappings, *plain, *disguised, *hidden, weakref.proxy(Record()), {key: 1}]


class Model(nn.Module):
    def __init__(self, is_opened):
        super().__init__()
        self.layer, self.is_opened, self.held = nn.Linear(4, 3), is_opened, odd_objects()
        self.symmetry = refusing(tuple)((1, -1))

    def forward(self, x, extra=None):
        output = self.layer(x)
        if self.is_opened and output.sum().isnan():
            raise ValueError
        return output, extra


def as_function(model, devices):
    held = odd_objects()
    return fxdp.parallelize(lambda x, extra=None: (model(x, extra), held)[0], devices)


WRAPPERS = {
    "graph": fxdp.parallelize,
    "islands": fxdp.parallelize,
    "replica": lambda model, devices: fxdp.parallelize(model, devices, capture="eager"),
    "in place": fxdp.parallelize_,
    "function": as_function,
    "drop-in": fxdp.DataParallel,
}


def check_step(name, devices, *extra):
    """Returns what came back in the place of ``extra``."""
    model, x = Model(name == "islands").to(devices[0]), torch.randn(6, 4).to(devices[0])
    (expected := model(x)[0]).sum().backward()
    expected_gradients = gradients(model)
    model.zero_grad()
    net = WRAPPERS[name](model, devices)
    virtual.products.clear()
    output, returned = net(x, *extra)
    output.sum().backward()
    assert_same((output, gradients(model)), (expected, expected_gradients))
    assert all(virtual.products[device.index] for device in devices)
    assert str(fxdp.report(net))
    return returned


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_model_may_hold_them(devices, name):
    check_step(name, devices)


@pytest.mark.parametrize("name", ["graph", "islands", "replica", "in place"])  # the drop-in scatters as stock does
def test_they_may_be_arguments_and_results(devices, name):
    given = odd_objects()
    assert list(map(id, check_step(name, devices, given))) == list(map(id, given))


class Pair(tuple):
    def __new__(cls, first, second=None):
        return super().__new__(cls, (first, second))


@pytest.mark.parametrize("base", [tuple, list, dict, OrderedDict, object])
def test_tensors_within_them_are_found_and_replaced(base):
    old, new = torch.zeros(1), torch.ones(1)
    container = refusing(base)([(0, old)]) if base is not object else refusing(object)()
    vars(container)["note"] = old if base is object else "kept"
    mapped = tree.map_leaves(lambda leaf: new if leaf is old else leaf, container)
    assert type(mapped) is type(container) and vars(mapped).keys() == {"note"}
    assert [id(tensor) for tensor in tree.tensors([container, mapped])] == [id(old), id(new)]


def test_a_tuple_whose_constructor_takes_the_items_one_by_one_keeps_them():
    assert tree.map_leaves(lambda number: number + 1, Pair(1, 2)) == Pair(2, 3)
