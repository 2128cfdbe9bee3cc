"""Kiln as an `onnx.backend`, so that ONNX's own test runner can drive it.

onnx.backend.test.BackendTest(kiln.backend, __name__)
"""

import ctypes
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import kiln
from kiln._tensors import Array

_INTEGERS_WITHIN_A_BYTE = {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}


def _widened(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(_INTEGERS_WITHIN_A_BYTE.get(array.dtype.name, array.dtype), copy=False)


def _as_declared(array: Array, declaration: onnx.ValueInfoProto) -> Array:
    element_type = declaration.type.tensor_type.elem_type
    dtype = helper.tensor_dtype_to_np_dtype(element_type) if element_type else array.dtype
    return array.astype(dtype) if dtype.name in _INTEGERS_WITHIN_A_BYTE else array


class KilnRep(BackendRep):
    """A prepared model. Where an input decides a rank or an axis, each new value of it is a new compile."""

    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        kind, _, number = device.partition(":")
        self._model = model
        self._device = int(number or 0)
        self._options = {"target": kind.lower(), **options}
        weights = {tensor.name for tensor in model.graph.initializer}
        weights |= {tensor.values.name for tensor in model.graph.sparse_initializer}
        self._names = [value.name for value in model.graph.input if value.name not in weights]
        self._constants: dict[str, Array | None] = {}
        self._module = self._try_compile()

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(values) != len(self._names):
                raise kiln.InputError(f"the model takes {self._names}, and not {len(values)} inputs")
            inputs = dict(zip(self._names, values, strict=True))
        arrays = {name: _widened(value) for name, value in inputs.items()}
        module = self._module_for(arrays)
        results = module.run({name: array for name, array in arrays.items() if name not in self._constants})
        outputs = self._model.graph.output
        named = namedtupledict("Outputs", [output.name for output in outputs])
        return named(*(_as_declared(results[output.name], output) for output in outputs))  # type: ignore[no-any-return]

    def _module_for(self, arrays: Mapping[str, Array]) -> kiln.Module:
        while True:
            if missing := [name for name in self._constants if name not in arrays]:
                raise kiln.InputError(f"the inputs lack {missing}")
            is_current = all(np.array_equal(value, arrays[name]) for name, value in self._constants.items())
            if self._module is not None and is_current:
                return self._module
            self._module = None
            self._constants = {name: arrays[name].copy() for name in self._constants}
            self._module = self._try_compile()

    def _try_compile(self) -> kiln.Module | None:
        """None if the compiler asks for more constants, which it notes."""
        with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
            try:
                path = kiln.compile(
                    self._model, Path(folder, "model.so"), constants=self._constants, **self._options
                )
            except kiln.CompileError as error:
                asked = {name for name in self._names if f"--const {name}=" in str(error)} - set(
                    self._constants
                )
                if not asked:
                    raise
                self._constants |= dict.fromkeys(sorted(asked))
                return None
            return kiln.load(path, device=self._device)


class KilnBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> KilnRep:
        """`options` go to `kiln.compile`."""
        # ONNX's runner passes its tolerances along with them.
        return KilnRep(model, device, {name: options[name] for name in options.keys() - {"rtol", "atol"}})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: object = None,
        opset_version: int | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = opset_version or onnx.defs.get_schema(node.op_type, domain=node.domain).since_version
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(node.domain, version)],
        )
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.partition(":")[0]
        try:
            return kind == "CPU" or (kind == "CUDA" and ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
        except OSError:
            return False


is_compatible = KilnBackend.is_compatible
prepare = KilnBackend.prepare
run_model = KilnBackend.run_model
run_node = KilnBackend.run_node
supports_device = KilnBackend.supports_device
