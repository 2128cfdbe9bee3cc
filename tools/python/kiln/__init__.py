"""Compiles ONNX models ahead of time, and runs the modules. See docs/python.md."""

from kiln._compiler import compile
from kiln._decoder import Decoder
from kiln._errors import CompileError, InputError, KilnError, UnavailableError
from kiln._module import Binding, Module, Port, load

__all__ = [
    "Binding",
    "CompileError",
    "Decoder",
    "InputError",
    "KilnError",
    "Module",
    "Port",
    "UnavailableError",
    "compile",
    "load",
]
