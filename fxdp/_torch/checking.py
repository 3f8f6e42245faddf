"""Intercepting ATen kernels, for `fxdp.check`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fxdp._torch.graph import OpOverload
from fxdp._torch.names import declare

declare("torch.library._scoped_library torch._C.DispatchKey.Meta torch._C.DispatchKey.BackendSelect")


@contextmanager
def intercepted(kernels: Mapping[OpOverload, Callable]) -> Iterator[None]:
    """Put ``kernels`` before the real ones, on every device and thread. One that returns `NotImplemented` passes on.

    Unlike a dispatch mode, this changes neither what Dynamo traces nor whether CUDA graphs are used.
    """
    keys = torch._C.DispatchKey

    def before(op: OpOverload, kernel: Callable) -> Callable:
        def call(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            result = NotImplemented if keyset.has(keys.Meta) else kernel(*args, **kwargs)
            if result is NotImplemented:
                return op.redispatch(keyset.remove(keys.BackendSelect), *args, **kwargs)
            return result

        return torch.compiler.disable(call)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, before(op, kernel), "BackendSelect", with_keyset=True)
        yield
