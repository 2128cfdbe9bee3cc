"""The backend of torch.compile, which hands over a graph whose weights are among its arguments."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch.utils._python_dispatch import _disable_current_modes

from kiln._errors import CompileError, InputError, KilnError
from kiln.torch._captured import CapturedGraph, example_of
from kiln.torch._modules import Modules
from kiln.torch._options import Options
from kiln.torch._products import products_of

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _mark_growing_axes(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> bool:
    """An argument that comes back with something appended is a cache, which will be longer next time. Returns
    whether Dynamo took such an axis for fixed."""
    values = dict(zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    is_new = False
    for node in graph.graph.output_node().all_input_nodes:
        if (
            node.target not in (torch.cat, torch.concat)
            or not node.args
            or (past := node.args[0][0]) not in values
        ):
            continue
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        cache = values[past]
        if (
            isinstance(cache, torch.nn.Parameter)
            or not isinstance(axis, int)
            or cache.dim() != example_of(node).dim()
        ):
            continue
        axis %= cache.dim()
        is_fixed = isinstance(example_of(past).shape[axis], int)
        if is_fixed and axis not in getattr(cache, "_dynamo_weak_dynamic_indices", ()):
            torch._dynamo.maybe_mark_dynamic(cache, axis)
            is_new = True
    return is_new


def _extent(tensor: Tensor) -> range:
    reach = sum(map(operator.mul, (size - 1 for size in tensor.shape), tensor.stride())) + 1
    return range(tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size() * (tensor.numel() > 0))


class _CompiledGraph:
    def __init__(self, graph: CapturedGraph, options: Options) -> None:
        self._graph, self._modules = graph, Modules(options)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        graph = self._graph
        with _disable_current_modes(), torch._C.DisableTorchFunctionSubclass():
            self._refuse_overlaps(arguments)
            call = graph.call(arguments, graph.parameters | (graph.buffers - self._modules.finder.state))
            return graph.finish(arguments, self._modules.run([call], list(call.inputs.values())))

    def _refuse_overlaps(self, arguments: Sequence[Any]) -> None:
        """A module reads all its inputs before any is written."""
        extents = {place: _extent(arguments[place]) for place in self._graph.tensors if self._graph.written}
        for place in self._graph.written:
            own = extents[place]
            for other in (extent for each, extent in extents.items() if each != place):
                if max(own.start, other.start) < min(own.stop, other.stop):
                    raise InputError("the network writes to a tensor that overlaps another one; pass a clone")


def raising(error: KilnError) -> Callable[..., Any]:
    """Dynamo would wrap an error of the backend's own in one of its own, or suppress it."""

    def run(*_: Any) -> Any:
        raise error

    return run


@dataclass(frozen=True)
class Backend:
    """Dynamo reuses a graph for a backend that is equal."""

    options: Options
    unguarded: Hashable = None
    """What a graph depends on and Dynamo does not guard."""

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if not products_of(graph):
            return graph.forward  # type: ignore[no-any-return]
        if torch._dynamo.config.automatic_dynamic_shapes and _mark_growing_axes(graph, example_inputs):
            raise TensorifyScalarRestartAnalysis  # The one way in which a backend can ask for another trace.
        try:
            return _CompiledGraph(CapturedGraph(graph, example_inputs), self.options)
        except KilnError as error:
            return raising(error)


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """For `torch.compile(net, backend="kiln", options=...)`, with the options of `kiln.torch.compile`."""
    parsed = Options.parse(options or {})
    if mode not in _MODES:
        raise CompileError(f"there is no mode {mode!r}; the modes are {', '.join(_MODES)}")
    if parsed.window_size is not None:
        raise CompileError("torch.compile traces the whole volume; for windows, use kiln.torch.compile")
    # Dynamo makes its guards next. By default they miss a hook that is added later.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    return Backend(parsed)(graph, example_inputs)
