"""Runs a model step by step, and keeps the caches that it appends to in place."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from kiln._errors import InputError, KilnError
from kiln._module import Binding, Module, Port
from kiln._tensors import Array, Tensor, View, view_of

_LEAST_ROOM = 64


class _Cache:
    """One array that holds an input, and room for the output that continues it."""

    def __init__(self, name: str, axis: int, contents: Array) -> None:
        self._name, self._axis = name, axis
        self._past = (ctypes.c_int64 * contents.ndim)(*contents.shape)
        self.present_shape = (ctypes.c_int64 * contents.ndim)(*contents.shape)
        self._move_to(np.array(contents, order="C"))

    @property
    def is_overwritten(self) -> bool:
        """Whether a step writes within the contents, and not only after them."""
        return self._axis < 0

    def contents(self) -> Array:
        return self._array[tuple(map(slice, self._past))]

    def make_room(self) -> None:
        """For `present_shape`. Doubling makes the copying a constant for each step."""
        if self._axis < 0 or self.present_shape[self._axis] <= self._array.shape[self._axis]:
            return
        shape = list(self._past)
        shape[self._axis] = max(2 * self.present_shape[self._axis], _LEAST_ROOM)
        kept = self.contents()
        self._move_to(np.empty(shape, kept.dtype))
        self.contents()[...] = kept

    def advance(self) -> None:
        ctypes.memmove(self._past, self.present_shape, ctypes.sizeof(self._past))

    def _move_to(self, array: Array) -> None:
        self._array = array
        strides = (ctypes.c_int64 * array.ndim)(*(stride // array.itemsize for stride in array.strides))
        self.past, self.present = (self._view(shape, strides) for shape in (self._past, self.present_shape))

    def _view(self, shape: Any, strides: Any) -> View:
        view = view_of(self._array, f"input {self._name!r}", 0)
        view.tensor.shape, view.tensor.strides = shape, strides
        return view


class _Step(Binding):
    def __init__(
        self, module: Module, inputs: Mapping[str, Any], links: dict[int, tuple[int, _Cache]]
    ) -> None:
        self._links = links
        super().__init__(module, inputs, {})

    def _describe(self, value: Tensor | View, what: str, is_written: bool) -> Any:
        return value.tensor if isinstance(value, View) else super()._describe(value, what, is_written)

    def _bind_output(self, index: int, port: Port, value: Tensor | None) -> None:
        if index not in self._links:
            super()._bind_output(index, port, value)
            return
        source, cache = self._links[index]
        self._module._check(self._module._api.output_shape(self._module._context, index, cache.present_shape))
        cache.make_room()
        self._inputs[source], self._outputs[index] = cache.past.tensor, cache.present.tensor


class Decoder:
    """One sequence of runs. Each output that continues an input, as a key-value cache does, stays here and
    is that input in the next run, without being copied. Several decoders may share a module."""

    def __init__(self, module: Module) -> None:
        if not module.metadata["target"].startswith("cpu"):
            raise KilnError(
                "a Decoder needs a module for a CPU; on a GPU, give `run` views of your own caches"
            )
        self._module = module
        self._continues = {
            index: output["continues"]
            for index, output in enumerate(module.metadata["outputs"])
            if "continues" in output and not output["depends_on_data"]
        }
        if not self._continues:
            raise KilnError("no output of this module continues an input; use its `run`")
        self._caches: dict[str, _Cache] = {}
        self._has_run = False

    @property
    def caches(self) -> dict[str, Array]:
        """Views of the caches as they stand, by their inputs' names."""
        return {name: cache.contents() for name, cache in self._caches.items()}

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Array]:
        """Returns the other outputs. A cache that is among `inputs`, as all must be at first, starts anew.

        A step that fails leaves each cache as it was, or gives it up: one that the model overwrites, and may
        have half written, leaves `caches`, and the next run must give it again.
        """
        caches, links = dict(self._caches), {}
        for index, link in self._continues.items():
            name = self._module.inputs[link["input"]].name
            if name in inputs:
                given: Any = inputs[name]
                contents = np.from_dlpack(given) if _is_foreign(given) else np.asarray(given)
                caches[name] = _Cache(name, link["axis"], contents)
            elif name not in caches:
                raise InputError(
                    f"a failed step may have half written the cache {name!r}; give it again"
                    if self._has_run
                    else f"the first run needs the cache {name!r}; it may have a length of 0"
                )
            links[index] = link["input"], caches[name]
        pasts = {name: cache.past for name, cache in caches.items()}
        step = _Step(self._module, {**inputs, **pasts}, links)
        self._caches = {
            name: cache for name, cache in self._caches.items() if name in inputs or not cache.is_overwritten
        }
        results = step.run()
        for cache in caches.values():
            cache.advance()
        self._caches, self._has_run = caches, True
        return results


def _is_foreign(tensor: object) -> bool:
    return hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray)
