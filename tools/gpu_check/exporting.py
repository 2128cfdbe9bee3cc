"""One model in two forms: ONNX for Kiln, and plain calls of PyTorch's operators for the GPU machine."""

import logging
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from export import BATCH_NORMS
from torch import Tensor, nn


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


def export(model: nn.Module, example: Tensor, onnx_file: Path, weights_file: Path) -> str:
    """Returns the code of `forward(None, *weights, x)`, which needs neither torchvision nor this PyTorch."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if any(isinstance(module, BATCH_NORMS) for module in model.modules()):
            fold_batch_norms(model, example)
        program = torch.export.export(model, (example,))
        tensors = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs[:-1]
        np.savez(weights_file, *(tensors[spec.target].detach().numpy() for spec in specs))
        code: str = program.graph_module.code
        torch.onnx.export(
            program,
            f=onnx_file,
            input_names=["input"],
            output_names=["output"],
            external_data=False,
            verbose=False,
        )
    return code
