"""Answers a call of a network with the module for its weights and shapes, which it compiles if need be."""

import inspect
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from kiln import _compiler
from kiln._errors import CompileError, InputError
from kiln._module import Module, load
from kiln._tensors import view_at
from kiln._watcher import ProgressFunction
from kiln.torch._cache import Cache, default_folder, key_of
from kiln.torch._export import Nest, export, output_types
from kiln.torch._state import StateReader

_MOST_LOADED = 4  # Each holds the memory of its activations.
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Options:
    """See docs/pytorch.md."""

    threads: int | None = None
    cache_dir: _compiler.File | None = None
    cache_bytes: int = 10 * 2**30
    trust_versions: bool = False
    progress: ProgressFunction | None = None
    window_size: Sequence[int] | None = None
    ensemble: Sequence[torch.nn.Module] = ()
    compiler: Mapping[str, Any] = field(default_factory=dict)
    """The keywords for kiln.compile."""

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        own = {each.name for each in fields(Options)} - {"compiler"}
        of_files = {"model", "output", "input_shapes", "dims", "constants"}
        known = own | (set(inspect.signature(_compiler.compile).parameters) - of_files)
        if unknown := sorted(set(given) - known):
            raise CompileError(
                f"there is no option {unknown[0]!r}; the options are {', '.join(sorted(known))}"
            )
        if (given.get("window") is None) != (given.get("window_size") is None):
            raise CompileError("give both window and window_size, such as 'nnunet' and (128, 128, 128)")
        return Options(
            **{name: value for name, value in given.items() if name in own},
            compiler={name: value for name, value in given.items() if name not in own},
        )


@dataclass(frozen=True)
class _Compiled:
    key: str
    results: Nest
    output_types: Sequence[torch.dtype] | None
    """Where autocast makes them differ from the module's."""


@dataclass(frozen=True)
class _Placement:
    device: torch.device
    threads: int
    stream: int | None

    def load(self, path: Path) -> Module:
        return load(path, threads=self.threads, device=self.device.index or 0, stream=self.stream)


def _leader_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The tensor that says where a call runs. As in PyTorch, a scalar on the CPU goes with any device."""
    placed = [tensor for tensor in tensors if tensor.dim() > 0 or not tensor.is_cpu] or tensors
    devices = sorted({str(tensor.device) for tensor in placed})
    if len(devices) != 1 or not (placed[0].is_cpu or placed[0].is_cuda):
        raise InputError(f"give tensors that are all on the CPU or on one CUDA GPU, not on {devices}")
    return placed[0]


def _refuse_gradients(tensors: Sequence[torch.Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise InputError(
            "an input or a weight needs a gradient, which Kiln does not compute; call the network under "
            "torch.no_grad() or torch.inference_mode()"
        )


def _autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _as_exported(tensors: Sequence[torch.Tensor], network: torch.nn.Module) -> list[torch.Tensor]:
    """Autocast lets inputs and weights differ in width. A module narrows only inside its products."""
    if _autocast_type(_leader_of(tensors).device) is None:
        return list(tensors)
    dtype = next(
        (weight.dtype for weight in network.parameters() if weight.is_floating_point()), torch.float32
    )
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_subclass(torch.Tensor).resolve_neg().contiguous()


def _view_of(dense: torch.Tensor) -> Any:
    """The work goes to the current stream, as an op's does. DLPack would serve only the current device."""
    dtype = str(dense.dtype).removeprefix("torch.")
    return view_at(dense.data_ptr(), dense.__dlpack_device__(), dtype, dense.shape)


class Runner:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._cache = Cache(Path(options.cache_dir or default_folder()), options.cache_bytes)
        self._reader = StateReader(options.trust_versions)
        self._lock = threading.Lock()
        self._state: Hashable = None
        self._compiled: dict[Hashable, _Compiled] = {}
        self._loaded: OrderedDict[Hashable, Module] = OrderedDict()

    def __reduce__(self) -> tuple[Callable[[Options], "Runner"], tuple[Options]]:
        return Runner, (self.options,)

    def run(self, network: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments, tensors = Nest.split((args, kwargs))
        device = _leader_of(tensors).device
        _refuse_gradients([*tensors, *network.parameters()])
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        placement = _Placement(device, self.options.threads or torch.get_num_threads(), stream)
        with self._lock:
            compiled, module = self._prepare([network, *self.options.ensemble], arguments, tensors, placement)
        outputs = self._execute(module, _as_exported(tensors, network))
        if compiled.output_types is not None:
            outputs = [output.to(dtype) for output, dtype in zip(outputs, compiled.output_types, strict=True)]
        return compiled.results.fill(outputs)

    def _prepare(
        self,
        networks: Sequence[torch.nn.Module],
        arguments: Nest,
        tensors: Sequence[torch.Tensor],
        placement: _Placement,
    ) -> tuple[_Compiled, Module]:
        if self.options.window_size is not None:
            tensors = [self._window_of(tensor, self.options.window_size) for tensor in tensors]
        state = self._reader.describe(networks)
        if state != self._state:
            self._state = state
            self._loaded.clear()
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        constants = (arguments.structure, StateReader(False).describe(arguments.leaves))
        call = (state, constants, shapes, placement.device, _autocast_type(placement.device))
        compiled, module = self._compiled.get(call), None
        if compiled is not None:
            module = self._loaded.get((compiled.key, placement)) or self._cache.find(
                compiled.key, placement.load
            )
        if compiled is None or module is None:
            compiled, module = self._compile(networks, arguments, tensors, placement)
            self._compiled[call] = compiled
        self._loaded[compiled.key, placement] = module
        self._loaded.move_to_end((compiled.key, placement))
        if len(self._loaded) > _MOST_LOADED:
            self._loaded.popitem(last=False)
        return compiled, module

    @staticmethod
    def _window_of(volume: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
        if volume.dim() != len(size) + 2:
            raise InputError(
                f"the volume has shape {list(volume.shape)}, but a window of {list(size)} needs "
                f"{len(size) + 2} axes: a batch, channels and {len(size)} spatial ones"
            )
        return torch.empty((), dtype=volume.dtype, device=volume.device).expand(1, volume.shape[1], *size)

    def _compiler_options(self, device: torch.device) -> dict[str, Any]:
        options = dict(self.options.compiler)
        if device.type == "cuda" and options.setdefault("target", "cuda") == "cuda":
            options.setdefault("arch", "sm_{}{}".format(*torch.cuda.get_device_capability(device)))
        options.setdefault("precision", _PRECISIONS.get(_autocast_type(device)))
        return options

    def _compile(
        self,
        networks: Sequence[torch.nn.Module],
        arguments: Nest,
        tensors: Sequence[torch.Tensor],
        placement: _Placement,
    ) -> tuple[_Compiled, Module]:
        options = self._compiler_options(placement.device)
        with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
            models = [Path(scratch, f"network{i}.onnx") for i in range(len(networks))]
            inputs = _as_exported(tensors, networks[0])
            with torch.autocast(placement.device.type, enabled=False):
                nests = [
                    export(each, arguments, inputs, model)
                    for each, model in zip(networks, models, strict=True)
                ]
            records = [options["tuning_records"]] if options.get("tuning_records") else []
            key = key_of([*sorted(Path(scratch).iterdir()), *records], repr(sorted(options.items())))
            options["flags"] = [*options.get("flags", ()), f"--cache-dir={self._cache.kernels}"]

            def write(path: Path) -> None:
                try:
                    _compiler.compile(models[0], path, ensemble=models[1:], **options)
                except CompileError as error:
                    raise CompileError(str(error).replace(f"{scratch}/", "")) from None

            module = self._cache.find(key, placement.load) or self._cache.add(key, write, placement.load)
        narrows = _autocast_type(placement.device) is not None and not options.get("argmax")
        return _Compiled(
            key, nests[0], output_types(networks[0], arguments, tensors) if narrows else None
        ), module

    def _execute(self, module: Module, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        leader = _leader_of(tensors)
        inputs = {port.name: _dense(x) for port, x in zip(module.inputs, tensors, strict=True)}
        shapes = {name: x.shape for name, x in inputs.items()}
        # Like any op on it, this passes on an input's subclass, such as MONAI's MetaTensor with its affine.
        outputs = {
            port.name: torch.Tensor.new_empty(
                leader, module.output_shape(shapes, port.name), dtype=getattr(torch, port.dtype)
            )
            for port in module.outputs
            if not port.depends_on_data
        }
        read, written = ({name: _view_of(x) for name, x in each.items()} for each in (inputs, outputs))
        for name, array in module.run(read, written, progress=self.options.progress).items():
            raw = torch.from_numpy(array.reshape(-1).view("uint8"))  # NumPy's bfloat16 is not PyTorch's.
            outputs[name] = raw.view(getattr(torch, array.dtype.name)).view(array.shape).to(leader.device)
        return [outputs[port.name] for port in module.outputs]
