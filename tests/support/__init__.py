"""What the tests share. Their comparison with one device, in ``parity``, uses none of fxdp's own."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
