"""What virtual devices raise. Each is also the built-in type that code written for CUDA would catch."""

from fxdp.errors import FxdpError


class DeviceMismatchError(FxdpError, RuntimeError):
    """One operator was given tensors that live on different devices."""


class DeviceUnavailableError(FxdpError, RuntimeError):
    """The virtual device does not exist, or cannot exist in this process."""


class DeviceCountError(FxdpError, ValueError):
    """The number of virtual devices is not one that torch can index."""


class UnsupportedTensorError(FxdpError, NotImplementedError):
    """The tensor is of a kind that virtual devices cannot hold."""
