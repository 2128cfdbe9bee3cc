"""Compiles ONNX models ahead of time, and runs the modules. See docs/python.md."""

import importlib
from types import ModuleType

from kiln._compiler import compile
from kiln._decoder import Decoder
from kiln._errors import CompileError, InputError, KilnError, OutOfMemoryError, UnavailableError
from kiln._module import Binding, Module, Port, load
from kiln._segment import segment
from kiln._session import InferenceSession

__all__ = [
    "Binding",
    "CompileError",
    "Decoder",
    "InferenceSession",
    "InputError",
    "KilnError",
    "Module",
    "OutOfMemoryError",
    "Port",
    "UnavailableError",
    "compile",
    "load",
    "segment",
]


def __getattr__(name: str) -> ModuleType:
    """PyTorch is optional and slow to import, so these are loaded when they are first named."""
    if name in ("nnunet", "torch"):
        return importlib.import_module(f"kiln.{name}")
    raise AttributeError(f"module 'kiln' has no attribute {name!r}")
