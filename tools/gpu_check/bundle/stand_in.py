"""kiln.torch with tensors on the GPU. It compiles, so it needs the `kiln` command."""

import copy
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from eager import MODEL_BOUNDS, Sample, device, synchronize
from isolation import Record
from torch import Tensor, nn
from workspace import Workspace

import kiln

if TYPE_CHECKING:
    import kiln.torch

WINDOW = (6, 8, 8)
# Takes the network, the input and kiln.torch's options, and returns the output.
Use = Callable[[nn.Module, Tensor, dict[str, Any]], Tensor]


def plainly(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    return kiln.torch.compile(net, **options)(x)


def on_a_side_stream(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    streams, fast = torch.get_device_module(device()), kiln.torch.compile(net, **options)
    synchronize()
    with streams.stream(streams.Stream()):
        results = [fast(x * scale) for scale in (3, 2, 1)]
    synchronize()
    return results[-1]


def after_a_change(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    """As nnU-Net goes through its folds."""
    with torch.inference_mode():
        twin = copy.deepcopy(net)
        twin[0].weight.neg_()
        fast = kiln.torch.compile(twin, **options)
        fast(x)
        twin.load_state_dict(net.state_dict())
        return fast(x)


def under_autocast(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    with torch.autocast(device().type, torch.float16):
        return plainly(net, x, options)


def as_one_window(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    return plainly(net, x, options | {"window": "monai", "window_size": WINDOW})


def as_a_backend(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    return torch.compile(net, backend=kiln.torch.backend, dynamic=True, options=options)(x)


USES: list[Use] = [plainly, on_a_side_stream, after_a_change, under_autocast, as_one_window, as_a_backend]


def check_use(use: Use, space: Workspace) -> Iterator[Record]:
    if missing := [name for name in ("onnxscript", "xxhash") if importlib.util.find_spec(name) is None]:
        yield {"verdict": "skipped", "message": f"kiln.torch needs {' and '.join(missing)}"}
        return
    if (compiler := space.program("kiln")) is None:
        yield {"verdict": "skipped", "message": "there is no `kiln` here; prepare with --with-compiler"}
        return
    os.environ["PATH"] = f"{compiler.parent}:{os.environ['PATH']}"
    torch.manual_seed(0)
    layers = (
        nn.Conv3d(2, 16, 3, padding=1),
        nn.InstanceNorm3d(16, affine=True),
        nn.LeakyReLU(),
        nn.Conv3d(16, 3, 1),
    )
    net, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 2, *WINDOW)
    sample = Sample(x, copy.deepcopy(net).double()(x.double())).on_device()
    options: dict[str, Any] = {"cache_dir": space.folder / "torch"}
    if device().type != "cuda":
        options |= {"target": "cuda", "arch": "sm_90"}
    torch.compiler.reset()
    # It takes no turn: it compiles for seconds, and its kernels run for microseconds.
    y = use(net.to(device()), sample.x, options)
    yield sample.verdict(y, MODEL_BOUNDS["fp16" if use is under_autocast else "fp32"])
