"""kiln.torch against the networks that it stands in for."""

import copy
import pickle
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import tomllib
import torch
from networks import Function, TorchBench, small_network
from torch import nn
from workbench import SOURCE

import kiln
import kiln.torch


@dataclass
class Settings:
    offset: int = 0


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout()
        self.norm.running_mean.normal_()
        self.gain, self.settings = 2.0, Settings()

    def forward(self, x, extra=None, *, pooled=False):
        y = self.drop(self.norm(self.conv(x))) * self.gain + self.settings.offset
        if extra is not None:
            y = y + extra["shift"]
        return {"map": y.mean((2, 3)) if pooled else y, "more": (y.argmax(1), None, [x, 7])}


class StandingIn(TorchBench):
    def setUp(self):
        super().setUp()
        self.enterContext(torch.no_grad())

    def test_nests_strides_and_new_shapes(self):
        net = Branches().eval()
        fast = kiln.torch.compile(net)
        x = torch.randn(2, 3, 9, 24)
        extra = {"shift": torch.randn(1, 1, 1, 1).expand(2, 8, 1, 1)}
        for args, kwargs in [
            ((x[..., ::2],), {}),
            ((x[..., 3:15],), {}),
            ((x[..., 12:].to(memory_format=torch.channels_last),), {}),
            ((x, extra), {"pooled": True}),
        ]:
            actual, expected = fast(*args, **kwargs), net(*args, **kwargs)
            self.assertIsNone(actual["more"][1])
            self.assertIsInstance(actual["more"], tuple)
            torch.testing.assert_close(actual["map"], expected["map"], rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(actual["more"][::2], expected["more"][::2])
        self.assertEqual(self.commands.call_count, 3)  # Only the order of the axes in memory counts.

    def test_a_result_outlives_the_next_call_and_may_depend_on_data(self):
        def function(x):
            found = x.nonzero()
            return x @ torch.eye(3) * 2, found, found.shape[0]

        for fast in (kiln.torch.compile(function), torch.compile(function, backend="kiln", fullgraph=True)):
            first, second = fast(torch.tensor([1.0, 0, 3])), fast(torch.zeros(3))
            self.assertEqual([first[0].tolist(), first[1].tolist(), first[2]], [[2, 0, 6], [[0], [2]], 2])
            self.assertEqual(second[1].shape, (0, 1))

    def test_autocast_gives_pytorchs_types(self):
        net = Branches().eval()
        fast, x = kiln.torch.compile(net), torch.randn(1, 3, 8, 8).bfloat16()
        with torch.autocast("cpu"):
            actual, expected = fast(x), net(x)
        self.assertEqual(actual["map"].dtype, torch.bfloat16)
        self.assertEqual(actual["more"][2][0].dtype, expected["more"][2][0].dtype)
        self.assertEqual(actual["more"][0].dtype, torch.int64)
        self.assert_close(actual["map"], net(x.float())["map"], 5e-2)
        self.assertIn("--precision=bf16", self.commands.call_args.args[0])
        self.assert_close(fast(x.float())["map"], net(x.float())["map"])

    def test_every_way_to_change_the_network_is_followed(self):
        net, x = Branches().eval(), torch.randn(1, 3, 6, 6)
        fast = kiln.torch.compile(net)
        folds = [copy.deepcopy(each.state_dict()) for each in (net, Branches(), Branches())]
        self.assertEqual(list(fast.state_dict()), list(folds[0]))
        changes = {
            "on the wrapper": lambda: fast.load_state_dict(folds[1]),
            "on the network": lambda: net.load_state_dict(folds[2]),
            "on a parent": lambda: nn.Sequential(fast).load_state_dict(
                {f"0.{k}": v for k, v in folds[0].items()}
            ),
            "behind PyTorch's back": lambda: net.norm.running_var.numpy().fill(4),
            "an attribute": lambda: setattr(fast, "gain", 3.0),
            "within an attribute": lambda: setattr(net.settings, "offset", 1),
            "a layer": lambda: setattr(fast, "drop", nn.ReLU().eval()),
            "a hook": lambda: net.conv.register_forward_hook(lambda _, __, y: -y),
        }
        last = fast(x)["map"]
        for name, change in changes.items():
            with self.subTest(name), torch.inference_mode():
                change()
                self.assertFalse(torch.allclose(net(x)["map"], last))
                last = fast(x)["map"]
                self.assert_close(last, net(x)["map"])
        self.assertEqual(self.commands.call_count, len(changes))  # The first fold came twice.

    def test_trusted_versions_follow_what_pytorch_counts(self):
        net, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
        fast = kiln.torch.compile(net, trust_versions=True)
        for _ in range(2):
            with torch.inference_mode():
                fast.load_state_dict(nn.Linear(4, 4).state_dict())
                self.assert_close(fast(x), net(x))

    def test_it_leaves_the_network_as_it_was(self):
        net = nn.Sequential(nn.Linear(4, 4)).eval()
        net.shared = net[0].shared = [torch.zeros(1)]
        fast = kiln.torch.compile(net)
        fast(torch.ones(1, 4))
        self.assertIs(net.shared, net[0].shared)

    def test_networks_from_inference_mode_and_from_torch_compile(self):
        with torch.inference_mode():
            net, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
            fast = kiln.torch.compile(torch.compile(net), trust_versions=True)
            for _ in range(2):
                fast.load_state_dict(nn.Linear(4, 4).state_dict())
                self.assert_close(fast(x), net(x))

    def test_a_copy_has_weights_of_its_own(self):
        net, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
        fast = kiln.torch.compile(net)
        expected = fast(x)
        for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
            self.assert_close(twin(x), expected)
            twin.weight.zero_()
            self.assert_close(twin(x), net.bias.expand(2, 4))
        self.assert_close(fast(x), expected)

    def test_the_backend_follows_weights_and_shapes(self):
        net = Branches().eval()
        fast = torch.compile(net, backend="kiln", fullgraph=True, options={"threads": 1})
        for size in (6, 7):
            net.load_state_dict(Branches().state_dict())
            for _ in range(2):
                x = torch.randn(1, 3, size, 6)
                self.assert_close(fast(x)["map"], net(x)["map"])
        net.norm.running_var.fill_(4)
        self.assert_close(fast(x)["map"], net(x)["map"])
        self.assertEqual(self.commands.call_count, 3)
        net.gain = 3.0
        self.assert_close(fast(x)["map"], net(x)["map"])
        with torch.autocast("cpu"):
            self.assertEqual(fast(x)["map"].dtype, torch.bfloat16)
        self.assertRaisesRegex(kiln.CompileError, "training mode", fast.train(), x)


class Caching(TorchBench):
    def test_another_process_finds_the_backend_and_compiles_nothing(self):
        net, x = nn.Linear(4, 4).eval().requires_grad_(False), torch.randn(2, 4)
        inputs = [x, torch.randn(3, 4), torch.randn(5, 4)]
        torch.save((kiln.torch.compile(net), inputs), "saved.pt")
        list(map(kiln.torch.compile(net), inputs[:2]))
        # What installing the wheel leaves.
        points = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]["entry-points"]
        Path("kiln-0.dist-info").mkdir()
        Path("kiln-0.dist-info/METADATA").write_text("Name: kiln\nVersion: 0\n")
        Path("kiln-0.dist-info/entry_points.txt").write_text(
            f"[torch_dynamo_backends]\nkiln = {points['torch_dynamo_backends']['kiln']}\n"
        )
        Path("second.py").write_text("""if True:
            import torch
            assert torch.compile(lambda x: x @ x, backend="kiln")(torch.ones(2, 2)).sum() == 8
            import kiln._compiler
            import kiln.torch._export
            kiln._compiler._run = kiln.torch._export.export = None
            fast, inputs = torch.load("saved.pt", weights_only=False)
            for x in inputs:
                torch.testing.assert_close(fast(x), x @ fast.weight.T + fast.bias)
        """)
        self.shell(f"'{sys.executable}' second.py")

    def test_the_cache_keeps_to_its_size_and_survives_damage(self):
        net, x = nn.Linear(4, 4).eval().requires_grad_(False), torch.randn(2, 4)
        kiln.torch.compile(net, cache_dir="cache")(x)
        (first,) = Path("cache").glob("*.so")
        limit = first.stat().st_size * 3 // 2
        whole = first.read_bytes()
        for damaged in (whole[:1000], whole.replace(net.bias.numpy().tobytes(), bytes(16))):
            self.assertNotEqual(damaged, whole)
            first.unlink()
            first.write_bytes(damaged)
            self.assert_close(kiln.torch.compile(net, cache_dir="cache")(x), net(x))
        Path("cache/mine.so").write_bytes(bytes(limit))
        net.bias += 1
        self.assert_close(kiln.torch.compile(net, cache_dir="cache", cache_bytes=limit)(x), net(x))
        self.assertFalse(first.exists())
        self.assertEqual(len(list(Path("cache").glob("*.so"))), 2)
        net.bias += 1
        self.assert_close(kiln.torch.compile(net, cache_dir="cache", cache_bytes=0)(x), net(x))
        self.assertEqual([path.name for path in Path("cache").rglob("*") if path.is_file()], ["mine.so"])


class Refusals(TorchBench):
    def test_training_and_gradients(self):
        net, x = small_network(2), torch.randn(1, 1, 4, 4)
        fast = kiln.torch.compile(net)
        self.assertRaisesRegex(kiln.InputError, "needs a gradient", fast, x)
        net.requires_grad_(False)
        self.assertRaisesRegex(kiln.InputError, "needs a gradient", fast, x.clone().requires_grad_())
        self.assertRaisesRegex(kiln.InputError, "the network is in training mode", fast.train(), x)
        self.assertFalse(fast.eval().training or net.training)
        net[1].train()
        self.assertRaisesRegex(kiln.InputError, "'1' is in training mode", fast, x)

    def test_what_cannot_be_compiled(self):
        for function, cause in [
            (lambda net, x: torch.special.bessel_j0(net.layer(x)), "bessel_j0"),
            (lambda net, x: net.layer(x) + torch.rand(4), "random numbers"),
            (lambda net, x: net.layer(x).T.as_strided([2], [1]), "as_strided"),
            (lambda net, x: nn.functional.dropout(net.layer(x)), "training mode"),
            (
                lambda net, x: nn.functional.instance_norm(net.layer(x)[None], x[:, 0], x[:, 1]),
                "training mode",
            ),
        ]:
            with self.subTest(cause):
                fast = kiln.torch.compile(Function(function))
                self.assertRaisesRegex(kiln.CompileError, cause, fast, torch.ones(2, 4))

    def test_a_write_to_inputs_that_overlap(self):
        fast, x = (
            kiln.torch.compile(Function(lambda net, a, b: a.add_(1).sum() + net.layer(b))),
            torch.ones(3, 4),
        )
        self.assertRaisesRegex(kiln.InputError, "overlaps", fast, x[:2], x[1:])

    def test_options_and_volumes(self):
        net = small_network(2).requires_grad_(False)
        self.assertRaisesRegex(kiln.CompileError, "no option 'thread'", kiln.torch.compile, net, thread=1)
        self.assertRaisesRegex(kiln.CompileError, "window_size", kiln.torch.compile, net, window="monai")
        fast = kiln.torch.compile(net, window="monai", window_size=(8, 8))
        self.assertRaisesRegex(kiln.InputError, "needs 4 axes", fast, torch.ones(1, 9, 9))
        self.assertRaisesRegex(kiln.CompileError, "channels", fast, torch.ones(1, 2, 9, 9))
        self.assertRaisesRegex(
            kiln.InputError, "meta", fast.to("meta"), torch.ones(1, 1, 9, 9, device="meta")
        )

    def test_windows_refuse_what_needs_a_windows_values(self):
        kept = []
        for function in [
            lambda net, x: net.layer(x) if x.sum() > 0 else x,
            lambda net, x: y if (y := net.layer(x)).sum() > 0 else -y,
            lambda net, x: net.layer(x) + random.random(),
            lambda net, x: kept.append(y := net.layer(x)) or y * 2,
            lambda net, x: kept.append(y := net.layer(x)) or y,
        ]:
            fast = kiln.torch.compile(Function(function), window="monai", window_size=(4, 4))
            self.assertRaisesRegex(kiln.CompileError, "one graph", fast, torch.ones(1, 1, 9, 9))
        self.assertEqual(kept, [])
