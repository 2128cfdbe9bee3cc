"""A graph from Dynamo, and what its example values say of its arguments and results.

A module is a pure function of dense tensors. A graph also takes sizes and floats, writes to its arguments,
and returns sizes and views. Reading all that off the example values needs no second trace, so a module that
is in the cache costs little more than Dynamo's own work.
"""

import operator
import uuid
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kiln._cache import digest_of
from kiln._errors import CompileError
from kiln.torch._products import is_opaque, nodes_of, products_of
from kiln.torch._weights import digest

STRIDED_READ = "as_strided may read a tensor that is not row-major; give it a contiguous clone"
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_ASSERTIONS = (torch._assert_async, torch.ops.aten._assert_async.msg)
# They matter only to gradients, and cannot be exported.
_AS_METHODS = {
    torch.ops.higher_order.tag_activation_checkpoint: "forward",
    torch._C._autograd._get_data_attr: "detach",
}
_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def examples_of(nodes: Iterable[fx.Node]) -> list[Tensor]:
    return tensors_in([example_of(node) for node in nodes])


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def owner_of(node: fx.Node) -> fx.Node:
    """The argument, or the new tensor, whose memory it is a view of."""
    storage, owner = storage_of(example_of(node)), node

    def shares(other: fx.Node) -> bool:
        return storage in map(storage_of, tensors_in(example_of(other)))

    while node := next(filter(shares, node.all_input_nodes), None):
        owner = node if isinstance(example_of(node), Tensor) else owner
    return owner


def _is_wrapped_float(node: fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor."""
    is_item = [user.op == "call_method" and user.target == "item" for user in node.users]
    return example_of(node).dtype == torch.float64 and all(is_item)


def _serves_as_tensor(number: fx.Node) -> bool:
    """Whether its users would give the same for a float64 tensor with no axes."""

    def allows(user: fx.Node) -> bool:
        result = example_of(user)
        if not isinstance(result, Tensor):
            return user.target in _ARITHMETIC and _serves_as_tensor(user)
        operands = examples_of(user.all_input_nodes)
        keeps_type = result.dim() > 0 and [operand.dtype for operand in operands] == [result.dtype]
        return user.target in _ARITHMETIC + _IN_PLACE and keeps_type

    return all(map(allows, number.users))


def _typical_layout(tensor: Tensor) -> Tensor:
    """A stand-in to ask about strides. Asking the example itself would add to Dynamo's guards."""
    sizes, strides = (
        [size.node.hint if isinstance(size, torch.SymInt) else size for size in each]
        for each in (tensor.shape, tensor.stride())
    )
    return torch.empty_strided(sizes, strides, device="meta")


def _as_type(output: Tensor, dtype: torch.dtype) -> Tensor:
    """In ONNX, a complex number is a last axis of two."""
    return (torch.view_as_complex(output) if dtype.is_complex else output).to(dtype)


def _formula(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def _evaluate(formula: Any, symbols: Mapping[Any, int]) -> Any:
    return formula.xreplace(symbols) if hasattr(formula, "xreplace") else formula


@dataclass(frozen=True)
class _Layout:
    """As formulas."""

    sizes: Sequence[Any]
    strides: Sequence[Any]
    offset: Any

    @staticmethod
    def of(tensor: Tensor, base: Tensor) -> "_Layout":
        offset = _formula(tensor.storage_offset()) - _formula(base.storage_offset())
        return _Layout([*map(_formula, tensor.shape)], [*map(_formula, tensor.stride())], offset)

    def view(self, base: Tensor, symbols: Mapping[Any, int]) -> Tensor:
        sizes, strides = ([int(_evaluate(x, symbols)) for x in each] for each in (self.sizes, self.strides))
        return base.as_strided(sizes, strides, base.storage_offset() + int(_evaluate(self.offset, symbols)))


@dataclass(frozen=True)
class _Output:
    """One of a module's, and how to make it what PyTorch would have computed."""

    device: torch.device | None
    """None for a number that depends on data."""
    dtype: torch.dtype | None = None
    layout: _Layout | None = None
    """Unless it is row-major."""

    @staticmethod
    def of(example: Any) -> "_Output":
        if not isinstance(example, Tensor):
            return _Output(None)
        if free_unbacked_symbols(example):
            return _Output(example.device, example.dtype)
        typical = _typical_layout(example)
        is_permuted = not typical.is_contiguous() and torch.empty_like(typical).stride() == typical.stride()
        return _Output(example.device, example.dtype, _Layout.of(example, example) if is_permuted else None)

    def restore(self, output: Tensor, symbols: Mapping[Any, int]) -> Any:
        if self.device is None:
            return output.item()
        output = _as_type(output, self.dtype).to(self.device)
        return self.layout.view(torch.empty_like(output), symbols).copy_(output) if self.layout else output


@dataclass(frozen=True)
class _Result:
    """An argument or an output, perhaps through a view; or else a number."""

    place: int | None = None
    """Among the arguments, followed by the outputs."""
    view: _Layout | None = None
    formula: Any = None
    kind: type = int

    def of(self, tensors: Sequence[Any], symbols: Mapping[Any, int]) -> Any:
        if self.place is None:
            return None if self.formula is None else self.kind(_evaluate(self.formula, symbols))
        return self.view.view(tensors[self.place], symbols) if self.view else tensors[self.place]


@dataclass(frozen=True)
class Call:
    """A graph's arguments by their places, sorted by how they reach a module."""

    graph: "CapturedGraph"
    inputs: dict[int, Tensor]
    weights: dict[int, Tensor]
    constants: dict[int, int | float]

    def recipe(self) -> Hashable:
        """With the weights and the varying sizes, it decides the module."""
        roles = [repr(self.constants.get(place, place in self.weights)) for place in self.graph.used]
        return self.graph.key, *roles, *(weight.shape for weight in self.weights.values())

    def varying_sizes(self) -> list[int]:
        return [x.shape[axis] for place, x in self.inputs.items() for axis in self.graph.varying_axes[place]]


class CapturedGraph:
    """Arguments are known by their places."""

    def __init__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self.tensors: list[int] = []
        self.parameters: set[int] = set()
        self.buffers: set[int] = set()
        self.written: list[int] = []
        self.varying_axes: dict[int, list[int]] = {}
        self.axis_sizes: dict[int, tuple[int, int]] = {}
        """Integers that are the size of a tensor's axis."""
        self.integers: list[int] = []
        """The others. One reaches a module as the first size of an empty tensor."""
        self._floats: list[int] = []
        """Those that only a constant can stand for."""
        self._symbols: dict[Any, int] = {}
        self._outputs: dict[fx.Node, _Output] = {}
        self._arguments = list(graph.graph.find_nodes(op="placeholder"))
        self.used = [place for place, node in enumerate(self._arguments) if node.users]
        self._facts: list[object] = []
        self._are_row_major = True
        nodes = list(graph.graph.nodes)
        # A write through `.data` is counted by that alias alone.
        self._written_storages = {
            storage_of(x) for x in examples_of(nodes) if x.layout == torch.strided and x._version > 0
        }

        for place, (node, value) in enumerate(zip(self._arguments, example_inputs, strict=True)):
            if isinstance(example_of(node), Tensor):
                self._add_tensor(place, node, value)
        for place, node in enumerate(self._arguments):
            if not isinstance(example_of(node), Tensor):
                self._add_integer(place, node)
        results = list(graph.graph.output_node().args[0])
        owners = [
            owner_of(node) if node and isinstance(example_of(node), Tensor) else node for node in results
        ]
        self._results = [
            self._result_of(*pair, owners.count(pair[1]) > 1) for pair in zip(results, owners, strict=True)
        ]
        # ONNX has no assertions, so their conditions are outputs.
        assertions = [node.args for node in nodes if node.target in _ASSERTIONS]
        self._assertions = [(self._place_of(condition), message) for condition, *message in assertions]
        self._grad_modes = [node.args[0] for node in nodes if node.target is torch._C._set_grad_enabled]
        self.needs_gradients = any(y.requires_grad for y in examples_of(self._outputs))
        self.device = examples_of([*products_of(graph), *self._outputs])[0].device
        self.module = self._with_plain_ends(graph)
        """Takes the used arguments, and returns a module's outputs, less the written arguments."""
        if not self._are_row_major and "as_strided" in self.module.code:
            raise CompileError(STRIDED_READ)

    @cached_property
    def key(self) -> str:
        """All that decides what it computes, beside its weights. Dynamo guards the global state."""
        parts = [part for part in self.module.modules() if isinstance(part, fx.GraphModule)]
        constants = [
            (x.dtype, x.shape, digest(x)) for x in (*self.module.parameters(), *self.module.buffers())
        ]
        autocast = [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
        ]
        state = autocast, torch.get_default_dtype(), torch.__version__
        unseen_code = any(map(is_opaque, nodes_of(self.module))) and uuid.uuid4()
        return digest_of(([part.code for part in parts], self._facts, constants, state, unseen_code))

    def call(self, arguments: Sequence[Any], weights: Collection[int]) -> Call:
        inputs = {place: arguments[place] for place in self.tensors if place not in weights}
        constants = {place: arguments[place].item() for place in self._floats}
        for place in self.integers:
            if 2 <= arguments[place] < 2**31:
                inputs[place] = torch.empty(arguments[place], 0, device="cpu")
            else:
                constants[place] = arguments[place]
        return Call(
            self, inputs, {place: arguments[place] for place in self.tensors if place in weights}, constants
        )

    def finish(self, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> tuple[Any, ...]:
        """Does to the arguments what the graph does, and returns its results."""
        symbols = {symbol: arguments[place] for symbol, place in self._symbols.items()}
        with torch.no_grad():
            for place, value in zip(self.written, outputs[len(self._outputs) :], strict=True):
                arguments[place].copy_(_as_type(value, arguments[place].dtype))
        restored = [
            each.restore(y, symbols) for each, y in zip(self._outputs.values(), outputs, strict=False)
        ]
        tensors = [*arguments, *restored]
        for place, message in self._assertions:
            torch._assert_async(tensors[place], *message)
        for is_enabled in self._grad_modes[-1:]:
            torch.set_grad_enabled(is_enabled)
        return tuple(result.of(tensors, symbols) for result in self._results)

    def _add_tensor(self, place: int, node: fx.Node, value: Tensor) -> None:
        example = example_of(node)
        if example.layout != torch.strided or is_traceable_wrapper_subclass(value):
            raise CompileError(
                f"{node.name} is not a dense tensor but a {type(value).__name__} with {value.layout}"
            )
        if not node.users:
            return
        if _is_wrapped_float(node) and not all(map(_serves_as_tensor, node.users)):
            self._floats.append(place)
            return
        self.tensors.append(place)
        self.varying_axes[place] = [axis for axis, size in enumerate(example.shape) if free_symbols(size)]
        typical, is_written = _typical_layout(example), storage_of(example) in self._written_storages
        order = torch.empty_like(typical).dim_order()
        self._facts.append((example.dtype, example.device.type, example.shape, order, is_written))
        self._are_row_major &= typical.is_contiguous() and value.storage_offset() == 0
        if is_written:
            self.written.append(place)
        elif isinstance(value, torch.nn.Parameter):
            self.parameters.add(place)
        elif "_buffers_" in node.name:
            self.buffers.add(place)

    def _add_integer(self, place: int, node: fx.Node) -> None:
        formula = _formula(example_of(node))
        if not isinstance(example_of(node), torch.SymInt | int):
            raise CompileError(f"{node.name} is a {type(example_of(node)).__name__}, which no module takes")
        if getattr(formula, "is_Symbol", False):
            self._symbols[formula] = place
        axes = (
            (tensor, axis)
            for tensor in self.tensors
            for axis in self.varying_axes[tensor]
            if _formula(example_of(self._arguments[tensor]).shape[axis]) == formula
        )
        if node.users and (axis := next(axes, None)):
            self.axis_sizes[place] = axis
            self._facts.append((self.used.index(axis[0]), axis[1]))
        elif node.users:
            self.integers.append(place)
            self.varying_axes[place] = [0]

    def _result_of(self, node: fx.Node | None, owner: fx.Node | None, is_shared: bool) -> _Result:
        if node is None or owner is None:
            return _Result()
        example, base = example_of(node), example_of(owner)
        if not isinstance(example, Tensor) and free_symbols(example) <= self._symbols.keys():
            kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
            return _Result(formula=_formula(example), kind=kinds.get(type(example), type(example)))
        if owner.op != "placeholder" and not is_shared:
            return _Result(self._place_of(node))
        if example is base:
            return _Result(self._place_of(owner))
        if example.dtype != base.dtype or free_unbacked_symbols(example):
            raise CompileError(f"the result {node.name} is a view that Kiln cannot restore; return a clone")
        return _Result(self._place_of(owner), _Layout.of(example, base))

    def _place_of(self, node: fx.Node) -> int:
        if node.op == "placeholder":
            return self._arguments.index(node)
        self._outputs.setdefault(node, _Output.of(example_of(node)))
        return len(self._arguments) + list(self._outputs).index(node)

    def _with_plain_ends(self, original: fx.GraphModule) -> fx.GraphModule:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in original.graph.nodes:
            source = node.args[0] if node.target == "item" else None
            if source is not None and source.op == "placeholder" and _is_wrapped_float(source):
                copies[node] = copies[source]
            elif node.target in _AS_METHODS:
                copies[node] = graph.call_method(
                    _AS_METHODS[node.target], fx.map_arg(node.args, copies.__getitem__)
                )
            elif node.op != "output" and (node.users or node.op != "placeholder"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        graph.output([copies[node] for node in self._outputs])
        return fx.GraphModule(original, graph)
