"""Python's side of a network: its state, its side effects, its sizes and its views, against eager PyTorch."""

import copy
import operator
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
from networks import Function, TorchBench
from torch import nn
from torch.utils.checkpoint import checkpoint

import kiln.torch
from kiln.torch import _weights

GAIN = 1.0


class Inferring(TorchBench):
    def setUp(self):
        super().setUp()
        self.enterContext(torch.no_grad())
        self.x = torch.randn(2, 4)


class PythonState(Inferring):
    def test_configs_and_globals_are_followed(self):
        class Config:
            temperature = 1.0

        net = Function(lambda net, x: net.layer(x) * net.config.temperature + GAIN)
        net.config = Config()
        fast = kiln.torch.compile(net)
        for value in (1.0, 2.0, 3.0, 4.0):
            net.config.temperature = value
            with mock.patch.dict(globals(), GAIN=-value):
                self.assert_close(fast(self.x), net(self.x))
        self.assertEqual(self.commands.call_count, 2)  # A float that varies becomes an input.

    def test_pythons_randomness_is_drawn_in_each_call(self):
        net = Function(lambda net, x: net.layer(x) + random.random())
        results = []
        for function in (kiln.torch.compile(net), net):
            function(self.x)
            random.seed(0)
            results.append(torch.stack([function(self.x) for _ in range(3)]))
        self.assert_close(*results)

    def test_writes_to_lists_and_attributes_happen(self):
        def running_sum(net, x, cache):
            net.calls += 1
            cache[0] = net.layer(x) + cache[0]
            return cache[0]

        net, cache = Function(running_sum), [torch.zeros(2, 4)]
        net.calls = 0
        fast = kiln.torch.compile(net)
        for count in (1, 2, 3):
            self.assertIs(fast(self.x, cache), cache[0])
            self.assert_close(cache[0], count * net.layer(self.x))
        self.assertEqual(net.calls, 3)

    def test_a_hook_sees_each_calls_tensor_until_it_is_removed(self):
        net, seen = Function(lambda net, x: net.layer(x).relu()), []
        fast = kiln.torch.compile(net)
        fast(self.x)
        with net.layer.register_forward_hook(lambda _, __, y: seen.append(y)):
            fast(self.x), fast(2 * self.x)
        fast(self.x)
        self.assertEqual([type(y) for y in seen], [torch.Tensor] * 2)
        self.assert_close(seen[1], net.layer(2 * self.x))

    def test_changes_that_dynamo_does_not_guard_by_default(self):
        class Layer(nn.Linear):
            def activate(self, y):
                return y

            def forward(self, x):
                return self.activate(super().forward(x))

        net = nn.Sequential(Layer(4, 4)).eval()
        fast, by_backend = kiln.torch.compile(net), torch.compile(net, backend="kiln")
        fast(self.x), by_backend(self.x)
        with net[0].register_forward_hook(lambda _, __, y: -y):
            self.assert_close(by_backend(self.x), net(self.x))
        Layer.activate = lambda _, y: y * 3
        self.assert_close(fast(self.x), net(self.x))
        with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
            self.assert_close(fast(self.x), net(self.x))

    def test_what_pytorch_would_raise_is_raised(self):
        def function(net, indices):
            y = net.layer(nn.functional.embedding(indices, net.layer.weight))
            assert indices.sum() < 5, "too many"
            return y

        net = Function(function)
        for fast, error in [
            (kiln.torch.compile(net), AssertionError),
            (torch.compile(net, backend="kiln"), RuntimeError),
        ]:
            self.assert_close(fast(torch.tensor([0, 3])), net(torch.tensor([0, 3])))
            self.assertRaisesRegex(error, "too many", fast, torch.tensor([3, 3]))
            self.assertRaisesRegex(kiln.InputError, "range", fast, torch.tensor([0, -1]))

    def test_a_weight_that_a_hook_computes_is_followed_over_windows(self):
        with self.assertWarns(FutureWarning):
            net = nn.utils.weight_norm(nn.Conv2d(1, 2, 1)).eval()
        fast, x = kiln.torch.compile(net, window="monai", window_size=(4, 4)), torch.randn(1, 1, 9, 6)
        for _ in range(2):
            net.weight_g.data *= 2
            self.assert_close(fast(x), net(x))

    def test_buffers_that_are_state_cost_no_compile_in_each_call(self):
        def stream(net, x):
            net.count += 1
            net.last = net.layer(x + net.last) * net.count
            return net.last

        net = Function(stream)
        net.register_buffer("count", torch.zeros(1))
        net.register_buffer("last", torch.zeros(2, 4))
        twin, fast = copy.deepcopy(net), kiln.torch.compile(net)
        for _ in range(7):
            self.assert_close(fast(self.x), twin(self.x))
        self.assertEqual(net.count.item(), 7)
        self.assertLessEqual(self.commands.call_count, 4)

    def test_a_region_without_autocast_stays_in_f32(self):
        def function(net, x):
            y = net.layer(x)
            with torch.autocast("cpu", enabled=False):
                return y, net.layer(net.layer(y.float() * 1e6).relu())

        net = Function(function)
        with torch.autocast("cpu", torch.float16):
            narrow, wide = kiln.torch.compile(net)(self.x)
        self.assertEqual((narrow.dtype, wide.dtype), (torch.float16, torch.float32))
        self.assert_close(narrow, net.layer(self.x), 1e-2)
        self.assert_close(wide, net(self.x)[1], 1e-2)

    def test_threads_share_a_wrapper(self):
        net = nn.Linear(4, 4).eval().requires_grad_(False)
        inputs = [torch.randn(2, 4) for _ in range(32)]
        with ThreadPoolExecutor(4) as pool:
            self.assert_close(
                torch.stack([*pool.map(kiln.torch.compile(net), inputs)]), net(torch.stack(inputs))
            )
        self.assertTrue(torch.backends.mha.get_fastpath_enabled())


class NoFallback(Inferring):
    def test_methods_and_functions(self):
        class Coder(nn.Linear):
            @torch.no_grad()
            def decode(self, x):
                return SimpleNamespace(sample=self(x).tanh())

            @kiln.torch.compile
            def encode(self, x):
                return self.decode(x)

        net = Coder(4, 4).eval()
        for fast in (
            kiln.torch.compile(net).decode,
            kiln.torch.compile(net.decode),
            kiln.torch.compile(lambda x: net.decode(x)),
            net.encode,
        ):
            with torch.enable_grad():
                fast(self.x)
                self.assert_close(self.in_kiln(fast, self.x).sample, net(self.x).tanh())
        self.assertRaises(AssertionError, self.in_kiln, net.decode, self.x)

    def test_a_generator(self):
        net = nn.Linear(4, 4).eval()

        def stream(x):
            for _ in range(3):
                x = net(x)
                yield x

        fast = kiln.torch.compile(stream)
        list(fast(self.x))
        torch.testing.assert_close(self.in_kiln(lambda: list(fast(self.x))), list(stream(self.x)))

    def test_a_frame_that_dynamo_gives_up_on(self):
        def iterate(net, x):
            for layer in (net.layer, net.conv, net.layer):
                x = layer(x)
                if x.sum() > 0:
                    x = -x
            return x

        net = Function(iterate)
        net.conv = nn.Conv1d(2, 2, 3, padding=1).eval()
        for mode in (torch.no_grad, torch.inference_mode):
            fast = kiln.torch.compile(net)
            with mode():
                fast(self.x)
                self.assert_close(self.in_kiln(fast, self.x), net(self.x))

    def test_recurrent_and_transformer_layers(self):
        x = torch.randn(3, 2, 4)
        for net in (nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)):
            fast = kiln.torch.compile(net.eval())
            fast(x)
            torch.testing.assert_close(self.in_kiln(fast, x), net(x))

    def test_checkpoints_and_complex_numbers(self):
        net = Function(lambda net, z: torch.fft.fft(checkpoint(net.layer, z.imag, use_reentrant=False) * z))
        z = torch.complex(self.x, self.x + 1).conj()
        torch.testing.assert_close(kiln.torch.compile(net)(z), net(z))

    def test_a_tensor_is_compared_with_a_string_within_one_graph(self):
        def function(x, mark):
            return x @ x.T, mark == "first", mark != "first", operator.eq("first", mark), x == 1

        for mark in ("first", self.x):
            fast = torch.compile(function, backend="kiln", fullgraph=True)
            torch.testing.assert_close(fast(self.x, mark), function(self.x, mark))

    def test_a_graph_with_no_tensor_inputs(self):
        net = nn.Linear(4, 4)
        for function in (lambda: net(torch.ones(2, 4)), lambda: torch.ones(2, 3) @ torch.ones(3, 2)):
            self.assert_close(torch.compile(function, backend="kiln")(), function())
        self.assertEqual(self.commands.call_count, 2)


class SizesAndNumbers(Inferring):
    def test_dynamic_sizes_and_modes(self):
        net = nn.Sequential(nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.LeakyReLU()).eval()
        fast = torch.compile(net, backend="kiln", dynamic=True, mode="reduce-overhead")
        for shape in ((8, 9, 10), (5, 12, 7), (6, 6, 6)):
            x = torch.randn(1, 1, *shape)
            self.assert_close(fast(x), net(x))
        self.assertEqual(self.commands.call_count, 1)

    def test_integers_vary_and_come_back(self):
        net = Function(lambda net, x, start: (net.layer(x)[start : start + 2] * start, x.shape[0] + start))
        fast, x = kiln.torch.compile(net), torch.randn(9, 4)
        for start in (2, 3, 4, 5, 6):
            torch.testing.assert_close(fast(x, start), net(x, start))
        self.assertEqual(self.commands.call_count, 2)
        for start in (8, 1, -4):
            torch.testing.assert_close(fast(x, start), net(x, start))

    def test_a_cached_module_serves_only_the_sizes_that_it_was_traced_for(self):
        net = Function(lambda net, x: net.layer(x)[:4].sum(0) + net.layer(x).squeeze(0).mean())
        for rows in (6, 3, 7, 2):
            torch.compiler.reset()
            x = torch.randn(rows, 4)
            self.assert_close(torch.compile(net, backend="kiln", dynamic=True)(x), net(x))

    def test_a_float_that_only_a_constant_can_stand_for(self):
        net = Function(lambda net, x, slope: nn.functional.leaky_relu(net.layer(x), slope))
        fast = torch.compile(net, backend="kiln", dynamic=True)
        for slope in (0.1, 0.5, 0.1):
            self.assert_close(fast(self.x, slope), net(self.x, slope))


class WritesAndViews(Inferring):
    def test_in_place_ops_after_a_graph_break(self):
        def function(net, x):
            y = net.layer(x)
            torch._dynamo.graph_break()
            x[:, 1:].mul_(2)
            return net.layer(y.relu_()), y, x

        net = Function(function)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                ours, theirs = self.x.clone(), self.x.clone()
                results = torch.compile(net, backend="kiln")(ours)
                torch.testing.assert_close(results, net(theirs))
            self.assertIs(results[2], ours)

    def test_writes_through_data(self):
        def function(net, x):
            net.layer.bias.data.add_(1)
            x.data[0] *= 2
            return net.layer(x)

        net, theirs = Function(function), self.x.clone()
        twin, fast = copy.deepcopy(net), kiln.torch.compile(net)
        for _ in range(2):
            torch.testing.assert_close(
                (fast(self.x), self.x, net.layer.bias), (twin(theirs), theirs, twin.layer.bias)
            )

    def test_results_share_memory_and_have_strides_as_in_pytorch(self):
        def function(net, x):
            y = net.layer(x)
            return x.view(-1)[1:4], y, y[1:].T, y, (y + 1).T

        net = Function(function)
        fast = kiln.torch.compile(net)
        for rows in (2, 3, 5):
            whole = torch.randn(rows + 1, 4)
            both = [(run(x[1:]), x) for run, x in ((fast, whole.clone()), (net, whole.clone()))]
            for results, _ in both:
                results[0].zero_(), results[2].neg_()
                self.assertIs(results[1], results[3])
            torch.testing.assert_close(*both, check_stride=True)


class Checksums(TorchBench):
    def test_see_any_change_without_a_copy_to_the_host(self):
        weights = [
            torch.randn(70, 100),
            torch.randn(3).half(),
            torch.tensor(5),
            torch.zeros(0),
            torch.randn(9000),
        ]
        with mock.patch.object(_weights, "_GROUP_BYTES", 1 << 14):
            seen = [_weights.checksums(weights), _weights.checksums(copy.deepcopy(weights))]
            for change in (
                lambda: weights[0][69, 1::2].neg_(),
                lambda: weights[0].copy_(weights[0].flip(0)),
                lambda: weights[1][2].add_(1),
                lambda: weights[4][-1].copy_(weights[4][-1].nextafter(torch.tensor(9.0))),
            ):
                change()
                seen.append(_weights.checksums(weights))
        self.assertEqual((seen[0], len(set(seen))), (seen[1], 5))
