"""fxdp's own declarations for well-known libraries: one module each, loaded once the user has imported that library.

To add one, write a module here that calls `fxdp.declared.registry.declare`, and list it below.
"""

import sys
from importlib import import_module

# For each module here, the module of the library that it waits for.
_WAITING: dict[str, str] = {
    "bitsandbytes": "bitsandbytes.nn",
    "causal_masks": "transformers.masking_utils",
    "checkpoint": "torch.utils.checkpoint",
    "detectors": "torchvision.models.detection",
    "flex_attention": "torch.nn.attention.flex_attention",
    "torchvision": "torchvision.ops",
    "transformers": "transformers.integrations.moe",
    "trl": "trl.kernels.chunked_logprob",
}


def load() -> None:
    """Make the declarations for every library that has been imported by now."""
    for name, library in list(_WAITING.items()):
        if sys.modules.get(library) is not None:
            import_module(f"{__name__}.{name}")
            _WAITING.pop(name, None)
