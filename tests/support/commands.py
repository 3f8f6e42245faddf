"""Running fxdp's commands, and reading what they print."""

import os
import subprocess
import sys

from fxdp.cli import doctor
from tests.support import ROOT

PRELUDE = "import torch\nfrom torch import nn\n"


def python(*arguments, cwd=ROOT):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def statuses(out):
    return {line[:16].strip(): line[16:28].strip() for line in out.splitlines() if line[:16].strip() in doctor.CHECKS}
