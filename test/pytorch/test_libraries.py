"""Video decoders from diffusers and a language model from transformers, as docs/pytorch.md uses them."""

import re

import diffusers
import torch
import transformers
from networks import TorchBench
from workbench import SOURCE


def wan():
    return diffusers.AutoencoderKLWan(
        4, z_dim=4, dim_mult=[1, 2], num_res_blocks=0, temperal_downsample=[True]
    )


def cogvideox():
    return diffusers.AutoencoderKLCogVideoX(
        down_block_types=["CogVideoXDownBlock3D"] * 2,
        up_block_types=["CogVideoXUpBlock3D"] * 2,
        block_out_channels=(4, 8),
        latent_channels=4,
        layers_per_block=0,
        norm_num_groups=2,
        temporal_compression_ratio=2,
    )


def hunyuan_video():
    return diffusers.AutoencoderKLHunyuanVideo(
        down_block_types=["HunyuanVideoDownBlock3D"] * 3,
        up_block_types=["HunyuanVideoUpBlock3D"] * 3,
        block_out_channels=(4, 4, 8),
        latent_channels=4,
        layers_per_block=0,
        norm_num_groups=2,
        spatial_compression_ratio=4,
    )


def examples_under(heading):
    section = (SOURCE / "docs/pytorch.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.S)


class VideoDecoders(TorchBench):
    def check(self, vae, frames):
        names = {"vae": vae.eval(), "latents": torch.randn(1, 4, frames, 3, 4)}
        with torch.no_grad():
            expected = vae.decode(names["latents"]).sample
        whole, inner = examples_under("Video decoders")
        exec(whole, names)
        self.assert_close(names["video"], expected)
        with torch.inference_mode():
            self.in_kiln(names["fast"].decode, names["latents"])
        self.assertEqual(self.commands.call_count, 1)
        exec(inner, names)
        self.assert_close(names["video"], expected)
        with torch.inference_mode():
            self.assert_close(self.in_kiln(vae.decode, names["latents"]).sample, expected)

    def test_wan(self):
        self.check(wan(), 3)

    def test_cogvideox(self):
        self.check(cogvideox(), 5)

    def test_hunyuan_video(self):
        self.check(hunyuan_video(), 2)


class LanguageModels(TorchBench):
    def check(self, config):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        names = {"model": model, "prompt": torch.randint(3, 99, (1, 5))}
        (example,) = examples_under("Language models")
        exec(example, names)
        expected = model.generate(names["prompt"], max_new_tokens=20, do_sample=False)
        self.assertGreater(len(set(expected[0, 5:].tolist())), 3)
        self.assertEqual(names["tokens"].tolist(), expected.tolist())
        self.assertEqual(self.commands.call_count, 2)

    def test_gpt2(self):
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 99, "initializer_range": 0.5}
        self.check(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=None))

    def test_llama(self):
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 99}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        self.check(transformers.LlamaConfig(**sizes, **heads, initializer_range=0.5, eos_token_id=None))
