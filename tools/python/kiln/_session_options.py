"""ONNX Runtime's providers and options, in Kiln's terms."""

import ctypes
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kiln._errors import InputError, UnavailableError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Provider = str | tuple[str, Mapping[str, Any]]

_HONOURED = {CPU: (), CUDA: ("device_id", "user_compute_stream", "has_user_compute_stream", "use_tf32")}
# They steer ONNX Runtime's own allocator and its use of cuDNN, and change nothing that a caller can see.
_MOOT = ("arena_extend_strategy", "cudnn_conv", "do_copy_in_default_stream", "prefer_nhwc", "use_arena")
_UNHONOURED = {
    "enable_profiling": "use session.module.bind(...).profile()",
    "optimized_model_filepath": "kiln.compile writes a module",
}
_MARK = 0x6B696C6E
_CAPABILITY = (75, 76)  # The numbers of the attributes for its major and its minor version.


@dataclass(frozen=True)
class Placement:
    provider: str = CPU
    compile_options: dict[str, Any] = field(default_factory=dict)
    load_options: dict[str, Any] = field(default_factory=dict)


def _architecture_of(ordinal: int) -> str | None:
    try:
        driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    if driver.cuInit(0) != 0 or driver.cuDeviceGet(ctypes.byref(device), ordinal) != 0:
        return None
    version = ctypes.c_int(), ctypes.c_int()
    for number, attribute in zip(version, _CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
    return f"sm_{version[0].value}{version[1].value}"


def _with_options(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        raise InputError(f"give the providers as a list, such as [{providers!r}]")
    pairs = [(each, {}) if isinstance(each, str) else each for each in providers]
    if options:
        if len(options) != len(providers) or any(own for _, own in pairs):
            raise InputError("give provider_options as one dict for each name in providers")
        pairs = [(name, own) for (name, _), own in zip(pairs, options, strict=True)]
    for name, own in pairs:
        if name not in _HONOURED:
            raise InputError(f"Kiln has no {name}; its providers are {CUDA} and {CPU}")
        for key in own:
            if key not in _HONOURED[name] and not key.startswith(_MOOT):
                raise InputError(f"Kiln cannot honour the option {key!r} of {name}; leave it out")
    return pairs


def choose_provider(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None) -> Placement:
    """The first that this machine has."""
    missing = ""
    for name, own in _with_options(providers, options):
        if name == CPU:
            if missing:
                warnings.warn(f"{missing}, so the session runs on the CPU", stacklevel=3)
            return Placement()
        device = int(own.get("device_id", 0))
        if arch := _architecture_of(device):
            uses_tf32 = str(own.get("use_tf32")) in ("1", "True") and arch != "sm_75"
            stream = int(own["user_compute_stream"]) if "user_compute_stream" in own else None
            precision = "tf32" if uses_tf32 else "fp32"
            compiling = {"target": "cuda", "arch": arch, "precision": precision}
            return Placement(CUDA, compiling, {"device": device, "stream": stream})
        missing = f"there is no CUDA device {device}"
    if missing:
        raise UnavailableError(f"{missing}; install NVIDIA's driver, or add {CPU} to the providers")
    return Placement()


def _probe(options: Any, inputs: Sequence[Any], weights: Sequence[Any]) -> Any:
    """An onnxruntime.SessionOptions tells its overrides only to a session. This one computes nothing."""
    import onnxruntime
    from onnx import helper

    constants = [helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in weights]
    graph = helper.make_graph([], "probe", inputs, [*inputs, *constants], weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)])
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[CPU])


def refuse_unhonoured(options: Any, weight_names: Sequence[str]) -> None:
    from onnx import TensorProto, helper

    for name, remedy in _UNHONOURED.items():
        if getattr(options, name):
            raise InputError(f"Kiln cannot honour the session option {name}; {remedy}")
    refusal = InputError(
        "Kiln cannot honour session options that replace initializers; put them in the model"
    )
    marks = [helper.make_tensor(name, TensorProto.INT64, [], [_MARK]) for name in weight_names]
    try:
        values = _probe(options, [], marks).run(None, {}) if marks else []
    except Exception as error:  # Its errors have no other common base.
        raise refusal from error
    if any(value.tolist() != _MARK for value in values):
        raise refusal


def overridden_shapes(options: Any, inputs: Sequence[Any]) -> list[list[Any]]:
    return [each.shape for each in _probe(options, inputs, []).get_inputs()] if inputs else []
