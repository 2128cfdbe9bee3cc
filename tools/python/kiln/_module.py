"""A loaded module, and runs of it."""

import ctypes
import difflib
import itertools
import json
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from kiln import _abi
from kiln._contexts import Contexts
from kiln._cuda_stream import DEFAULT_STREAM, CudaStream
from kiln._errors import InputError, KilnError
from kiln._library import Library
from kiln._system import system
from kiln._tensors import Array, Tensor, View, copy_of, new_array, type_name, view_of
from kiln._watcher import ProgressFunction

_thread_groups = itertools.count(1)


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    dtype: str
    """NumPy's name for it."""
    shape: tuple[int | str, ...]
    """A size that is not fixed is a symbol, or for an output a formula."""
    depends_on_data: bool
    """Whether only a run can tell the shape."""


def _describe_ports(api: _abi.Api, direction: int) -> Iterator[Port]:
    port, dim = _abi.Port(), _abi.Dim()
    for index in range(api.port_count(direction)):
        api.describe_port(direction, index, port)
        shape = []
        for axis in range(port.ndim):
            api.describe_dim(direction, index, axis, dim)
            shape.append(dim.name.decode(errors="replace") or dim.min)
        name = ctypes.string_at(port.name, port.name_length).decode(errors="surrogateescape")
        yield Port(name, type_name(port.dtype), tuple(shape), bool(port.depends_on_data))


def require_known(given: Iterable[str], ports: Sequence[Port], role: str) -> None:
    names = [port.name for port in ports]
    for name in given:
        if name not in names:
            hint = "".join(
                f"; did you mean {close!r}?" for close in difflib.get_close_matches(str(name), names, 1)
            )
            raise InputError(f"the model has no {role} {name!r} (its {role}s are {names}){hint}")


def _require_inputs(given: Mapping[str, object], ports: Sequence[Port]) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"give the inputs as a dict with the keys {[port.name for port in ports]}")
    require_known(given, ports, "input")
    if missing := [port.name for port in ports if port.name not in given]:
        raise InputError(f"the inputs lack {missing}")


def _contents_of(file: BinaryIO) -> bytes:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return mapped[:]


def _unpickle(contents: Sequence[bytes], options: dict[str, Any]) -> "Module":
    with ExitStack() as files:
        path, *weights = (files.enter_context(system.temporary_file(content)) for content in contents)
        module = load(path, weights=weights[0] if weights else None, **options)
        module._temporary_files.push(files.pop_all())
        return module


_modules: "weakref.WeakSet[Module]" = weakref.WeakSet()


def _after_fork() -> None:
    for module in _modules:
        module._contexts.after_fork()


system.call_after_fork(_after_fork)


class Module:
    """What `load` returns. Threads that share it run at once, over the same weights and workers."""

    def __init__(self, path: Path, options: _abi.Options, stream: int | None) -> None:
        library = Library(path)
        self._api = library.api
        self._path, self._options = path, options
        self._contexts = Contexts(self._api, options, path)
        resources = ExitStack()
        self._temporary_files = resources.enter_context(ExitStack())
        resources.callback(library.unload)
        resources.callback(self._contexts.destroy)
        # For pickling, by when their names may lead to other files or to none.
        self._files: list[BinaryIO] = [resources.enter_context(path.open("rb"))]
        self._release = weakref.finalize(self, resources.close)
        # At exit, a daemon thread may still be running it.
        self._release.atexit = False  # type: ignore[misc]

        self.metadata: dict[str, Any] = json.loads(self._api.metadata())
        self._stream = stream or DEFAULT_STREAM
        only_queues = stream is not None and self.metadata["target"].startswith("cuda")
        if only_queues:  # PyTorch calls its default stream 0, which the C interface would take for none.
            options.stream = self._stream
        self.inputs = tuple(_describe_ports(self._api, _abi.INPUT))
        self.outputs = tuple(_describe_ports(self._api, _abi.OUTPUT))
        try:
            with self._contexts.borrow():
                weights = _abi.weights_path(self._api, self._context) or options.weights_path
        except KilnError:
            self.close()
            raise
        # A CUDA module has chosen its plan only now.
        self.metadata = json.loads(self._api.metadata())
        if self.metadata["requirements"].get("weights_file") and weights is not None:
            weights_file = Path(os.fsdecode(weights))
            self._files.append(resources.enter_context(weights_file.open("rb")))
        self._queue = CudaStream(self._stream, options.device) if only_queues else None
        if self._queue is not None:
            resources.callback(self._queue.close)
        _modules.add(self)

    def output_shape(
        self, inputs: Mapping[str, Sequence[int]], name: str | None = None
    ) -> tuple[int | None, ...]:
        """The shape that an output has for inputs of these shapes, with None where only a run can tell.

        name: may be left out if there is only one output.
        """
        names = [port.name for port in self.outputs]
        if name is None and len(names) != 1:
            raise InputError(f"name one of the outputs {names}")
        require_known([] if name is None else [name], self.outputs, "output")
        _require_inputs(inputs, self.inputs)
        index = 0 if name is None else names.index(name)
        shapes = [(ctypes.c_int64 * len(inputs[port.name]))(*inputs[port.name]) for port in self.inputs]
        tensors = (_abi.DLTensor * len(shapes))(
            *(_abi.DLTensor(ndim=len(each), shape=each) for each in shapes)
        )
        with self._contexts.borrow():
            self._check(self._api.set_shapes(self._context, tensors))
            return tuple(size if size >= 0 else None for size in self._output_shape(index))

    def run(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor] | None = None,
        *,
        progress: ProgressFunction | None = None,
    ) -> dict[str, Array]:
        """Writes into the tensors in `outputs`, and returns the other outputs as new NumPy arrays.

        progress: is given the fraction done, about 20 times a second. An exception from it stops the run.
        """
        return self.bind(inputs, outputs).run(progress=progress)

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor] | None = None) -> "Binding":
        """Prepares to run on the same memory many times."""
        return Binding(self, inputs, outputs or {})

    def close(self) -> None:
        """Frees the module's threads and memory now, rather than when it is collected."""
        self._contexts.drain()
        self._release()

    def __enter__(self) -> "Module":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., "Module"], tuple[list[bytes], dict[str, Any]]]:
        """Carries the module's bytes, so that it needs no file where it arrives. A stream stays behind."""
        if not self._release.alive:
            raise KilnError("the module is closed")
        if self.metadata["requirements"].get("weights_file") and len(self._files) == 1:
            raise KilnError(f"{self._path} does not tell where its weights are; load it with weights=FILE")
        options = {name: getattr(self._options, name) for name in ("threads", "device", "platform")}
        return _unpickle, ([_contents_of(file) for file in self._files], options)

    def _output_shape(self, index: int) -> list[int]:
        shape = (ctypes.c_int64 * len(self.outputs[index].shape))()
        self._check(self._api.output_shape(self._context, index, shape))
        return list(shape)

    @property
    def _context(self) -> ctypes.c_void_p:
        """The one that this thread has borrowed."""
        return self._contexts.current.handle

    def _check(self, status: int) -> None:
        self._contexts.current.check(status)


class Binding:
    """A module with the tensors that it reads and writes. Each run overwrites the last one's arrays."""

    def __init__(self, module: Module, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        _require_inputs(inputs, module.inputs)
        require_known(outputs, module.outputs, "output")
        self._module = module
        self._views: list[View] = []
        self._to_hold: list[object] = []
        self._arrays: dict[int, Array] = {}
        self._inputs = (_abi.DLTensor * len(module.inputs))()
        self._outputs = (_abi.DLTensor * len(module.outputs))()
        for index, port in enumerate(module.inputs):
            self._inputs[index] = self._describe(inputs[port.name], f"input {port.name!r}", False)
        with module._contexts.borrow():
            module._check(module._api.set_shapes(module._context, self._inputs))
            for index, port in enumerate(module.outputs):
                self._bind_output(index, port, outputs.get(port.name))
        if module._queue is not None and self._to_hold:
            weakref.finalize(self, module._queue.hold, self._to_hold).atexit = False  # type: ignore[misc]

    def run(self, *, progress: ProgressFunction | None = None) -> dict[str, Array]:
        """As `Module.run`."""
        return self._run(None, progress)

    def profile(self) -> list[float]:
        """Runs, and returns the milliseconds of each entry in the metadata's "kernels"."""
        timings = (_abi.Timing * len(self._module.metadata["kernels"]))()
        self._run(timings, None)
        return [timing.duration_ns / 1e6 for timing in timings]

    def _describe(self, value: Tensor, what: str, is_written: bool) -> _abi.DLTensor:
        view, queue = view_of(value, what, self._module._stream, is_written), self._module._queue
        self._views.append(view)
        if (
            queue is not None
            and view.is_on_gpu
            and view.owner is not None
            and not queue.tell_allocator(value)
        ):
            self._to_hold.append(view.owner)
        return view.tensor

    def _bind_output(self, index: int, port: Port, value: Tensor | None) -> None:
        if port.depends_on_data:  # A zeroed tensor becomes a view of the context's memory.
            if value is not None:
                raise InputError(f"output {port.name!r} has a shape that depends on data; leave it out")
            return
        if value is None:
            value = self._arrays[index] = new_array(self._module._output_shape(index), port.dtype)
        self._outputs[index] = self._describe(value, f"output {port.name!r}", True)

    def _run(self, timings: Any, progress: ProgressFunction | None) -> dict[str, Array]:
        module = self._module
        # The run fills in the views, which another binding's run may move.
        outputs = type(self._outputs).from_buffer_copy(self._outputs)
        with module._contexts.borrow():
            for view in self._views:
                if view.refresh is not None:
                    view.refresh()
            module._contexts.current.run(self._inputs, outputs, timings, progress)
            return {
                port.name: copy_of(outputs[index]) if port.depends_on_data else self._arrays[index]
                for index, port in enumerate(module.outputs)
                if port.depends_on_data or index in self._arrays
            }


def load(
    path: str | os.PathLike[str],
    *,
    threads: int = 0,
    device: int = 0,
    platform: int = 0,
    stream: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    verify: bool = False,
    skip_checksums: bool = False,
) -> Module:
    """Loads a module. That runs its code, so load only one that you trust.

    threads: for a CPU; 0 is one for each usable core.
    device, platform: the numbers of the GPU, and of its OpenCL platform.
    stream: the address of your CUDA stream or OpenCL queue; 0 is CUDA's default stream.
    weights: the file of separate weights, unless it lies beside the module.
    verify: compare the checksums even if an earlier load has, and refuse a module that has none.
    skip_checksums: otherwise do not compare them, which leaves the weights unread.
    """
    options = _abi.Options(ctypes.sizeof(_abi.Options), threads, device, platform, stream)
    if weights is not None:
        options.weights_path = os.fsencode(weights)
    options.verify, options.skip_checksums = verify, skip_checksums
    options.thread_group = next(_thread_groups)
    module = Module(Path(path), options, stream)
    if verify and "weights_checksum" not in module.metadata:
        module.close()
        raise KilnError(f"{path}: the module has no checksums; compile it again to add them")
    return module
