"""What stands in for a network or a function."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch._dynamo import OptimizedModule

from kiln._errors import CompileError, InputError
from kiln.torch._options import Options
from kiln.torch._runner import Runner


class CompiledFunction:
    """What `compile` returns for a function, and what the methods of a compiled network are."""

    def __init__(self, function: Callable[..., Any], runner: Runner, name: str = "forward") -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._runner, self._name = function, runner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner.run(self._name, self._function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class's body, a function becomes a method."""
        return self if instance is None or inspect.ismethod(self._function) else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function, self._runner, self._name)


class CompiledNetwork(torch.nn.Module):
    """What `compile` returns. Its weights, submodules, mode and attributes are the network's own, so a change
    to either of the two is a change to both, and their state dicts have the same keys."""

    def __init__(self, network: torch.nn.Module, options: Options) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        self.__dict__.update({name: vars(network)[name] for name in shared})
        self.__dict__.update(_network=network, _runner=Runner(options))
        del self.__dict__["training"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A hook for all modules fires for the network, and must not for this too."""
        has_hooks = self._forward_hooks or self._forward_pre_hooks
        return (super().__call__ if has_hooks else self.forward)(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[misc]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for network in (self._network, *self._runner.options.ensemble):
            for name, module in network.named_modules():
                if module.training:
                    what = f"the network's {name!r}" if name else "the network"
                    raise InputError(f"{what} is in training mode, and Kiln only infers; call eval() on it")
        return self._runner.run("forward", self._network, args, kwargs)

    def train(self, mode: bool = True) -> "CompiledNetwork":
        for network in (self._network, *self._runner.options.ensemble):
            network.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._network.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._network.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask an empty instance, and must not find the network's own methods.
        if "_network" not in self.__dict__ or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._network, name)
        is_method = inspect.ismethod(value) and value.__self__ is self._network
        return CompiledFunction(value, self._runner, name) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or "_network" not in self.__dict__:
            self.__dict__[name] = value
        else:
            setattr(self._network, name, value)


def _unwrapped(network: object) -> torch.nn.Module:
    if not isinstance(network, torch.nn.Module):
        raise CompileError(f"cannot compile a {type(network).__name__}; give a torch.nn.Module or a function")
    if isinstance(network, OptimizedModule):
        return _unwrapped(network._orig_mod)
    return network._network if isinstance(network, CompiledNetwork) else network


def compile(network: Callable[..., Any], **options: Any) -> Any:
    """Returns a module or a function that infers as `network` does. It compiles when it meets new weights, or
    shapes or code paths that it has no module for.

    The options are those of `kiln.compile` and those in docs/pytorch.md.
    """
    options["ensemble"] = [_unwrapped(member) for member in options.get("ensemble", ())]
    if callable(network) and not isinstance(network, torch.nn.Module):
        return CompiledFunction(network, Runner(Options.parse(options)))
    return CompiledNetwork(_unwrapped(network), Options.parse(options))
