"""Calls a function under Dynamo, whose guards and side effects keep it the function that it is."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable

_DYNAMO_SETTINGS = {
    "allow_rnn": True,
    "recompile_limit": 64,
    "rewrite_assert_with_torch_assert": False,  # It would no longer raise an AssertionError.
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never be called.
}
_numbers = itertools.count()


def _against_a_string(answer: bool) -> Callable[..., Any]:
    def compare(*operands: Any) -> Any:
        other = operands[-1]
        is_string = other.is_python_constant() and isinstance(other.as_python_constant(), str)
        return ConstantVariable.create(answer) if is_string else None

    return compare


# Earlier releases end a graph at `tensor == "text"`, which a cache that holds both marks and tensors asks.
if torch.__version__ < "2.16":
    TensorVariable.method___eq__ = _against_a_string(False)
    TensorVariable.method___ne__ = _against_a_string(True)


def _apply(dynamo_settings: dict[str, Any], fuses_transformers: bool) -> tuple[dict[str, Any], bool]:
    """Returns the earlier settings. ONNX has no form of PyTorch's fused transformer layers."""
    config = torch._dynamo.config
    before = (
        {name: getattr(config, name) for name in dynamo_settings},
        torch.backends.mha.get_fastpath_enabled(),
    )
    for name, value in dynamo_settings.items():
        setattr(config, name, value)
    torch.backends.mha.set_fastpath_enabled(fuses_transformers)
    return before


class _SharedSettings:
    """They belong to the process, so the last thread to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            before = _apply(_DYNAMO_SETTINGS, fuses_transformers=False)
            if self._users == 0:
                self._before = before
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    _apply(*self._before)


_settings = _SharedSettings()


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def traced(backend: Callable[..., Any], **keywords: Any) -> Callable[[Callable[..., Any], Any, Any], Any]:
    """Returns a compiled `call`. Dynamo keeps graphs, and the sizes that it has seen
    vary, by their code and its name; so each of these has its own."""
    code = call.__code__.replace(co_name=f"call{next(_numbers)}")
    compiled = torch.compile(
        FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}), backend=backend, **keywords
    )

    def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with _settings.applied():
            return compiled(function, args, kwargs)

    return run
