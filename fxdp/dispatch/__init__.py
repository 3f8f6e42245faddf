"""Serving the calls of a parallel module, each in the form that suits it."""

from torch import nn

from fxdp.dispatch.base import Dispatcher
from fxdp.dispatch.pipeline import PipelineDispatcher
from fxdp.dispatch.replicated import ReplicatedDispatcher
from fxdp.options import Options


def dispatcher_for(model: nn.Module, options: Options) -> Dispatcher:
    return (PipelineDispatcher if options.is_pipeline else ReplicatedDispatcher)(model, options)
