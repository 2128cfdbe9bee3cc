"""Runs PyTorch networks through Kiln. See docs/pytorch.md."""

import torch
from torch._dynamo import register_backend

from kiln.torch._backend import backend
from kiln.torch._wrapper import CompiledNetwork, compile

__all__ = ["CompiledNetwork", "backend", "compile"]

# An installed package is listed through its entry point, and PyTorch refuses a name that it gets twice.
if "kiln" not in torch.compiler.list_backends():
    register_backend(backend, name="kiln")
