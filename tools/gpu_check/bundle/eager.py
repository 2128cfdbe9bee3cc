"""A case in PyTorch: its input, its answer in float64, and its network."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from isolation import Record
from torch import Tensor
from workspace import Workspace

MODEL_BOUNDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
Network = Callable[[Tensor], Tensor]


@cache
def device() -> torch.device:
    """With no GPU, the same lines rehearse on the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def synchronize() -> None:
    torch.get_device_module(device()).synchronize()


def allow_tf32(is_allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed


def arrays_of(case: Record, space: Workspace) -> list[Tensor]:
    """The weights of a case that has code, and otherwise its input and its answer."""
    with np.load(space.unpacked(case["arrays"])) as arrays:
        return [torch.from_numpy(array) for array in arrays.values()]


def network(code: str, weights: list[Tensor], dtype: torch.dtype, layout: torch.memory_format) -> Network:
    """Like a module, it takes and gives dense row-major tensors of one type, whatever it computes in."""
    # The code says `device(type='cpu')` where it makes a tensor.
    place = device()
    names = {"torch": torch, "inf": math.inf, "device": lambda **_: place}
    exec(code, names)
    forward = names["forward"]
    rank = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(layout)

    def convert(tensor: Tensor) -> Tensor:
        own_type = dtype if tensor.is_floating_point() else tensor.dtype
        own_layout = layout if tensor.ndim == rank else torch.preserve_format
        return tensor.to(place, own_type, memory_format=own_layout)

    converted = [convert(weight) for weight in weights]

    def run(x: Tensor) -> Tensor:
        y = forward(None, *converted, convert(x))[0]
        return y.to(x.dtype, memory_format=torch.contiguous_format).contiguous()

    return run


@dataclass(frozen=True)
class Sample:
    x: Tensor
    expected: Tensor

    def on_device(self) -> "Sample":
        return Sample(self.x.to(device()), self.expected.to(device()))

    def blank(self) -> Tensor:
        return torch.full(self.expected.shape, torch.nan, device=self.x.device)

    def error_of(self, y: Tensor) -> float:
        return float((y - self.expected).norm() / self.expected.norm())

    def verdict(self, y: Tensor, bound: float) -> Record:
        error = self.error_of(y)
        return {"verdict": "ok" if error <= bound else "WRONG", "error": error}


def sample_of(case: Record, space: Workspace) -> Sample:
    """On the host. All of a case's jobs share one answer, which is rounded to f32."""
    if "code" not in case:
        return Sample(*arrays_of(case, space))
    x = torch.randn(case["input_shape"], generator=torch.Generator().manual_seed(0))

    def compute(path: Path) -> None:
        weights = arrays_of(case, space)
        torch.backends.cudnn.benchmark = False
        with space.gpu(alone=False):
            run = network(case["code"], weights, torch.float64, torch.contiguous_format)
            expected = run(x.double()).float().cpu()
        torch.save(expected, path)

    return Sample(x, torch.load(space.once(f"{case['name']}.expected", compute), mmap=True))
