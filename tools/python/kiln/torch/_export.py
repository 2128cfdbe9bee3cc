"""From a network and one call of it to an ONNX file."""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.utils import _pytree as pytree

from kiln._errors import CompileError

_RANDOM_OPS = ("Bernoulli", "Multinomial", "Random")


@dataclass(frozen=True)
class Nest:
    """Tuples, lists and dicts of values, with the tensors taken out."""

    structure: Any
    leaves: tuple[Any, ...]
    """`torch.Tensor` stands for each tensor."""

    @staticmethod
    def split(values: Any) -> "tuple[Nest, list[torch.Tensor]]":
        leaves, structure = pytree.tree_flatten(values)
        blanked = tuple(torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
        return Nest(structure, blanked), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def fill(self, tensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


def _twin_of(value: Any, twins: dict[int, Any]) -> Any:
    """Copies modules, lists and dicts, and shares all else. An export swaps the weights of what it traces for
    fakes while it runs, and leaves lists that modules shared as separate ones."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, torch.nn.Module):
        twin = twins[id(value)] = object.__new__(type(value))
        twin.__dict__.update(_twin_of(value.__dict__, twins))
    elif type(value) in (dict, OrderedDict):
        twin = twins[id(value)] = type(value)()
        twin.update((key, _twin_of(item, twins)) for key, item in value.items())
    elif type(value) is list:
        twin = twins[id(value)] = []
        twin.extend(_twin_of(item, twins) for item in value)
    return twins.get(id(value), value)


def _trace(
    network: torch.nn.Module, arguments: Nest, tensors: Sequence[torch.Tensor]
) -> tuple[torch.export.ExportedProgram, Nest]:
    results: list[Nest] = []

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network, self.training = _twin_of(network, {}), False

        def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
            args, kwargs = arguments.fill(inputs)
            nest, outputs = Nest.split(self.network(*args, **kwargs))
            results.append(nest)
            return outputs

    # Weights that were made in inference mode can be traced only in it.
    with torch.inference_mode(any(weight.is_inference() for weight in network.parameters())), torch.no_grad():
        examples = tuple(torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors)
        try:
            return torch.export.export(Flat(), examples, strict=False), results[-1]
        except Exception as error:
            raise CompileError(f"torch.export cannot trace the network: {error}") from error


def _refuse_training(program: torch.export.ExportedProgram) -> None:
    """A graph from torch.compile has no modules to ask for their mode, only such arguments."""
    for node in program.graph.nodes:
        named = node.op == "call_function" and node.normalized_arguments(
            program.graph_module, normalize_to_only_use_kwargs=True
        )
        if named and (named.kwargs.get("train") or named.kwargs.get("training")):
            raise CompileError(f"{node.target} is in training mode, and Kiln only infers; call net.eval()")


def _refuse_effects(program: torch.onnx.ONNXProgram) -> None:
    signature = program.exported_program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise CompileError(
            f"the network writes to {', '.join(changed)}, and a module changes neither its inputs nor its "
            "weights; work on a clone"
        )
    for node in program.model.graph.all_nodes():
        if node.op_type.startswith(_RANDOM_OPS):
            raise CompileError(
                f"the network draws random numbers ({node.op_type}), which would be the same in each call; "
                "pass them as an input"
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


def export(network: torch.nn.Module, arguments: Nest, tensors: Sequence[torch.Tensor], path: Path) -> Nest:
    """Returns the nest of the results. The file's inputs and outputs are the nests' tensors, in order."""
    program, results = _trace(network, arguments, tensors)
    _refuse_training(program)
    for leaf in results.leaves:
        if leaf is not torch.Tensor and not isinstance(leaf, bool | int | float | str | None):
            raise CompileError(
                f"the network returns a {type(leaf).__name__}; return tensors in tuples, lists or dicts"
            )
    try:
        with _quiet_exporter():
            converted = torch.onnx.export(program, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise CompileError(f"PyTorch cannot write the network as ONNX: {error.__cause__}") from error
    _refuse_effects(converted)
    ClearMetadataAndDocStringPass()(converted.model)  # Paths and line numbers must not reach the cache's key.
    converted.save(path)
    return results


def output_types(
    network: torch.nn.Module, arguments: Nest, tensors: Sequence[torch.Tensor]
) -> list[torch.dtype]:
    """Those that PyTorch would give, under the caller's autocast."""
    program, _ = _trace(network, arguments, tensors)
    return [result.meta["val"].dtype for result in program.graph.output_node().args[0]]
