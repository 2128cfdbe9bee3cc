"""The backend of torch.compile, which hands over a graph whose weights are among its arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kiln._errors import CompileError
from kiln.torch._runner import Options, Runner


class _WithWeights(torch.nn.Module):
    """The graph as a network again, so that the compiler gets to prepare its weights."""

    def __init__(self, graph: Callable[..., Any], weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.places = graph, sorted(weights)
        for place, weight in weights.items():
            register = (
                self.register_parameter if isinstance(weight, torch.nn.Parameter) else self.register_buffer
            )
            register(f"weight{place}", weight)

    def forward(self, *others: Any) -> Any:
        arguments = list(others)
        for place in self.places:
            arguments.insert(place, getattr(self, f"weight{place}"))
        return self.graph(*arguments)


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """For `torch.compile(net, backend="kiln", options=...)`, with the options of `kiln.torch.compile`."""
    runner = Runner(Options.parse(options or {}))
    if runner.options.window_size is not None:
        raise CompileError("torch.compile traces the whole volume; for windows, use kiln.torch.compile")
    names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
    tensors = [i for i, example in enumerate(example_inputs) if isinstance(example, torch.Tensor)]
    places = [
        i for i in tensors if isinstance(example_inputs[i], torch.nn.Parameter) or "_buffers_" in names[i]
    ]
    if places == tensors:  # A module needs an input.
        places = []
    forward = graph.forward

    def run(*arguments: Any) -> Any:
        network = _WithWeights(forward, {place: arguments[place] for place in places})
        return runner.run(network, [value for i, value in enumerate(arguments) if i not in places], {})

    return run
