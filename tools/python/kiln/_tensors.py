"""Describes NumPy arrays and DLPack tensors to a module, where they lie."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kiln._abi import DLDataType, DLTensor
from kiln._errors import InputError, KilnError


class SupportsDLPack(Protocol):
    def __dlpack__(self, *, stream: Any = ...) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Array | np.generic | SupportsDLPack

_HOST = 1
_DEVICES_WITH_STREAMS = (2, 13)  # CUDA's own memory, and its managed memory.
_READ_ONLY, _COPIED = 1, 2

# DLPack's code and bits, by NumPy's name. Those after bool come from the package ml_dtypes.
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bool": (6, 8),
    "bfloat16": (4, 16),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
    "float4_e2m1fn": (17, 8),
}
_TYPE_NAMES = {code: name for name, code in _TYPES.items()}


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class View:
    tensor: DLTensor
    owner: object
    """Keeps the memory alive. A DLPack capsule is never consumed, so it frees its own tensor."""
    refresh: Callable[[], object] | None = None
    """Where the view is of a copy, this fills it from the original."""

    @property
    def is_on_gpu(self) -> bool:
        return self.tensor.device_type in _DEVICES_WITH_STREAMS


def type_name(dtype: DLDataType) -> str:
    return _TYPE_NAMES[dtype.code, dtype.bits]


@cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        try:
            import ml_dtypes  # noqa: F401  (It registers its types with NumPy.)
        except ImportError:
            raise KilnError(f"NumPy has no {name}; install ml_dtypes") from None
    return np.dtype(name)


@cache
def _dlpack_type(dtype: np.dtype[Any]) -> DLDataType | None:
    return DLDataType(*_TYPES[dtype.name], 1) if dtype.name in _TYPES else None


def new_array(shape: list[int], dtype: str) -> Array:
    return np.empty(shape, _numpy_type(dtype))


def copy_of(tensor: DLTensor) -> Array:
    array = new_array(tensor.shape[: tensor.ndim], type_name(tensor.dtype))
    ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
    return array


def _view_of_array(array: Array, what: str, is_written: bool) -> View:
    dtype = _dlpack_type(array.dtype)
    if dtype is None:
        raise InputError(f"{what} is {array.dtype}, which no module takes")
    refresh = None
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        if is_written:
            raise InputError(f"{what} is not dense, row-major and aligned; give it a new array")
        original, array = array, np.empty(array.shape, array.dtype.newbyteorder("="))
        refresh = partial(np.copyto, array, original)
    if is_written and not array.flags.writeable:
        raise InputError(f"{what} is read-only")
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    return View(DLTensor(array.ctypes.data, _HOST, 0, array.ndim, dtype, shape), array, refresh)


def _export(value: Any, stream: int) -> Any:
    # The producer orders its pending work before whatever comes later on that stream.
    ordering = {"stream": stream} if value.__dlpack_device__()[0] in _DEVICES_WITH_STREAMS else {}
    try:
        return value.__dlpack__(**ordering, max_version=(1, 1))
    except TypeError:  # A producer from before DLPack 1.0.
        return value.__dlpack__(**ordering)


def view_at(address: int, device: tuple[int, int], dtype: str, shape: Sequence[int]) -> View:
    """Of dense memory that the caller keeps valid, and in order with the module's stream."""
    if dtype not in _TYPES:
        raise InputError(f"no module takes a tensor of {dtype}")
    sizes = (ctypes.c_int64 * len(shape))(*shape)
    return View(DLTensor(address, *device, len(shape), DLDataType(*_TYPES[dtype], 1), sizes), None)


def view_of(value: Tensor | View, what: str, stream: int, is_written: bool = False) -> View:
    if isinstance(value, View):
        return value
    if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and not is_written):
        return _view_of_array(np.asarray(value), what, is_written)
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"{what} is of type {type(value).__name__}; give a NumPy array or a DLPack tensor")
    try:
        capsule = _export(value, stream)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"{what} cannot be shared: {error}") from error
    name = _capsule_name(capsule)
    address = _capsule_address(capsule, name)
    if name == b"dltensor":
        return View(DLTensor.from_address(address), capsule)
    versioned = _VersionedTensor.from_address(address)
    if name != b"dltensor_versioned" or versioned.version[0] != 1:
        raise InputError(f"{what} gave no tensor of DLPack 1")
    if is_written and versioned.flags & (_READ_ONLY | _COPIED):
        raise InputError(f"{what} is read-only")
    return View(versioned.tensor, capsule)
