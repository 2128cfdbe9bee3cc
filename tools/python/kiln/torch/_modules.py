"""Finds the module for a call's weights and sizes: loaded, in the cache, or by compiling it. Runs it."""

import importlib.metadata
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from kiln import _compiler
from kiln._cache import Cache, default_folder, digest_of, key_of
from kiln._errors import CompileError, InputError
from kiln._module import Module, load
from kiln._tensors import view_at
from kiln.torch._captured import Call
from kiln.torch._options import Options
from kiln.torch._weights import StateFinder, WeightReader

_MOST_LOADED = 4  # Each holds the memory of its activations.


@dataclass(frozen=True)
class _Placement:
    device: torch.device
    threads: int
    stream: int | None

    def load(self, path: Path) -> Module:
        return load(path, threads=self.threads, device=self.device.index or 0, stream=self.stream)


@cache
def _parse(guard: str) -> Any:
    return compile(guard, "guard", "eval")


def _holds(guard: str, sizes: Sequence[int]) -> bool:
    return bool(eval(_parse(guard), SYMPY_INTERP, {"L": {f"t{i}": size for i, size in enumerate(sizes)}}))


def _dense(tensor: Tensor) -> Tensor:
    dense = tensor.detach().as_subclass(Tensor).resolve_neg().contiguous()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


def _view_of(dense: Tensor) -> Any:
    """The work goes to the current stream, as an op's does. DLPack would serve only the current device."""
    dtype = str(dense.dtype).removeprefix("torch.")
    return view_at(dense.data_ptr(), (2, dense.device.index) if dense.is_cuda else (1, 0), dtype, dense.shape)


@dataclass
class _Loaded:
    """The modules for the weights at some addresses, until they are freed. Layers may share a graph."""

    reader: WeightReader
    watchers: list[Any]
    digests: tuple[bytes, ...] = ()
    modules: OrderedDict[tuple[Hashable, str], Module] = field(default_factory=OrderedDict)
    """By all else that they were compiled and loaded for, and their guards."""


class Modules:
    """Several calls are those of an ensemble's members."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._cache = Cache(Path(options.cache_dir or default_folder("torch")), options.cache_bytes)
        self._lock = threading.Lock()
        self._loaded: dict[tuple[int, ...], _Loaded] = {}
        self.finder = StateFinder()

    def run(self, calls: Sequence[Call], inputs: Sequence[Tensor]) -> list[Tensor]:
        device = calls[0].graph.device
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"give tensors that are on the CPU or on a CUDA GPU, not on {device}")
        if calls[0].graph.needs_gradients:
            raise InputError(
                "an input or a weight needs a gradient, which Kiln does not compute; call the network under "
                "torch.no_grad() or torch.inference_mode()"
            )
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        placement = _Placement(device, self._options.threads or torch.get_num_threads(), stream)
        with self._lock:
            module = self._module_for(calls, placement)
        return self._execute(module, [_dense(x).to(device) for x in inputs], device)

    def _loaded_for(self, weights: Sequence[Tensor]) -> _Loaded:
        identity = tuple(weight.data_ptr() for weight in weights)
        if identity not in self._loaded:
            owner = weakref.ref(self)

            def forget(_: object) -> None:
                if (modules := owner()) is not None:
                    modules._loaded.pop(identity, None)

            watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
            self._loaded[identity] = _Loaded(WeightReader(self._options.trust_versions), watchers)
        loaded = self._loaded[identity]
        digests = loaded.reader.digests(weights)
        if digests != loaded.digests:
            loaded.digests = digests
            loaded.modules.clear()
        return loaded

    def _module_for(self, calls: Sequence[Call], placement: _Placement) -> Module:
        loaded = self._loaded_for([weight for call in calls for weight in call.weights.values()])
        recipe = tuple(call.recipe() for call in calls)
        sizes = calls[0].varying_sizes()
        for wanted, guard in loaded.modules:
            if wanted == (recipe, placement) and _holds(guard, sizes):
                loaded.modules.move_to_end((wanted, guard))
                return loaded.modules[wanted, guard]
        self.finder.note(dict(zip(calls[0].weights, loaded.digests, strict=False)), calls[0].graph.buffers)
        guard, module = self._find_or_compile(calls, recipe, loaded.digests, placement)
        loaded.modules[(recipe, placement), guard] = module
        if len(loaded.modules) > _MOST_LOADED:
            loaded.modules.popitem(last=False)
        return module

    def _find_or_compile(
        self, calls: Sequence[Call], recipe: object, weights: object, placement: _Placement
    ) -> tuple[str, Module]:
        options = {name: value for name, value in self._options.compiler.items() if value is not None}
        if placement.device.type == "cuda" and options.setdefault("target", "cuda") == "cuda":
            options.setdefault("arch", "sm_{}{}".format(*torch.cuda.get_device_capability(placement.device)))
        records = [options["tuning_records"]] if options.get("tuning_records") else []
        key = key_of(
            (recipe, weights, sorted(options.items()), importlib.metadata.version("onnxscript")), records
        )
        for guard in self._cache.notes(key):
            if _holds(guard, calls[0].varying_sizes()) and (
                module := self._cache.find(digest_of((key, guard)), placement.load)
            ):
                return guard, module
        return self._compile(calls, key, options, placement)

    def _compile(
        self, calls: Sequence[Call], key: str, options: dict[str, Any], placement: _Placement
    ) -> tuple[str, Module]:
        from kiln.torch._export import export  # ONNX's packages are slow to import.

        with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
            models = [Path(scratch, f"network{i}.onnx") for i in range(len(calls))]
            sums_windows = self._options.window_size is not None
            first, *_ = (export(*pair, widens=sums_windows) for pair in zip(calls, models, strict=True))
            flags = [*options.pop("flags", ()), f"--cache-dir={self._cache.kernels}"]
            if "precision" not in options and first.precision is not None:
                # The graph's own types say what may be rounded.
                options["precision"] = first.precision
                flags += ["--disable-pass=narrow-storage", *(f"--keep-fp32={n}" for n in first.wide_products)]

            def write(path: Path) -> None:
                try:
                    _compiler.compile(
                        models[0], path, ensemble=models[1:], dims=first.dims, flags=flags, **options
                    )
                except CompileError as error:
                    raise CompileError(str(error).replace(f"{scratch}/", "")) from None

            guard = " and ".join(f"({each})" for each in first.guards)
            self._cache.add_note(key, guard)
            return guard, self._cache.add(digest_of((key, guard)), write, placement.load)

    def _execute(self, module: Module, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        inputs = {port.name: x for port, x in zip(module.inputs, tensors, strict=True)}
        shapes = {name: x.shape for name, x in inputs.items()}
        outputs = {
            port.name: torch.empty(
                module.output_shape(shapes, port.name)
                if any(isinstance(size, str) for size in port.shape)
                else port.shape,
                dtype=getattr(torch, port.dtype),
                device=device,
            )
            for port in module.outputs
            if not port.depends_on_data
        }
        read, written = ({name: _view_of(x) for name, x in each.items()} for each in (inputs, outputs))
        for name, array in module.run(read, written, progress=self._options.progress).items():
            raw = torch.from_numpy(array.reshape(-1).view("uint8"))  # NumPy's bfloat16 is not PyTorch's.
            outputs[name] = raw.view(getattr(torch, array.dtype.name)).view(array.shape).to(device)
        return [outputs[port.name] for port in module.outputs]
