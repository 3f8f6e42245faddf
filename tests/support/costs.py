"""Other cost models, so that small test models take the paths of large ones."""

from dataclasses import replace

from fxdp import costs

SPREAD_ALL = {"island_multiply_adds": 0, "lazy_function_bytes": 0}


def change_costs(setattr, **changes):
    """Change these numbers for the nets that are made from now on, on every kind of device."""
    setattr(costs, "GPU", replace(costs.GPU, **changes))
    setattr(costs, "BY_DEVICE_TYPE", {kind: replace(own, **changes) for kind, own in costs.BY_DEVICE_TYPE.items()})


def use_gpu_costs(setattr, **changes):
    """Give every kind of device the cost model of GPUs, with these changes."""
    setattr(costs, "BY_DEVICE_TYPE", {})
    change_costs(setattr, **changes)
