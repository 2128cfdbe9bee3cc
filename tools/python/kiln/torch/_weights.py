"""Tells whether weights are still those that were compiled."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cache

import torch
import xxhash

_GROUP_BYTES = 1 << 26
_ROW_WORDS = 1 << 12
_CHANGES_OF_STATE = 2


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().as_subclass(torch.Tensor).resolve_conj().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def digest(tensor: torch.Tensor) -> bytes:
    result: bytes = xxhash.xxh3_128_digest(_bytes_of(tensor).cpu().numpy())
    return result


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    random = torch.Generator().manual_seed(0)
    count = _ROW_WORDS + 2 * _GROUP_BYTES // (4 * _ROW_WORDS)
    return (torch.randint(-(2**63), 2**63 - 1, [count], generator=random, device="cpu") | 1).to(device)


def _groups(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Their bytes, in few enough pieces to spare launches, and small enough ones to spare memory."""
    group: list[torch.Tensor] = []
    size = 0
    for data in map(_bytes_of, tensors):
        for piece in data.split(_GROUP_BYTES) if len(data) > _GROUP_BYTES else [data]:
            group.append(piece)
            if (size := size + len(piece)) >= _GROUP_BYTES:
                yield group
                group, size = [], 0
    if group:
        yield group


def checksums(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Computed where the tensors lie: sums of their 32-bit words times random odd numbers, modulo 2⁶⁴."""
    sums = []
    for group in _groups(tensors):
        padding = group[0].new_zeros(-sum(map(len, group)) % (4 * _ROW_WORDS))
        rows = torch.cat([*group, padding]).view(torch.int32).view(-1, _ROW_WORDS)
        factors = _multipliers(rows.device)
        sums.append(((rows * factors[:_ROW_WORDS]).sum(1) * factors[_ROW_WORDS:][: len(rows)]).sum())
    return tuple(torch.stack(sums).tolist()) if sums else ()


class WeightReader:
    """PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to a tensor from
    inference mode. So all weights are read each time, unless `trusts_versions`."""

    def __init__(self, trusts_versions: bool) -> None:
        self._trusts_versions = trusts_versions
        self._stamp: Hashable = None
        self._digests: tuple[bytes, ...] = ()

    def digests(self, weights: Sequence[torch.Tensor]) -> tuple[bytes, ...]:
        """A GPU's weights cross the bus only when they have changed."""
        if self._trusts_versions and not any(weight.is_inference() for weight in weights):
            stamp: Hashable = tuple((id(weight), weight._version) for weight in weights)
        elif len({weight.device for weight in weights if not weight.is_cpu}) == 1:
            on_host = tuple(digest(weight) for weight in weights if weight.is_cpu)
            stamp = on_host, checksums([weight for weight in weights if not weight.is_cpu])
        else:
            return tuple(map(digest, weights))
        if stamp != self._stamp:
            self._digests, self._stamp = tuple(map(digest, weights)), stamp
        return self._digests


class StateFinder:
    """Tells the buffers that are a network's state, such as a stream's last frames, from its weights.
    Those change from call to call while the parameters do not, and must not cost a compile each time."""

    def __init__(self) -> None:
        self.state: set[int] = set()
        self._changes: Counter[int] = Counter()
        self._parameters: Hashable = None
        self._buffers: Mapping[int, bytes] = {}

    def note(self, digests: Mapping[int, bytes], buffers: Collection[int]) -> None:
        """Both are by the arguments' places."""
        parameters = tuple(value for place, value in digests.items() if place not in buffers)
        now = {place: value for place, value in digests.items() if place in buffers}
        if parameters == self._parameters:
            self._changes.update(place for place in now if self._buffers.get(place) != now[place])
            self.state = {place for place, count in self._changes.items() if count >= _CHANGES_OF_STATE}
        self._parameters, self._buffers = parameters, now
