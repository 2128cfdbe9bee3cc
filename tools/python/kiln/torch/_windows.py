"""Slides a network over a volume. Dynamo traces it on one window, whose graph is taken and never run."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.utils import _pytree as pytree

from kiln._errors import CompileError, InputError
from kiln.torch._backend import raising
from kiln.torch._captured import Call, CapturedGraph, example_of, tensors_in
from kiln.torch._modules import Modules
from kiln.torch._options import Options
from kiln.torch._products import EagerOps, products_of

_NOT_ONE_GRAPH = (
    "windows need a network that is one graph from its inputs to its outputs, with no branch on data, no "
    "random numbers and no hook that keeps a tensor; give kiln.torch.compile(net) to an inferer instead"
)


def _places(tensors: Iterable[Tensor], among: Sequence[Tensor]) -> list[int]:
    """Of those that are there."""
    return [place for x in tensors for place, other in enumerate(among) if x is other]


@dataclass
class _Capture:
    """Neither the windows nor the results have any values."""

    windows: Sequence[Tensor]
    results: Sequence[Tensor] = ()
    call: Call | None = None

    def run_eagerly(self, op: Any, args: Any, kwargs: Any) -> Any:
        if _places(tensors_in((args, kwargs)), [*self.windows, *self.results]):
            raise CompileError(_NOT_ONE_GRAPH)
        return op(*args, **kwargs)


@dataclass(frozen=True)
class _Traced:
    call: Call
    nest: Any
    inputs: list[int]
    """The caller's tensor for each input of the call."""
    outputs: list[int]
    """The call's output for each tensor in the nest."""


class _Current(threading.local):
    capture: _Capture


_current = _Current()


def _with_results(module: fx.GraphModule, results: Sequence[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in results])
    return fx.GraphModule(module, graph)


def _kept_nodes() -> set[fx.Node]:
    """Those whose tensors the frame that Dynamo is compiling stores in the caller's lists and objects."""
    effects = InstructionTranslator.current_tx().output.side_effects
    kept = set()

    def note(variable: Any) -> None:
        if isinstance(variable, TensorVariable):
            kept.add(variable.proxy.node)

    for variable in effects.id_to_variable.values():
        if not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew):
            VariableTracker.visit(note, [variable, effects.store_attr_mutations.get(variable)])
    return kept


@dataclass(frozen=True)
class CapturingBackend:
    unguarded: Hashable
    """As in Backend."""

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if not products_of(module):
            return module.forward  # type: ignore[no-any-return]
        placeholders = module.graph.find_nodes(op="placeholder")
        of_window = {placeholders[place] for place in _places(_current.capture.windows, example_inputs)}
        for node in module.graph.nodes:
            of_window |= {node} if of_window.intersection(node.all_input_nodes) else set()
        results = module.graph.output_node().args[0]
        logits = [node for node in results if node in of_window]
        is_random = any("random_value" in node.name for node in placeholders)
        if not logits or is_random or _kept_nodes().intersection(logits):
            return raising(CompileError(_NOT_ONE_GRAPH))
        graph = CapturedGraph(_with_results(module, logits), example_inputs)
        # A hook may keep what it computes from the weights alone, as weight_norm's does.
        others = _with_results(module, [node for node in results if node not in of_window])
        others.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        others.recompile()
        dtypes, is_logits = (
            [example_of(node).dtype for node in logits],
            [node in of_window for node in results],
        )

        def take(*arguments: Any) -> list[Any]:
            capture = _current.capture
            weights = [each for each in graph.tensors if not _places([arguments[each]], capture.windows)]
            call = graph.call(arguments, weights)
            has_sizes = len(_places(call.inputs.values(), capture.windows)) != len(call.inputs)
            if capture.call or has_sizes or set(graph.written) & set(weights):
                raise CompileError(_NOT_ONE_GRAPH)
            if graph.written:
                raise CompileError("the network writes to its input, which windows share; work on a clone")
            capture.call, capture.results = call, [torch.empty((), dtype=dtype) for dtype in dtypes]
            stand_ins, values = iter(capture.results), iter(others(*arguments))
            return [next(stand_ins if flag else values) for flag in is_logits]

        return take


class Windows:
    def __init__(self, options: Options) -> None:
        self._options, self._modules = options, Modules(options)

    def run(
        self, trace: Callable[..., Any], network: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        tensors, structure = pytree.tree_flatten((args, kwargs))
        volumes = tensors_in(tensors)
        windows = self._windows_of(volumes)
        remaining = iter(windows)
        arguments = structure.unflatten([next(remaining) if isinstance(x, Tensor) else x for x in tensors])
        members = [
            self._trace(trace, each, windows, *arguments) for each in (network, *self._options.ensemble)
        ]
        first = members[0]
        if any((each.inputs, each.outputs) != (first.inputs, first.outputs) for each in members):
            raise CompileError("the members of an ensemble must use their inputs and outputs in one order")
        results = self._modules.run([each.call for each in members], [volumes[i] for i in first.inputs])
        in_order = iter(results[i] for i in first.outputs)
        is_labels = self._options.compiler.get("argmax")
        return pytree.tree_map_only(
            Tensor, lambda like: next(in_order) if is_labels else next(in_order).to(like.dtype), first.nest
        )

    def _windows_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One sample of each, and one window of those that are as large as the volume."""
        size = self._options.window_size or ()
        if not tensors:
            raise InputError("windows slide over a tensor, and there is none")
        volume = max(tensors, key=Tensor.dim)
        if volume.dim() != len(size) + 2:
            raise InputError(
                f"the volume has shape {list(volume.shape)}, but a window of {list(size)} needs "
                f"{len(size) + 2} axes: a batch, channels and {len(size)} spatial ones"
            )
        windows = []
        for x in tensors:
            if x.dim() == 0 or len(x) != len(volume):
                raise InputError(
                    f"a tensor of shape {list(x.shape)} lacks the volume's batch of {len(volume)}"
                )
            shape = (x.shape[1], *size) if x.shape[2:] == volume.shape[2:] else x.shape[1:]
            windows.append(x.new_empty(1, *shape).requires_grad_(x.requires_grad))
        return windows

    def _trace(
        self,
        trace: Callable[..., Any],
        network: Callable[..., Any],
        windows: Sequence[Tensor],
        args: Any,
        kwargs: Any,
    ) -> _Traced:
        capture = _current.capture = _Capture(windows)
        try:
            with EagerOps(capture.run_eagerly):
                nest = trace(network, args, kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise CompileError(f"PyTorch cannot trace the network on a window: {error}") from error
        finally:
            del _current.capture
        outputs = _places(tensors_in(nest), capture.results)
        is_whole = len(outputs) == len(tensors_in(nest)) and len(set(outputs)) == len(capture.results)
        if capture.call is None or not is_whole:
            raise CompileError(_NOT_ONE_GRAPH)
        return _Traced(capture.call, nest, _places(capture.call.inputs.values(), windows), outputs)
