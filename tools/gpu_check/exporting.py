"""One model in two forms: ONNX for Kiln, and plain calls of PyTorch's operators for the GPU machine."""

import copy
import logging
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from export import BATCH_NORMS
from torch import Tensor, fx, nn

aten = torch.ops.aten


def fold_batch_norms(model: nn.Module, example: Tensor) -> None:
    """As anyone who deploys would. A norm is taken to follow the conv that was declared before it."""
    before = model(example)
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d | nn.Conv3d) and isinstance(norm, BATCH_NORMS):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    is_left = any(isinstance(module, BATCH_NORMS) for module in model.modules())
    if is_left or (model(example) - before).norm() > 1e-3 * before.norm():
        raise RuntimeError("a batch norm does not follow the conv that is declared before it")


def fuse_convs(graph: fx.Graph) -> None:
    """Gives a conv's bias, a residual and the ReLU after them to cuDNN."""

    def feeds(value: object, *targets: object) -> bool:
        return isinstance(value, fx.Node) and value.target in targets and len(value.users) == 1

    convs = aten.conv2d.default, aten.conv3d.default
    for relu in [node for node in graph.nodes if node.target in (aten.relu.default, aten.relu_.default)]:
        source = conv = relu.args[0]
        residual: tuple[object, ...] = ()
        if feeds(source, aten.add.Tensor, aten.add_.Tensor) and not source.kwargs:
            conv, residual = source.args[0], (source.args[1], 1)
        if not feeds(conv, *convs):
            continue
        named = conv.normalized_arguments(graph.owning_module, normalize_to_only_use_kwargs=True).kwargs
        x, weight, *rest = named.values()
        relu.target = (aten.cudnn_convolution_add_relu if residual else aten.cudnn_convolution_relu).default
        relu.args = (x, weight, *residual, *rest)
        for node in dict.fromkeys([source, conv]):
            graph.erase_node(node)


def write_onnx(model: nn.Module | torch.export.ExportedProgram, example: Tensor, file: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": ["input"], "output_names": ["output"]}
    # The optimiser would fold batch norms, and fill the low bits of weights that have been rounded.
    torch.onnx.export(model, (example,), file, **names, external_data=False, verbose=False, optimize=False)


def export(model: nn.Module, example: Tensor, onnx_file: Path, weights_file: Path) -> dict[str, object]:
    """Returns the code of `forward(None, *weights, x)`, which needs neither torchvision nor this PyTorch."""
    if any(isinstance(module, BATCH_NORMS) for module in model.modules()):
        fold_batch_norms(model, example)
    program = torch.export.export(model, (example,))
    tensors = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs[:-1]
    np.savez(weights_file, *(tensors[spec.target].detach().numpy() for spec in specs))
    plain = program.graph_module
    fused = fx.GraphModule(plain, copy.deepcopy(plain.graph))
    fuse_convs(fused.graph)
    codes = {"code": plain.code}
    if len(fused.graph.nodes) < len(plain.graph.nodes):
        codes["fused_code"] = fused.recompile().src
    write_onnx(program, example, onnx_file)
    return {"input_shape": example.shape, **codes}
