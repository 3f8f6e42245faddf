"""The private parts of torch that fxdp leans on. No other module names one.

Each is declared by `names.find` or `names.declare`, and `check_torch` looks them all up at first use.
"""

# ruff: noqa: F403
from fxdp._torch.attention import *
from fxdp._torch.checking import *
from fxdp._torch.compiled_calls import *
from fxdp._torch.cuda_graphs import *
from fxdp._torch.dynamo import *
from fxdp._torch.eager import *
from fxdp._torch.fakes import *
from fxdp._torch.generators import *
from fxdp._torch.graph import *
from fxdp._torch.identities import *
from fxdp._torch.inductor import *
from fxdp._torch.interpreter import *
from fxdp._torch.islands import *
from fxdp._torch.modules import *
from fxdp._torch.names import *
from fxdp._torch.observing import *
from fxdp._torch.older_graphs import *
from fxdp._torch.operators import *
from fxdp._torch.patches import *
from fxdp._torch.repeating import *
from fxdp._torch.retargeting import *
from fxdp._torch.subclass import *
from fxdp._torch.torchscript import *
from fxdp._torch.variables import *
from fxdp._torch.virtual import *
