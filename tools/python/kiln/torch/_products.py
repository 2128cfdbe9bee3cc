"""Which of PyTorch's ops are convs and matmuls, and what keeps those from running in PyTorch."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = re.compile(
    r"""(^|_)(conv([123]d|olution)?|(bi)?linear$|[ri]?matmul|(b?add)?b?mm|(add)?mv|einsum|tensordot|multi_dot|inner
    |attention|transformer|lstm|gru|rnn)(_|$)""",
    re.VERBOSE,
)
_KNOWN_PACKAGES = {"torch", "_operator", "operator", "builtins", "math"}


@cache
def is_product(op: object) -> bool:
    """By name, which functions, methods and dispatcher ops have in common."""
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    return _PRODUCTS.search(name.partition(".")[0]) is not None


def is_opaque(node: fx.Node) -> bool:
    """Whether it calls Python code that the graph does not show."""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return bool(node.op == "call_module" or (node.op == "call_function" and package not in _KNOWN_PACKAGES))


def nodes_of(graph: fx.GraphModule) -> Iterator[fx.Node]:
    """With those in the branches and bodies of its control flow."""
    for part in graph.modules():
        yield from part.graph.nodes if isinstance(part, fx.GraphModule) else ()


def products_of(graph: fx.GraphModule) -> list[fx.Node]:
    calls = (node for node in nodes_of(graph) if node.op.startswith("call_"))
    return [node for node in calls if is_opaque(node) or is_product(node.target)]


class EagerOps(TorchDispatchMode):
    """Hands over each op that runs outside the captured graphs. Dynamo gives up on some frames, such as a
    loop with a branch on data, and leaves all their layers to PyTorch."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @torch.compiler.disable  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(op, args, kwargs or {})
