"""Reaching a method of the model by its dotted path."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fxdp.errors import FxdpError


def follow(root: Any, path: str) -> Any:
    """The attribute at ``path``; ``root`` itself if that is empty. Dynamo traces this."""
    for name in path.split(".") if path else ():
        root = getattr(root, name)
    return root


def require_method(model: nn.Module, path: Any) -> None:
    if not isinstance(path, str) or not path:
        raise FxdpError(f'{path!r:.60} is not the name of a method. Give a string, as in net.run("encode", x).')
    try:
        found = follow(model, path)
    except AttributeError as error:
        raise FxdpError(
            f'The model has no method {path!r}: {error}. Name it as in "encode" or "decoder.step".'
        ) from None
    if not callable(found):
        raise FxdpError(f"The model's {path!r} is a {type(found).__name__}, not a method. Read it from net directly.")


class Method(nn.Module):
    """Plays a model whose ``forward`` is another method of ``model``, which is looked up anew at each call."""

    def __init__(self, model: nn.Module, path: str) -> None:
        super().__init__()
        self.model, self.path = model, path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method, but not by way of ``nn.Module``, whose global hooks would see one call too many."""
        return follow(self.model, self.path)(*args, **kwargs)

    @property
    def forward(self) -> Callable:  # type: ignore[override]
        found = follow(self.model, self.path)
        return found.forward if isinstance(found, nn.Module) else found

    @property
    def training(self) -> bool:
        return self.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        """The mode is the model's."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """The model's modules, so that reports name everything by its path in the user's model."""
        return self.model.named_modules(*args, **kwargs)
