"""Tells whether a network is still the one that was compiled."""

from argparse import Namespace
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


class _Identity:
    """Equal only for the same object, which it keeps alive so that no other takes its address."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def _digest(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().as_subclass(torch.Tensor).cpu().contiguous()
    digest: bytes = xxhash.xxh3_128_digest(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy())
    return digest


@dataclass(frozen=True)
class _Version:
    address: int
    writes: int
    digest: bytes


class StateReader:
    """Describes all that a network's answer may depend on: its weights, submodules, hooks and attributes.

    PyTorch counts the writes to a tensor, but not those through `.data` or NumPy. So each weight is hashed
    each time, unless `trusts_versions`.
    """

    def __init__(self, trusts_versions: bool) -> None:
        self._trusts_versions = trusts_versions
        self._versions: dict[_Identity, _Version] = {}

    def describe(self, value: object) -> Hashable:
        seen: dict[_Identity, int] = {}
        description = self._describe(value, seen)
        self._versions = {key: version for key, version in self._versions.items() if key in seen}
        return description

    def _describe(self, value: Any, seen: dict[_Identity, int]) -> Hashable:
        if isinstance(value, _PLAIN):
            return repr(value)  # Which tells 1 from True, and makes a NaN equal to itself.
        if type(value) in (dict, OrderedDict, set) and not value:  # Each module has a dozen, for hooks.
            return ()
        if not isinstance(value, tuple):  # Anything else may be shared, or hold itself.
            if _Identity(value) in seen:
                return seen[_Identity(value)]
            seen[_Identity(value)] = len(seen)
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, self._digest(value)
        if isinstance(value, torch.nn.Module | Namespace | SimpleNamespace):
            return type(value), self._describe(vars(value), seen)
        if is_dataclass(value) and not isinstance(value, type):
            return type(value), tuple(
                self._describe(getattr(value, each.name, None), seen) for each in fields(value)
            )
        if isinstance(value, Mapping):
            return tuple((key, self._describe(item, seen)) for key, item in value.items())
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, xxhash.xxh3_128_digest(value.tobytes())
        if isinstance(value, Sequence | set):
            return tuple(self._describe(item, seen) for item in value)
        return _Identity(value)

    def _digest(self, tensor: torch.Tensor) -> bytes:
        if not self._trusts_versions or tensor.is_inference():  # Such a tensor counts no writes.
            return _digest(tensor)
        known = self._versions.get(_Identity(tensor))
        if known is None or (known.address, known.writes) != (tensor.data_ptr(), tensor._version):
            known = _Version(tensor.data_ptr(), tensor._version, _digest(tensor))
            self._versions[_Identity(tensor)] = known
        return known.digest
