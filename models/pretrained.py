#!/usr/bin/env python3
"""Checks Kiln on models with trained weights.

Each model but ct_unet, which is trained here, comes from the Hugging Face Hub by name. It is compiled once;
one module runs every input.
`tools/bootstrap python` makes the environment this needs.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from networks import UNet3d
from PIL import Image
from torch import Tensor, nn

MODEL_BOUNDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
Arrays = dict[str, Any]
# What was run, and its relative error.
Results = Iterator[tuple[str, float]]


class Kiln:
    """Compiles a model and runs it, through the command line."""

    def __init__(self, program: Path, folder: Path, flags: list[str]) -> None:
        self.program, self.folder, self.flags = program, folder, flags
        self.module = folder / "model.so"

    def compile(self, model: Path) -> None:
        subprocess.run([self.program, "compile", model, "-o", self.module, *self.flags], check=True)

    def run(self, inputs: Arrays) -> Arrays:
        outputs = self.folder / "outputs.npz"
        command: list[str | Path] = [self.program, "run", self.module, "-o", outputs]
        for name, array in inputs.items():
            np.save(self.folder / f"{name}.npy", array)
            command += ["--input", f"{name}={self.folder / name}.npy"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with np.load(outputs) as arrays:
            return dict(arrays)

    def compile_torch(self, model: nn.Module, example: dict[str, Tensor], **settings: Any) -> None:
        path = self.folder / "model.onnx"
        arguments = tuple(example.values())
        torch.onnx.export(model, arguments, str(path), input_names=list(example), dynamo=False, **settings)
        self.compile(path)


def relative_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm(actual - expected.astype(np.float64)) / np.linalg.norm(expected))


def classifier_and_photograph(name: str) -> tuple[nn.Module, Tensor]:
    model = timm.create_model(f"hf_hub:timm/{name}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, prepare(Image.open(cbook.get_sample_data("grace_hopper.jpg")))[None]


def check_classifier(name: str, kiln: Kiln) -> Results:
    """A photograph and a batch of noise, against PyTorch in float64."""
    model, photograph = classifier_and_photograph(name)
    kiln.compile_torch(
        model, {"image": photograph}, output_names=["logits"], dynamic_axes={"image": {0: "batch"}}
    )
    model.double()
    for what, image in [("photograph", photograph), ("noise", torch.randn(3, *photograph.shape[1:]))]:
        logits, expected = kiln.run({"image": image.numpy()})["logits"], model(image.double()).numpy()
        classes = f"classes {logits.argmax(1)} for {expected.argmax(1)}"
        yield f"{what}, {classes}", relative_error(logits, expected)


def check_vit(kiln: Kiln) -> Results:
    """A photograph, against PyTorch in float64."""
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    image = prepare(Image.open(cbook.get_sample_data("grace_hopper.jpg")), return_tensors="pt").pixel_values
    kiln.compile_torch(model, {"image": image}, output_names=["logits"])
    logits, expected = (
        kiln.run({"image": image.numpy()})["logits"],
        model.double()(image.double()).logits.numpy(),
    )
    yield f"photograph, class {logits.argmax()} for {expected.argmax()}", relative_error(logits, expected)


def synthetic_ct(size: int) -> tuple[Tensor, Tensor]:
    """A noisy volume in Hounsfield units, not normalised, and its labels: air, fat, an organ and bone."""
    field = nn.functional.interpolate(torch.randn(1, 1, *[size // 8 + 1] * 3), [size] * 3, mode="trilinear")
    labels = torch.bucketize(field, torch.tensor([-0.5, 0, 0.5]))
    return torch.tensor([-1000.0, -100, 50, 1200])[labels] + 40 * torch.randn(field.shape), labels[0]


def train_ct_unet() -> nn.Module:
    model = UNet3d((16, 32, 64), channels=1, classes=4)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(200):
            volume, labels = synthetic_ct(24)
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(volume), labels).backward()
            optimiser.step()
    return model.eval()


def check_ct_unet(kiln: Kiln) -> Results:
    """A U-Net that is trained for a minute, against PyTorch in float64."""
    model = train_ct_unet()
    volume, labels = synthetic_ct(48)
    kiln.compile_torch(model, {"volume": volume}, output_names=["logits"])
    logits, expected = kiln.run({"volume": volume.numpy()})["logits"], model.double()(volume.double()).numpy()
    right, kept = (np.mean(each == expected.argmax(1)) for each in (labels.numpy(), logits.argmax(1)))
    yield f"{kept:.3%} of PyTorch's labels, of which {right:.0%} are right", relative_error(logits, expected)


def check_minilm(kiln: Kiln) -> Results:
    """The published ONNX file, against ONNX Runtime with its optimiser off."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    kiln.compile(Path(path))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    for batch in (1, 8):
        for length in (1, 7, 256):
            real_lengths = torch.randint(1, length + 1, (batch, 1))
            inputs = {
                "input_ids": torch.randint(1000, 30000, (batch, length)).numpy(),
                "attention_mask": (torch.arange(length) < real_lengths).long().numpy(),
                "token_type_ids": torch.randint(0, 2, (batch, length)).numpy(),
            }
            states = kiln.run(inputs)["last_hidden_state"]
            yield f"batch {batch}, length {length}", relative_error(states, session.run(None, inputs)[0])


class CachedDecoder(nn.Module):
    """A language model whose key-value cache is a flat list of tensors: a key and a value for each layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        known = torch.arange(past[0].shape[2] + tokens.shape[1])
        positions = known[past[0].shape[2] :]
        mask = torch.where(known <= positions[:, None], 0.0, -torch.inf)[None, None]
        logits = self.model(
            tokens, past_key_values=cache, position_ids=positions[None], attention_mask=mask
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def check_distilgpt2(kiln: Kiln) -> Results:
    """Greedy decoding from an empty cache, against PyTorch in float64 on the whole text with no cache."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    heads, head_size = model.config.n_head, model.config.n_embd // model.config.n_head
    slots = [f"{part}{layer}" for layer in range(model.config.n_layer) for part in ("key", "value")]
    text = tokenizer("The best way to test a compiler is", return_tensors="pt").input_ids
    kiln.compile_torch(
        CachedDecoder(model).eval(),
        {"tokens": text} | {slot: torch.zeros(1, heads, 3, head_size) for slot in slots},
        output_names=["logits", *(f"next_{slot}" for slot in slots)],
        dynamic_axes={"tokens": {0: "batch", 1: "length"}}
        | {slot: {0: "batch", 2: "past"} for slot in slots},
    )
    model.double()
    inputs = {"tokens": text.numpy()} | {
        slot: np.zeros((1, heads, 0, head_size), np.float32) for slot in slots
    }
    for _ in range(8):
        outputs = kiln.run(inputs)
        expected = model(text).logits[:, -inputs["tokens"].shape[1] :].numpy()
        token = outputs["logits"][:, -1:].argmax(-1)
        text = torch.cat([text, torch.from_numpy(token)], dim=1)
        yield repr(tokenizer.decode(text[0])), relative_error(outputs["logits"], expected)
        inputs = {"tokens": token} | {slot: outputs[f"next_{slot}"] for slot in slots}


CHECKS: dict[str, Callable[[Kiln], Results]] = {
    "resnet18": partial(check_classifier, "resnet18.a1_in1k"),
    "resnet50": partial(check_classifier, "resnet50.a1_in1k"),
    "vit": check_vit,
    "ct_unet": check_ct_unet,
    "minilm": check_minilm,
    "distilgpt2": check_distilgpt2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=["all", *CHECKS])
    parser.add_argument("--kiln", type=Path, default=Path(__file__).parent.parent / "build/bin/kiln")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--arch")
    parser.add_argument("--precision", choices=list(MODEL_BOUNDS), default="fp32")
    options = parser.parse_args()
    flags = ["--target", options.target, "--precision", options.precision]
    flags += ["--arch", options.arch] if options.arch else []
    onnxruntime.disable_telemetry_events()
    torch.manual_seed(0)
    passed = True
    for name in CHECKS if "all" in options.names else options.names:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            for what, error in CHECKS[name](Kiln(options.kiln, Path(folder), flags)):
                right = error < MODEL_BOUNDS[options.precision]
                print(f"{'ok  ' if right else 'FAIL'} {name}, {what}: error {error:.2g}", flush=True)
                passed = passed and right
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
