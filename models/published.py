"""The published models of corpus.py: where each comes from, its inputs, and how its other forms are made."""

import contextlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

Arrays = dict[str, Any]
# The inputs of each run that is timed, by the run's name.
Runs = dict[str, Arrays]
Inputs = Callable[[np.random.Generator], Runs]


@dataclass(frozen=True)
class Model:
    repository: str
    inputs: Inputs
    forms: str
    # The ONNX file of each form that is published. Without any, the model is exported from PyTorch:
    files: dict[str, str] | None = None
    transformers_class: str = "AutoModel"
    part: str = ""
    output: str = "last_hidden_state"
    # Tensors after which the model magnifies rounding without bound. What follows them is compared apart.
    cuts: tuple[str, ...] = ()


def sentence(*, segments: bool = True) -> Inputs:
    def draw(random: np.random.Generator) -> Runs:
        ids = random.integers(1000, 28000, (1, 128))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return {"": inputs | ({"token_type_ids": np.zeros_like(ids)} if segments else {})}

    return draw


def decoding(layers: int, heads: int) -> Inputs:
    """A prompt of 64 tokens, and one token after 256."""

    def step(random: np.random.Generator, past: int, tokens: int) -> Arrays:
        return {
            "input_ids": random.integers(1000, 28000, (1, tokens)),
            "attention_mask": np.ones((1, past + tokens), np.int64),
            "position_ids": np.arange(past, past + tokens)[None],
        } | {
            f"past_key_values.{layer}.{part}": random.standard_normal((1, heads, past, 64), np.float32)
            for layer in range(layers)
            for part in ("key", "value")
        }

    return lambda random: {"prompt": step(random, 0, 64), "token": step(random, 256, 1)}


def phonemes(random: np.random.Generator) -> Runs:
    """Piper's form: a start, phonemes with a blank after each, and an end. No noise, to compare engines."""
    ids = np.zeros((1, 41), np.int64)
    ids[0, ::2] = [1, *random.integers(14, 39, 19), 2]
    return {"": {"input": ids, "input_lengths": np.array([41]), "scales": np.array([0, 1, 0], np.float32)}}


def styled_phonemes(random: np.random.Generator) -> Runs:
    style = 0.1 * random.standard_normal((1, 256), np.float32)
    return {
        "": {"input_ids": random.integers(43, 68, (1, 16)), "style": style, "speed": np.ones(1, np.float32)}
    }


def floats(name: str, *shape: int) -> Inputs:
    return lambda random: {"": {name: random.standard_normal(shape, np.float32)}}


def with_head(repository: str, inputs: Inputs, forms: str, task: str, output: str = "logits") -> Model:
    return Model(repository, inputs, forms, transformers_class=f"AutoModelFor{task}", output=output)


def voice(path: str, forms: str) -> Model:
    return Model("rhasspy/piper-voices", phonemes, forms, {"fp32": f"en/{path}.onnx"})


PAIR, TEXT = sentence(), sentence(segments=False)
PHOTO, SPECTRUM = floats("pixel_values", 1, 3, 224, 224), floats("input_features", 1, 80, 3000)
PUBLISHED = {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
# Kokoro rounds its durations, and takes a spectrum's phases, even where a bin is only rounding error.
KOKORO_CUTS = ("/encoder/Div_output_0", "/decoder/decoder/generator/STFT_output_0")
MODELS = {
    "minilm": Model("Xenova/all-MiniLM-L6-v2", PAIR, "fp32 int8 int4 optimized fused", PUBLISHED),
    "e5-small": Model("intfloat/e5-small-v2", PAIR, "int4"),
    "mpnet": Model("sentence-transformers/all-mpnet-base-v2", TEXT, "int8"),
    "ms-marco": with_head("cross-encoder/ms-marco-MiniLM-L6-v2", PAIR, "optimized", "SequenceClassification"),
    "distilbert-sst2": with_head(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", TEXT, "int8", "SequenceClassification"
    ),
    "distilbert-squad": with_head(
        "distilbert/distilbert-base-cased-distilled-squad", TEXT, "fp32", "QuestionAnswering", "start_logits"
    ),
    "bert-ner": with_head("dslim/bert-base-NER", PAIR, "int4", "TokenClassification"),
    "t5-small": Model("google-t5/t5-small", TEXT, "fp32", part="encoder"),
    "flan-t5-small": Model("google/flan-t5-small", TEXT, "int4", part="encoder"),
    "distilgpt2": with_head("distilbert/distilgpt2", decoding(6, 12), "fp32 int8", "CausalLM"),
    "smollm2": with_head("HuggingFaceTB/SmolLM2-135M-Instruct", decoding(30, 3), "fp32 int4", "CausalLM"),
    "resnet50": with_head("microsoft/resnet-50", PHOTO, "optimized", "ImageClassification"),
    "vit": with_head("google/vit-base-patch16-224", PHOTO, "int8", "ImageClassification"),
    "dinov2": Model("facebook/dinov2-small", PHOTO, "fp32 int4"),
    "detr": with_head(
        "facebook/detr-resnet-50", floats("pixel_values", 1, 3, 320, 320), "fp32", "ObjectDetection"
    ),
    "whisper-tiny": Model("openai/whisper-tiny", SPECTRUM, "fp32 int4", part="encoder"),
    "whisper-base": Model("openai/whisper-base", SPECTRUM, "int8", part="encoder"),
    "wav2vec2": with_head("facebook/wav2vec2-base-960h", floats("input_values", 1, 32000), "fp32", "CTC"),
    "piper-ljspeech": voice("en_US/ljspeech/medium/en_US-ljspeech-medium", "fp32"),
    "piper-john": voice("en_US/john/medium/en_US-john-medium", "optimized"),
    "kokoro": Model(
        "onnx-community/Kokoro-82M-v1.0-ONNX", styled_phonemes, "fp32 int8", PUBLISHED, cuts=KOKORO_CUTS
    ),
}


def export(model: Model, inputs: Arrays, path: Path) -> None:
    """With the names and the dynamic axes that Hugging Face's exporter gives."""
    import torch
    import transformers

    loader = getattr(transformers, model.transformers_class)
    network = loader.from_pretrained(model.repository, attn_implementation="eager", dtype=torch.float32)
    pasts = [name for name in inputs if name.startswith("past_key_values")]
    presents = [name.replace("past_key_values", "present") for name in pasts]
    network.config.use_cache = bool(pasts)

    class Flattened(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network.get_submodule(model.part)

        def forward(self, *tensors: torch.Tensor) -> Any:
            named = dict(zip(inputs, tensors, strict=True))
            if not pasts:
                return self.network(**named)[model.output]
            cache = transformers.DynamicCache(config=network.config)
            for layer, key, value in zip(cache.layers, pasts[::2], pasts[1::2], strict=True):
                layer.lazy_initialization(named[key], named[value])
                layer.keys, layer.values = named.pop(key), named.pop(value)
            result = self.network(**named, past_key_values=cache)[model.output]
            return result, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    axes = {name: {0: "batch_size"} for name in inputs}
    for name in {"input_ids", "attention_mask", "token_type_ids", "position_ids", "input_values"} & set(axes):
        axes[name][1] = "total_length" if pasts and name == "attention_mask" else "sequence_length"
    for name in pasts:
        axes[name][2] = "past_sequence_length"
    example = tuple(map(torch.from_numpy, inputs.values()))
    names = {"input_names": list(inputs), "output_names": [model.output, *presents], "dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(Flattened().eval(), example, str(path), dynamo=False, **names)


def quantize_to_int8(source: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, op_types_to_quantize=["MatMul"], reduce_range=True)


def quantize_to_int4(source: Path, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def optimize(source: Path, path: Path) -> None:
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])


def fuse_transformer(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), opt_level=0).save_model_to_file(str(path))


CONVERTERS = {
    "int8": quantize_to_int8,
    "int4": quantize_to_int4,
    "optimized": optimize,
    "fused": fuse_transformer,
}


@dataclass(frozen=True)
class Entry:
    model: str
    form: str

    @property
    def name(self) -> str:
        return f"{self.model}-{self.form}"

    @property
    def cuts(self) -> tuple[str, ...]:
        return MODELS[self.model].cuts

    @property
    def magnifies_rounding(self) -> bool:
        """With 8-bit activations, one rounding error flips a code, and that flips others."""
        return self.form == "int8" or bool(self.cuts)

    def runs(self) -> Runs:
        return MODELS[self.model].inputs(np.random.default_rng(0))

    def file(self, cache: Path) -> Path:
        """Downloads or makes it, once."""
        model, path = MODELS[self.model], cache / f"{self.name}.onnx"
        if path.exists():
            return path
        unfinished = path.with_suffix(".part.onnx")
        with contextlib.redirect_stdout(sys.stderr):
            if model.files and self.form in model.files:
                shutil.copyfile(hf_hub_download(model.repository, model.files[self.form]), unfinished)
            elif self.form == "fp32":
                export(model, next(iter(self.runs().values())), unfinished)
            else:
                CONVERTERS[self.form](Entry(self.model, "fp32").file(cache), unfinished)
        return unfinished.rename(path)


ENTRIES = [Entry(name, form) for name, model in MODELS.items() for form in model.forms.split()]
CORPUS = {entry.name: entry for entry in ENTRIES}
