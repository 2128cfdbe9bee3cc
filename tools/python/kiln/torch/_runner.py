"""Answers a call as PyTorch would, with every conv and matmul in a module."""

import sys
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from types import FunctionType, GeneratorType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from kiln.torch._backend import Backend
from kiln.torch._options import Options
from kiln.torch._products import EagerOps, is_product
from kiln.torch._tracing import call, traced
from kiln.torch._windows import CapturingBackend, Windows


def _unguarded_by_dynamo(functions: Iterable[Callable[..., Any]]) -> Hashable:
    """The hooks for all modules, and the methods of a network's classes."""
    owners = [getattr(function, "__self__", function) for function in functions]
    classes = {type(layer) for owner in owners if isinstance(owner, nn.Module) for layer in owner.modules()}
    bases = {base for each in classes for base in each.__mro__} - {nn.Module, object}
    methods = frozenset(
        value for base in bases for value in vars(base).values() if type(value) is FunctionType
    )
    return methods, *nn.modules.module._global_forward_pre_hooks, *nn.modules.module._global_forward_hooks


class Runner:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._windows = Windows(options) if options.window_size is not None else None
        self._plain_options = options.without_windows()
        self._tracers: dict[Hashable, tuple[object, Callable[..., Any]]] = {}

    def __reduce__(self) -> tuple[Callable[[Options], "Runner"], tuple[Options]]:
        return Runner, (self.options,)

    @torch.compiler.disable  # type: ignore[misc]
    def run(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """MONAI's MetaTensor would end a graph at each op, so its metadata goes around the network."""
        meta_tensor = getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", ())
        leader = next((x for x in (*args, *kwargs.values()) if isinstance(x, meta_tensor)), None)
        if leader is None:
            return self._run(name, function, args, kwargs)

        def plain(value: Any) -> Any:
            return value.as_tensor() if isinstance(value, meta_tensor) else value

        results = self._run(
            name, function, tuple(map(plain, args)), {key: plain(x) for key, x in kwargs.items()}
        )
        return pytree.tree_map_only(torch.Tensor, lambda y: type(leader)(y).copy_meta_from(leader), results)

    def _run(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        unguarded = _unguarded_by_dynamo([function, *self.options.ensemble])
        if self._windows is not None and name == "forward":
            trace = self._tracer(name, CapturingBackend(unguarded), dynamic=False)
            return self._windows.run(trace, function, args, kwargs)
        with EagerOps(self._run_op):
            result = self._tracer(name, Backend(self._plain_options, unguarded))(function, args, kwargs)
        return self._steps(name, result) if isinstance(result, GeneratorType) else result

    def _steps(self, name: str, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A generator does its work after the call that made it."""
        sent = None
        with closing(generator):
            while True:
                try:
                    value = self.run(f"a step of {name}", generator.send, (sent,), {})
                except StopIteration as end:
                    return end.value
                sent = yield value

    def _run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not is_product(op):
            return op(*args, **kwargs)
        # Tracing needs the whole dispatcher back, and that expects a mode. Autocast has done its casts.
        with torch.overrides.enable_reentrant_dispatch(), EagerOps(call), torch._C._DisableAutocast():
            return self._tracer(op, Backend(self._plain_options), fullgraph=True)(op, args, kwargs)

    def _tracer(self, key: Hashable, backend: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
        if key not in self._tracers or self._tracers[key][0] != backend:
            self._tracers[key] = backend, traced(backend, **keywords)
        return self._tracers[key][1]
