#!/usr/bin/env python3
"""Times the segmentation of one whole volume by stock nnU-Net and by Kiln, each in a process of its own.

The network has TotalSegmentator's shape and random weights. It needs the environment that
`tools/bootstrap test` makes, with tools/python on PYTHONPATH and `kiln` on PATH.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

import kiln

if TYPE_CHECKING:
    import kiln.torch

VOLUME, WINDOW, CLASSES, STEP = (230, 230, 240), (128, 128, 128), 25, 0.8
WIDTHS = (32, 64, 128, 256, 320, 320)

# PyTorch is imported only where it is needed, so that it does not count in the module's memory.
Segmenter = Callable[[Any], Any]


def make_network() -> Any:
    import torch
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    torch.manual_seed(0)
    return PlainConvUNet(
        input_channels=1,
        n_stages=len(WIDTHS),
        features_per_stage=WIDTHS,
        conv_op=torch.nn.Conv3d,
        kernel_sizes=3,
        strides=[1] + [2] * (len(WIDTHS) - 1),
        n_conv_per_stage=2,
        num_classes=CLASSES,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=torch.nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=torch.nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    ).eval()


def compile_module(folder: Path, flags: list[str]) -> None:
    import torch

    torch.onnx.export(make_network(), (torch.zeros(1, 1, *WINDOW),), folder / "net.onnx", verbose=False)
    kiln.compile(
        folder / "net.onnx", folder / "net.so", window="nnunet", overlap=1 - STEP, argmax=True, flags=flags
    )


def prepare_module(folder: Path, threads: int) -> Segmenter:
    module = kiln.load(folder / "net.so", threads=threads)
    return lambda volume: module.run({module.inputs[0].name: volume[None]})[module.outputs[0].name][0]


def prepare_predictor(folder: Path, threads: int, wraps: bool) -> Segmenter:
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    torch.set_num_threads(threads)
    predictor = nnUNetPredictor(STEP, use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.network = make_network()
    predictor.configuration_manager = SimpleNamespace(patch_size=WINDOW)
    predictor.label_manager = SimpleNamespace(num_segmentation_heads=CLASSES)
    if wraps:
        predictor.network = kiln.torch.compile(predictor.network, cache_dir=folder)
        with torch.inference_mode():
            predictor.network(torch.zeros(1, 1, *WINDOW))
    return (
        lambda volume: predictor.predict_sliding_window_return_logits(torch.from_numpy(volume))
        .argmax(0)
        .numpy()
    )


def measure(name: str, folder: Path, threads: int) -> tuple[float, float, Any]:
    """The seconds, the process's peak in bytes, and the labels."""
    segment = (
        prepare_module(folder, threads)
        if name == "module"
        else prepare_predictor(folder, threads, name == "wrapper")
    )
    volume = np.random.default_rng(0).standard_normal((1, *VOLUME), np.float32)
    start = time.perf_counter()
    labels = segment(volume)
    seconds = time.perf_counter() - start
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return seconds, int(peak) * 1024, labels.astype(np.uint8)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    contenders = ["stock", "wrapper", "module"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--flags", default="", help="for the module, such as --flags='--precision fp16'")
    options = parser.parse_args()
    first = None
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        for name in options.only:
            if name == "module":
                in_new_process(compile_module, Path(folder), options.flags.split())
            seconds, peak, labels = in_new_process(measure, name, Path(folder), options.threads)
            first = labels if first is None else first
            same = np.mean(labels == first)
            print(f"{name:8}{seconds:7.1f} s{peak / 1e9:6.2f} GB{same:9.3%} of {options.only[0]}'s labels")


if __name__ == "__main__":
    main()
