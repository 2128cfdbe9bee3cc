"""What the tests that need PyTorch share."""

import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from workbench import Workbench

PATCH = (16, 16, 24)
EAGER_PRODUCT = re.compile(r"aten::(convolution|addmm|mm|bmm|.*attention.*|.*rnn_layer|_transformer.*)")


def holds_compiled_region(event):
    return "Compiled Region" in event.name or any(map(holds_compiled_region, event.cpu_children))


class TorchBench(Workbench):
    """Has a cache of its own, and counts the compiles."""

    def setUp(self):
        super().setUp()
        torch.manual_seed(0)
        torch.compiler.reset()
        self.enterContext(mock.patch.dict(os.environ, XDG_CACHE_HOME=os.getcwd()))
        self.commands = self.enterContext(
            mock.patch("kiln._compiler.subprocess", wraps=subprocess, PIPE=subprocess.PIPE)
        ).run

    def in_kiln(self, function, *args, **kwargs):
        """Returns its result, after making sure that PyTorch ran no conv and no matmul."""
        with torch.profiler.profile() as trace:
            result = function(*args, **kwargs)
        # A dispatch mode that takes an op over runs a compiled region within it.
        products = [event for event in trace.events() if EAGER_PRODUCT.fullmatch(event.name)]
        self.assertEqual([event.name for event in products if not holds_compiled_region(event)], [])
        return result

    def assert_close(self, actual, expected, bound=1e-4):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        self.assertEqual(actual.shape, expected.shape)
        self.assertLess((actual.double() - expected.double()).norm() / expected.double().norm(), bound)


class Function(nn.Module):
    """Calls `function` with itself, which has a layer."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4).requires_grad_(False), function
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def small_network(axes=3, classes=4):
    conv, norm = {2: (nn.Conv2d, nn.InstanceNorm2d), 3: (nn.Conv3d, nn.InstanceNorm3d)}[axes]
    return nn.Sequential(
        conv(1, 8, 3, padding=1), norm(8, affine=True), nn.LeakyReLU(), conv(8, classes, 1)
    ).eval()


def _architecture(axes, residual):
    blocks, name = (
        ("n_blocks_per_stage", "ResidualEncoderUNet") if residual else ("n_conv_per_stage", "PlainConvUNet")
    )
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": {
            "n_stages": 2,
            "features_per_stage": [8, 16],
            "conv_op": f"torch.nn.Conv{axes}d",
            "kernel_sizes": [[3] * axes] * 2,
            "strides": [[1] * axes, [2] * axes],
            blocks: [1, 1],
            "n_conv_per_stage_decoder": [1],
            "conv_bias": True,
            "norm_op": f"torch.nn.InstanceNorm{axes}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def _as_in_old_plans(architecture):
    arguments = architecture["arch_kwargs"]
    return {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 8,
        "unet_max_num_features": 16,
        "n_conv_per_stage_encoder": arguments["n_conv_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
        "num_pool_per_axis": [1] * len(arguments["strides"][0]),
    }


def write_nnunet_folder(
    folder,
    folds=2,
    patch=PATCH,
    mirror=(0, 1, 2),
    residual=False,
    old_plans=False,
    configuration=(),
    plans=(),
    dataset=(),
):
    """As nnU-Net's training leaves it, with random weights. The last three override parts of its files."""
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
    from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    resampling = {
        f"resampling_fn_{what}{part}": value
        for what, is_seg, order in (("data", False, 3), ("seg", True, 1), ("probabilities", False, 1))
        for part, value in (
            ("", "resample_data_or_seg_to_shape"),
            ("_kwargs", {"is_seg": is_seg, "order": order, "order_z": 0, "force_separate_z": None}),
        )
    }
    architecture = _architecture(len(patch), residual)
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": patch,
        "spacing": [1.0] * len(patch),
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        **(_as_in_old_plans(architecture) if old_plans else {"architecture": architecture}),
        **resampling,
        **dict(configuration),
    }
    channels = [str(channel) for channel in range(len(configuration["use_mask_for_norm"]))]
    plans = {
        "dataset_name": "Dataset001_Noise",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "NibabelIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {channel: {} for channel in channels},
        "configurations": {"base": configuration, "trained": {"inherits_from": "base"}},
        **dict(plans),
    }
    dataset = {
        "channel_names": dict.fromkeys(channels, "CT"),
        "labels": {"background": 0, **{f"organ{i}": i for i in range(1, 4)}},
        "file_ending": ".nii.gz",
        **dict(dataset),
    }
    Path(folder).mkdir()
    Path(folder, "plans.json").write_text(json.dumps(plans))
    Path(folder, "dataset.json").write_text(json.dumps(dataset))
    manager = PlansManager(str(Path(folder, "plans.json")))
    inputs = determine_num_input_channels(manager, "trained", dataset)
    heads = manager.get_label_manager(dataset).num_segmentation_heads
    for fold in range(folds):
        Path(folder, f"fold_{fold}").mkdir()
        checkpoint = {
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": "trained"},
            "inference_allowed_mirroring_axes": mirror,
            "network_weights": get_network_from_plans(*architecture.values(), inputs, heads).state_dict(),
        }
        torch.save(checkpoint, Path(folder, f"fold_{fold}", "checkpoint_final.pth"))
