"""The objects through which Python calls declared code, and their stand-ins in a trace."""

from typing import Any

import torch

from fxdp._torch.graph import OpOverload
from fxdp._torch.names import declare, declare_attributes, find

OpOverloadPacket: Any = find("torch._ops.OpOverloadPacket")
declare("torch._dynamo.guards.GuardBuilder.ID_MATCH torch._dynamo.guards.install_guard")
declare_attributes("torch.library.CustomOpDef", "_name _namespace")


def operator_overloads(value: Any) -> list[Any] | None:
    """The overloads that ``value`` stands for, or ``None`` if it is no operator."""
    if isinstance(value, torch.library.CustomOpDef):
        return [getattr(getattr(torch.ops, value._namespace), value._name).default]
    if isinstance(value, OpOverloadPacket):
        return [getattr(value, name) for name in value.overloads()]
    return [value] if isinstance(value, OpOverload) else None


def operator_callees(operator: Any) -> list[Any]:
    """Each object whose call is a call of ``operator``."""
    overloads = operator_overloads(operator) or []
    packet = overloads[0].overloadpacket
    return [operator, *overloads, *[packet] * (len(packet.overloads()) == len(overloads))]


def guard_identity(variable: Any) -> None:
    """Have the trace hold only for as long as this very object is found where it is now."""
    guards = torch._dynamo.guards
    guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
