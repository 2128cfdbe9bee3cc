"""Stands in for onnxruntime.InferenceSession."""

import importlib.util
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from kiln import _compiler
from kiln._cache import Cache, default_folder, key_of
from kiln._errors import CompileError, InputError, UnavailableError
from kiln._module import Module, load, require_known
from kiln._session_options import CPU, Provider, choose_provider, overridden_shapes, refuse_unhonoured
from kiln._tensors import Array

_LARGEST_SHAPE_BYTES = 1024  # A larger initializer is a weight, and decides no shape.


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _read(path: Path, name: str) -> Any:
    if importlib.util.find_spec("onnx") is None:
        raise UnavailableError("InferenceSession needs the package onnx, which Kiln's `onnx` extra installs")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load_from_string(path.read_bytes())
    except DecodeError:
        raise CompileError(f"{name}: this is not an ONNX model") from None


def _external_files(model: Any, folder: Path) -> list[Path]:
    from onnx.external_data_helper import _get_all_tensors

    entries = (entry for tensor in _get_all_tensors(model) for entry in tensor.external_data)
    paths = {(folder / entry.value) for entry in entries if entry.key == "location"}
    return sorted(
        path for path in paths if path.is_file()
    )  # The compiler says what is wrong with the others.


def _without_weights(model: Any) -> Any:
    """A copy, since a message frees no memory until it goes."""
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > _LARGEST_SHAPE_BYTES:
            tensor.ClearField("raw_data")
    return type(model).FromString(model.SerializeToString())


def _describe(value: Any, symbols: set[str]) -> NodeArg:
    """symbols: those that the model names, as against those that shape inference makes up."""
    from onnx import TensorProto

    tensor = value.type.tensor_type
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param
        if dim.dim_param in symbols
        else None
        for dim in tensor.shape.dim
    ]
    return NodeArg(value.name, f"tensor({TensorProto.DataType.Name(tensor.elem_type).lower()})", shape)


class InferenceSession:
    """Compiles the model into the shared cache, unless it is there. See docs/python.md."""

    def __init__(
        self,
        path_or_bytes: _compiler.File | bytes | _compiler.ModelProto,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise InputError(f"Kiln cannot honour the argument {next(iter(others))}; leave it out")
        self._placement = choose_provider(providers or (), provider_options)
        with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
            if isinstance(path_or_bytes, str | os.PathLike):
                path = Path(path_or_bytes)
            elif isinstance(path_or_bytes, bytes | _compiler.ModelProto):
                path = Path(scratch, "model.onnx")
                path.write_bytes(
                    path_or_bytes if isinstance(path_or_bytes, bytes) else path_or_bytes.SerializeToString()
                )
            else:
                raise InputError(
                    f"give a path, bytes or an onnx.ModelProto, not a {type(path_or_bytes).__name__}"
                )
            self._model = _without_weights(_read(path, path.name))
            self.module = self._find_or_compile(path, sess_options)
        self._types = {port.name: port.dtype for port in self.module.inputs}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        if run_options is not None and (run_options.terminate or run_options.only_execute_path_to_fetches):
            raise InputError("Kiln cannot honour the run options terminate and only_execute_path_to_fetches")
        if output_names:
            require_known(output_names, self.module.outputs, "output")
        feeds = {
            name: np.array(value, self._types.get(name)) if isinstance(value, list) else value
            for name, value in input_feed.items()
        }
        results = self.module.run(feeds)
        return [results[name] for name in output_names or (port.name for port in self.module.outputs)]

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(value, self._symbols) for value in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(value, self._symbols) for value in self._inferred_outputs]

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._placement.provider, CPU]))

    def get_modelmeta(self) -> ModelMetadata:
        model, graph = self._model, self._model.graph
        return ModelMetadata(
            model.producer_name,
            graph.name,
            graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    @cached_property
    def _weight_names(self) -> list[str]:
        graph = self._model.graph
        return [
            each.name
            for each in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
        ]

    @cached_property
    def _inputs(self) -> list[Any]:
        weights = set(self._weight_names)
        return [value for value in self._model.graph.input if value.name not in weights]

    @cached_property
    def _symbols(self) -> set[str]:
        graph = self._model.graph
        values = *graph.input, *graph.output, *graph.value_info
        return {dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim} - {""}

    @cached_property
    def _inferred_outputs(self) -> list[Any]:
        from onnx.shape_inference import infer_shapes

        return list(infer_shapes(self._model).graph.output)

    def _pin_overridden_sizes(self, options: Any) -> dict[str, int]:
        """Returns them by their symbols."""
        pinned: dict[str, int] = {}
        for value, shape in zip(self._inputs, overridden_shapes(options, self._inputs), strict=True):
            for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
                if isinstance(size, int) and not dim.HasField("dim_value"):
                    pinned |= {dim.dim_param: size} if dim.dim_param else {}
                    dim.dim_value = size
        return pinned

    def _find_or_compile(self, path: Path, options: Any) -> Module:
        compiling, threads = dict(self._placement.compile_options), 0
        if options is not None:
            refuse_unhonoured(options, self._weight_names)
            compiling["dims"], threads = self._pin_overridden_sizes(options), options.intra_op_num_threads
        cache = Cache(default_folder("sessions"))
        facts = sorted((name, value) for name, value in compiling.items() if value)
        key = key_of(facts, [path, *_external_files(self._model, path.parent)])
        loader = partial(load, threads=threads, **self._placement.load_options)
        write = partial(_compiler.compile, path, flags=[f"--cache-dir={cache.kernels}"], **compiling)
        return cache.find(key, loader) or cache.add(key, write, loader)
