// Two layers in one kernel: each task computes a box of the first into scratch, and from that a box of the
// second.
#include "lib/driver/backends.h"
#include "lib/driver/compiler.h"
#include "lib/module/module.h"
#include "lib/reference/evaluator.h"
#include "lib/support/temporary_folder.h"
#include "passes/loop/passes.h"
#include "test/harness/harness.h"
#include "test/harness/unguarded.h"

namespace kiln::test {
namespace {

using namespace ops;

/// Replaces the last two kernels of a lowered model, of which one feeds the other, with one that has the same
/// operands.
class Chain {
 public:
  Chain(Compilation& compiled, const Backend& backend)
      : plan_(compiled.plan),
        backend_(backend),
        first_(compiled.sites.end()[-2]),
        second_(compiled.sites.back()) {}

  void build(const Shape& boxSize) {
    Ports producer = portsOf(first_), consumer = portsOf(second_);
    Kernel host(consumer, backend_.target, backend_.traits);
    const Shape& whole = consumer.anchor().output()->shape();
    Shape boxes;
    for (size_t axis = 0; axis < whole.size(); ++axis) boxes.push_back(ceilDiv(whole[axis], boxSize[axis]));
    host.stage("chain", product(boxes), 1, [&](LoopBuilder& code, Expr task, Expr) {
      Box box{unflatten(task, boxes), boxSize};
      // The last box of an axis overlaps the one before.
      for (size_t axis = 0; axis < whole.size(); ++axis)
        box.start[axis] = min(box.start[axis] * boxSize[axis], whole[axis] - boxSize[axis]);
      const Box needed = inputBoxOf(consumer.anchor(), box);
      const Buffer between = code.allocate("between", DType::F32, Scope::Shared, product(needed.size));
      producer.holdInScratch(first_.group->regions[0].results[0], between, needed);
      consumer.holdInScratch(consumer.anchor().inputs[0], between, needed);
      backend_.scheduleBox(host, code, producer, needed);
      backend_.scheduleBox(host, code, consumer, box);
    });
    launch(host);
  }

 private:
  Ports portsOf(const KernelSite& site) {
    std::vector<Buffer> inputs;
    for (const Value* input : site.group->inputs) inputs.push_back(bufferOf(input, storageOf(input)));
    return {*site.group, inputs, {bufferOf(site.group->output(), site.outputs[0].storage)}};
  }

  int storageOf(const Value* input) const {
    if (input->producer == nullptr) return plan_.inputs[0].storage;
    if (input->constant() == nullptr) return first_.outputs[0].storage;
    const auto holdsIt = [&](const Storage& storage) {
      return storage.kind == Storage::Kind::Constant &&
             storage.constant.bytes() == input->constant()->bytes();
    };
    return static_cast<int>(std::ranges::find_if(plan_.storages, holdsIt) - plan_.storages.begin());
  }

  Buffer bufferOf(const Value* tensor, int storage) {
    const Buffer buffer =
        std::make_shared<BufferDecl>(BufferDecl{"tensor", DType::F32, Scope::Global, tensor->type.size(), 4});
    storages_[buffer] = storage;
    return buffer;
  }

  void launch(Kernel& host) {
    Function& function = host.stages[0].function;
    removeDeadCode(function);
    inferParameters(function);
    verify(function);
    step::Launch launch{.blocks = host.stages[0].blocks,
                        .sharedBytes = substitute(sharedMemoryOf(function).bytes, host.parameters)};
    for (const Expr scalar : function.scalars) launch.scalars.push_back(substitute(scalar, host.parameters));
    for (const Buffer& buffer : function.buffers) launch.buffers.push_back({storages_.at(buffer)});
    EXPECT_EQ(std::ranges::count(launch.buffers, first_.outputs[0].storage, &Address::storage), 0);
    plan_.functions = {function};
    plan_.steps = {step::Reserve{plan_.outputs[0].storage}, launch};
  }

  Plan& plan_;
  const Backend& backend_;
  const KernelSite &first_, &second_;
  std::unordered_map<Buffer, int> storages_;
};

struct Layers {
  std::string name;
  std::vector<std::string> forced;
  ConvForm second;
};

class Boxes : public testing::TestWithParam<Layers> {};

INSTANTIATE_TEST_SUITE_P(
    , Boxes,
    testing::Values(Layers{"Direct", {"direct"}, {.strides = {2, 1}, .dilations = {1, 2}}},
                    Layers{"Depthwise", {"depthwise", "direct"}, {.groups = 16}},
                    Layers{"Winograd", {"winograd.f4x2:staged=0"}}),
    [](const auto& info) { return info.param.name; });

TEST_P(Boxes, ChainTwoConvsThroughScratch) {
  const Layers& layers = GetParam();
  Case c;
  const Val x =
      transpose(c.input({2, 17, 14, 8}), {0, 3, 1, 2});  // Channels-last at both ends needs no copies.
  const Val hidden = max(convolve(x, c.weight({16, 8, 3, 3})) + c.weight({16, 1, 1}), 0);
  const Val y = convolve(hidden, c.weight({16, 16 / layers.second.groups, 3, 3}), layers.second);
  c.output(transpose(y, {0, 2, 3, 1}) + 1);
  const std::vector<Tensor> expected = evaluate(c.model.graph, c.inputs);

  const CompileOptions options = unguarded({.selection = {.forced = layers.forced}});
  Compilation compiled(options);
  compiled.start(std::move(c.model));
  compiled.runPasses();
  compiled.lower();
  ASSERT_EQ(compiled.sites.size(), 2);
  Chain(compiled, *makeBackend(options)).build({1, 16, 4, 5});
  const TemporaryFolder folder;
  compiled.write(folder.file("chain.so"));
  // One thread, since neighbouring boxes write some outputs twice.
  EXPECT_LT(relativeError(Module(folder.file("chain.so"), {.threads = 1}).run(c.inputs)[0], expected[0]),
            kLayerBound);
}

TEST(InputBoxes, CoverTheWindowAndStayInsideTheTensor) {
  Case c;
  const Val x = c.input({2, 8, 20, 20});
  const Box box{{1, 0, 0, 6}, {1, 4, 3, 4}};
  const Box underConv = inputBoxOf(*convolve(x, c.weight({4, 8, 3, 3}), {.strides = {2, 2}})->producer, box);
  EXPECT_EQ(underConv.start, (Exprs{1, 0, 0, 11}));
  EXPECT_EQ(underConv.size, (Shape{1, 8, 7, 9}));
  EXPECT_EQ(inputBoxOf(*exp(x)->producer, box).start, box.start);
  EXPECT_EQ(inputBoxOf(*softmax(x, {3})->producer, box).size, x.shape());
}

}  // namespace
}  // namespace kiln::test
