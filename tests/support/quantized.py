"""Running bitsandbytes in tests."""

import pytest

NESTED_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def skip_compilation(monkeypatch):
    """On devices that it does not know, bitsandbytes would compile its kernels for each shape, which takes minutes."""
    ops = pytest.importorskip("bitsandbytes.backends.default.ops")
    for name, function in vars(ops).items():
        if name.startswith("_dequantize") and hasattr(function, "__wrapped__"):
            monkeypatch.setattr(ops, name, function.__wrapped__)
