"""What fxdp raises and warns with."""


class FxdpError(Exception):
    """Base of every error that fxdp raises itself."""


class CaptureError(FxdpError):
    """The model cannot be turned into one graph."""


class FxdpWarning(UserWarning):
    """fxdp cannot keep part of its promise for this model; the message names the fix."""
