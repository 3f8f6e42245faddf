"""TorchScript's two entry points. torch 2.16 still has them, but no longer as attributes of ``torch.jit``."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
