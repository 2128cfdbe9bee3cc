"""Slides a network over a volume. Dynamo traces it on one window, whose graph is taken and never run."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from kiln._errors import CompileError, InputError
from kiln.torch._backend import raising
from kiln.torch._captured import Call, CapturedGraph, example_of, tensors_in
from kiln.torch._modules import Modules
from kiln.torch._options import Options
from kiln.torch._products import EagerOps, products_of

_NOT_ONE_GRAPH = (
    "windows need a network that is one graph from its input to one tensor, with no branch on data, no "
    "random numbers and no hook that keeps a tensor; give kiln.torch.compile(net) to an inferer instead"
)


@dataclass
class _Capture:
    """Neither the window nor the result has any values."""

    window: Tensor
    result: Tensor = field(default_factory=lambda: torch.empty(0))
    call: Call | None = None

    def run_eagerly(self, op: Any, args: Any, kwargs: Any) -> Any:
        if any(x is self.window or x is self.result for x in tensors_in((args, kwargs))):
            raise CompileError(_NOT_ONE_GRAPH)
        return op(*args, **kwargs)


class _Current(threading.local):
    capture: _Capture


_current = _Current()


def _with_results(module: fx.GraphModule, results: Sequence[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in results])
    return fx.GraphModule(module, graph)


@dataclass(frozen=True)
class CapturingBackend:
    unguarded: Hashable
    """As in Backend."""

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if not products_of(module):
            return module.forward  # type: ignore[no-any-return]
        placeholders = module.graph.find_nodes(op="placeholder")
        of_window = {
            node for node, x in zip(placeholders, example_inputs, strict=True) if x is _current.capture.window
        }
        for node in module.graph.nodes:
            of_window |= {node} if of_window.intersection(node.all_input_nodes) else set()
        results = module.graph.output_node().args[0]
        logits = [node for node in results if node in of_window]
        if len(logits) != 1 or any("random_value" in node.name for node in placeholders):
            return raising(CompileError(_NOT_ONE_GRAPH))
        graph = CapturedGraph(_with_results(module, logits), example_inputs)
        # A hook may keep what it computes from the weights alone, as weight_norm's does.
        others = _with_results(module, [node for node in results if node not in of_window])
        others.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        others.recompile()
        dtype, place = example_of(logits[0]).dtype, results.index(logits[0])

        def take(*arguments: Any) -> list[Any]:
            capture = _current.capture
            weights = [each for each in graph.tensors if arguments[each] is not capture.window]
            call = graph.call(arguments, weights)
            if capture.call or len(call.inputs) != 1 or set(graph.written) & set(weights):
                raise CompileError(_NOT_ONE_GRAPH)
            if graph.written:
                raise CompileError("the network writes to its input, which windows share; work on a clone")
            capture.call, capture.result = call, torch.empty(0, dtype=dtype)
            values = others(*arguments)
            return [*values[:place], capture.result, *values[place:]]

        return take


class Windows:
    def __init__(self, options: Options) -> None:
        self._options, self._modules = options, Modules(options)

    def run(
        self, trace: Callable[..., Any], network: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        size = self._options.window_size or ()
        volumes = tensors_in((args, kwargs))
        if len(volumes) != 1:
            raise InputError(f"windows slide over one tensor, and not over {len(volumes)}")
        (volume,) = volumes
        if volume.dim() != len(size) + 2:
            raise InputError(
                f"the volume has shape {list(volume.shape)}, but a window of {list(size)} needs "
                f"{len(size) + 2} axes: a batch, channels and {len(size)} spatial ones"
            )
        window = volume.new_empty(1, volume.shape[1], *size).requires_grad_(volume.requires_grad)
        arguments = pytree.tree_map_only(Tensor, lambda _: window, (args, kwargs))
        captures = [
            self._capture(trace, member, window, *arguments) for member in (network, *self._options.ensemble)
        ]
        calls, nests = zip(*captures, strict=True)
        (y,) = self._modules.run(calls, [volume])
        is_labels = self._options.compiler.get("argmax")
        return pytree.tree_map_only(Tensor, lambda result: y if is_labels else y.to(result.dtype), nests[0])

    def _capture(
        self, trace: Callable[..., Any], network: Callable[..., Any], window: Tensor, args: Any, kwargs: Any
    ) -> tuple[Call, Any]:
        capture = _current.capture = _Capture(window)
        try:
            with EagerOps(capture.run_eagerly):
                nest = trace(network, args, kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise CompileError(f"PyTorch cannot trace the network on a window: {error}") from error
        finally:
            del _current.capture
        if capture.call is None or [x is capture.result for x in tensors_in(nest)] != [True]:
            raise CompileError(_NOT_ONE_GRAPH)
        return capture.call, nest
