"""Other forms of the ops that PyTorch's ONNX exporter refuses or mistranslates."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import INT64, opset18
from torch import fx

aten = torch.ops.aten


def _squeeze(node: fx.Node) -> None:
    """PyTorch leaves an axis alone unless its size is 1, where ONNX's Squeeze fails."""
    x, *asked = node.args
    shape = x.meta["val"].shape
    axes = range(len(shape)) if not asked else asked if isinstance(asked[0], int) else asked[0]
    ones = [axis for axis in axes if shape and shape[axis] == 1]
    node.target, node.args = (aten.squeeze.dims, (x, ones)) if ones else (aten.alias.default, (x,))


def _where(node: fx.Node) -> None:
    """The exporter cannot promote a number's type here."""
    result = node.meta["val"]

    def as_tensor(value: Any) -> Any:
        if isinstance(value, fx.Node) and isinstance(value.meta["val"], torch.Tensor):
            return value
        like = {"dtype": result.dtype, "device": result.device}
        return node.graph.call_function(aten.scalar_tensor.default, (value,), like)

    with node.graph.inserting_before(node):
        node.target, node.args = aten.where.self, tuple(map(as_tensor, node.args))


def _refuse_negative_indices(node: fx.Node) -> None:
    """These ops do, where ONNX's count from the end. So such an index becomes one that is too large."""
    place, graph = 1 if node.target is aten.embedding.default else 2, node.graph
    indices = node.args[place]
    with graph.inserting_before(node):
        is_negative = graph.call_function(aten.lt.Scalar, (indices, 0))
        largest = torch.iinfo(indices.meta["val"].dtype).max
        node.update_arg(place, graph.call_function(aten.masked_fill.Scalar, (indices, is_negative, largest)))


def _give_bias(node: fx.Node) -> None:
    """The exporter makes up a bias of the wrong shape for a 3-D conv that has none."""
    x, weight, *rest = node.args
    if rest and rest[0] is not None:
        return
    with node.graph.inserting_before(node):
        zeros = node.graph.call_function(aten.new_zeros.default, (weight, [weight.meta["val"].shape[0]]))
    node.args = (x, weight, zeros, *rest[1:])


_REWRITES = {
    aten.conv3d.default: _give_bias,
    **dict.fromkeys(
        (aten.embedding.default, aten.index_select.default, aten.gather.default), _refuse_negative_indices
    ),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys((aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther), _where),
}


def rewrite(program: torch.export.ExportedProgram) -> None:
    for part in program.graph_module.modules():
        for node in [node for node in part.graph.nodes if node.target in _REWRITES]:
            _REWRITES[node.target](node)
        part.recompile()


def _sum_of_sizes(sizes: Sequence[INT64]) -> INT64:
    return functools.reduce(opset18.Add, sizes)


TRANSLATIONS = {torch.sym_sum: _sum_of_sizes}
"""For what the exporter itself adds to a program."""
