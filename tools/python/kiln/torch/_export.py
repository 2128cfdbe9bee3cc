"""From one call of a captured graph to an ONNX file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from onnx_ir import DataType
from torch import Tensor

from kiln._errors import CompileError
from kiln.torch import _exporter_gaps
from kiln.torch._captured import STRIDED_READ, Call
from kiln.torch._products import nodes_of

aten = torch.ops.aten
_RANDOM_OPS = ("Bernoulli", "Multinomial", "Random")
_PRODUCTS = ("Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
_PRECISIONS = {DataType.FLOAT16: "fp16", DataType.BFLOAT16: "bf16"}
_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Exported:
    guards: list[str]
    """For which of the call's varying sizes the file holds, as expressions of PyTorch's."""
    dims: dict[str, tuple[int, int, int]]
    precision: str | None
    """That of the products that are narrower than f32."""
    wide_products: list[str]


class _PureFunction(torch.nn.Module):
    """Its outputs end with the new values of the arguments that the graph writes to."""

    def __init__(self, call: Call, widens: bool) -> None:
        super().__init__()
        self.graph, self.training, self.widens = call.graph.module, False, widens
        self.captured, self.places, self.constants = call.graph, list(call.inputs), call.constants
        self.weights = list(call.weights)
        for place, weight in call.weights.items():
            plain = weight.detach().as_subclass(Tensor)
            self.register_buffer(f"weight{place}", plain.clone() if weight.is_inference() else plain)
        # An export ignores the autocast around it.
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        ]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        captured = self.captured
        values: dict[int, Any] = dict(zip(self.places, inputs, strict=True))
        values |= {place: values[place].shape[0] for place in captured.integers if place in values}
        values |= {place: getattr(self, f"weight{place}") for place in self.weights} | self.constants
        values |= {place: values[tensor].shape[axis] for place, (tensor, axis) in captured.axis_sizes.items()}
        values |= {place: values[place].clone() for place in captured.written}
        with ExitStack() as stack:
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            results = self.graph(*map(values.__getitem__, captured.used))
        outputs = [_as_tensor(result) for result in results] + [values[place] for place in captured.written]
        return (
            [y.to(torch.promote_types(y.dtype, torch.float32)) for y in outputs] if self.widens else outputs
        )


def _as_tensor(value: Any) -> Tensor:
    types = {torch.SymFloat: torch.float64, float: torch.float64, torch.SymBool: torch.bool}
    return (
        value
        if isinstance(value, Tensor)
        else torch.scalar_tensor(value, dtype=types.get(type(value), torch.int64))
    )


def _traced(
    network: torch.nn.Module, examples: Any, dynamic_shapes: Any = None
) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(network, examples, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise CompileError(f"torch.export cannot trace the network: {error}") from error


def _trace(function: _PureFunction, call: Call) -> torch.export.ExportedProgram:
    examples = tuple(torch.empty_like(x.as_subclass(Tensor)) for x in call.inputs.values())
    axes = [dict.fromkeys(call.graph.varying_axes[place], torch.export.Dim.AUTO) for place in call.inputs]
    return _traced(function, examples, (tuple(axes),) if any(axes) else None)


def _guards_of(program: torch.export.ExportedProgram, call: Call) -> str:
    names = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    pairs = zip(call.inputs, examples, strict=True)
    sizes = [example.shape[axis] for place, example in pairs for axis in call.graph.varying_axes[place]]
    return str(
        (sizes and examples[0].fake_mode.shape_env.produce_guards_expression(sizes, ignore_static=False))
        or True
    )


def _refuse_what_onnx_would_change(program: torch.export.ExportedProgram) -> None:
    for node in nodes_of(program.graph_module):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        named = (
            dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False))
            | node.kwargs
        )
        updates_statistics = named.get("use_input_stats") and named.get("running_mean") is not None
        if named.get("train") or named.get("training") or updates_statistics:
            raise CompileError(f"{node.target} is in training mode, and Kiln only infers; call net.eval()")
        if node.target is aten.as_strided.default and not node.args[0].meta["val"].is_contiguous():
            raise CompileError(STRIDED_READ)


def _refuse_effects(program: torch.onnx.ONNXProgram) -> None:
    signature = program.exported_program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise CompileError(
            f"the network writes to {changed[0]} where PyTorch does not count it; work on a clone"
        )
    for node in program.model.graph.all_nodes():
        if node.op_type.startswith(_RANDOM_OPS):
            raise CompileError(
                f"the network draws random numbers ({node.op_type}), and a module cannot draw PyTorch's; "
                "pass them as an input, or draw them in a function under torch.compiler.disable"
            )


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own internals, such as of torchvision's ops, in every export."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _without_global_hooks() -> Iterator[None]:
    """The graph has done their work, and they would fire again for the modules that an export wraps it in."""
    registry = torch.nn.modules.module
    with (
        mock.patch.dict(registry._global_forward_pre_hooks, clear=True),
        mock.patch.dict(registry._global_forward_hooks, clear=True),
    ):
        yield


def _describe(graph: Any, call: Call, guards: list[str]) -> Exported:
    dims = {
        str(symbol): (1, size, _LARGEST_SIZE)
        for port, x in zip(graph.inputs, call.inputs.values(), strict=True)
        for symbol, size in zip(port.shape, x.shape, strict=False)
        if str(symbol).isidentifier()
    }
    types = {node.name: node.inputs[0].dtype for node in graph.all_nodes() if node.op_type in _PRODUCTS}
    narrow = {_PRECISIONS[dtype] for dtype in types.values() if dtype in _PRECISIONS}
    wide = [name for name, dtype in types.items() if dtype not in _PRECISIONS]
    return Exported(guards, dims, narrow.pop() if len(narrow) == 1 else None, wide)


def _write(program: torch.export.ExportedProgram, path: Path) -> torch.onnx.ONNXProgram:
    _refuse_what_onnx_would_change(program)
    _exporter_gaps.rewrite(program)
    try:
        # The compiler does what the exporter's optimiser would, in less time.
        converted = torch.onnx.export(
            program, verbose=False, optimize=False, custom_translation_table=_exporter_gaps.TRANSLATIONS
        )
    except torch.onnx.OnnxExporterError as error:
        raise CompileError(f"PyTorch cannot write the network as ONNX: {error.__cause__}") from error
    _refuse_effects(converted)
    converted.save(path)
    return converted


def export_network(network: torch.nn.Module, example: Tensor, path: Path) -> None:
    """For inputs of the example's shape."""
    with torch.no_grad(), _quiet_exporter():
        _write(_traced(network, (example,)), path)


def export(call: Call, path: Path, widens: bool) -> Exported:
    """widens: makes the outputs f32 at least."""
    # Tracing changes the state of the process, as Dynamo's does.
    with torch._dynamo.convert_frame.compile_lock, torch.inference_mode(False), torch.no_grad():
        function = _PureFunction(call, widens)
        with ExitStack() as stack, _quiet_exporter(), _without_global_hooks():
            for kind, _ in function.autocast:
                stack.enter_context(torch.autocast(kind, enabled=False))
            program = _trace(function, call)
            converted = _write(program, path)
    guards = dict.fromkeys(_guards_of(each, call) for each in (program, converted.exported_program))
    return _describe(converted.model.graph, call, list(guards))
