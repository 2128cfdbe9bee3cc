#include "lib/module/module.h"

#include <dlfcn.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <exception>

#include "lib/module/module_file.h"
#include "lib/support/error.h"
#include "lib/support/protected_files.h"

namespace kiln {
namespace {

/// All ones: a NaN in nearly every floating-point format, and no valid bool.
constexpr int kPoison = 0xff;

void* loadLibrary(const std::string& path, const ModuleInfo& info) {
  if (info.os == "windows")
    fail("{}: the module is for Windows, and this machine runs Linux; compile it to a .so to run it here",
         path);
  if (isStaticLibrary(path))
    fail("{}: a static library runs only in a program that links it; compile it to a .so", path);
  utsname machine{};
  uname(&machine);
  if (!info.triple.starts_with(machine.machine)) {
    fail("{}: the module is for {}, and this machine is {}; compile it without --arch", path, info.triple,
         machine.machine);
  }
  // Without a slash, dlopen would search the library path.
  void* library = dlopen((path.starts_with('/') ? path : "./" + path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load the module: {}", dlerror());
  return library;
}

KilnPort describe(const KilnApi& api, KilnDirection direction, size_t index) {
  KilnPort port{};
  if (api.describe_port(direction, static_cast<int32_t>(index), &port) != KILN_OK) {
    fail("the module's metadata is damaged; copy or compile it again");
  }
  return port;
}

/// JSON cannot hold every name exactly.
void takeExactNames(const KilnApi& api, KilnDirection direction, std::vector<PortInfo>& ports) {
  for (size_t i = 0; i < ports.size(); ++i) {
    const KilnPort port = describe(api, direction, i);
    ports[i].name.assign(port.name, port.name_length);
  }
}

DLTensor viewOf(const Tensor& tensor, DLDataType dtype) {
  return {.data = tensor.bytes(),
          .device = {kDLCPU, 0},
          .ndim = tensor.rank(),
          .dtype = dtype,
          .shape = const_cast<int64_t*>(tensor.shape().data())};
}

}  // namespace

Module::Module(const std::string& path, KilnOptions options)
    : info_(readModuleInfo(path)), library_(loadLibrary(path, info_), dlclose) {
  const auto entryPoint = reinterpret_cast<KilnEntryPoint>(dlsym(library_.get(), KILN_ENTRY_POINT));
  api_ = entryPoint != nullptr ? entryPoint(KILN_ABI_VERSION) : nullptr;
  if (api_ == nullptr)
    fail("{}: the module does not serve ABI version {}; compile it again", path, KILN_ABI_VERSION);
  if (info_.hasWeightsFile) std::ranges::for_each(weightsFilesBeside(path), noteInput);

  options.size = sizeof(options);
  KilnContext* context = nullptr;
  const KilnStatus status = api_->create(&options, &context);
  context_ = {context, api_->destroy};
  withContext(path, [&] { check(status); });

  if (info_.variants.size() > 1) info_ = parseModuleInfo(api_->metadata());  // Of the one that it chose.
  takeExactNames(*api_, KILN_INPUT, info_.inputs);
  takeExactNames(*api_, KILN_OUTPUT, info_.outputs);
}

void Module::check(KilnStatus status) const {
  if (status != KILN_OK) fail("{}", api_->last_error(context()));
}

std::vector<Tensor> Module::run(const std::vector<Tensor>& inputs) {
  Inference inference(*this, inputs);
  inference.run();
  return inference.outputs();
}

Tensor Module::readStorage(int storage) {
  int64_t size = 0;
  check(api_->read_storage(context(), storage, nullptr, 0, &size));
  Tensor bytes(DType::U8, {size});
  check(api_->read_storage(context(), storage, bytes.bytes(), size, nullptr));
  return bytes;
}

Inference::Inference(Module& module, std::vector<Tensor> inputs)
    : module_(module), inputs_(std::move(inputs)) {
  const ModuleInfo& info = module.info();
  const KilnApi& api = module.api();
  if (inputs_.size() != info.inputs.size())
    fail("the model takes {} inputs, not {}", info.inputs.size(), inputs_.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const PortInfo& port = info.inputs[i];
    if (inputs_[i].dtype() != port.dtype) {
      fail("input '{}' is {}, but the model expects {}", port.name, nameOf(inputs_[i].dtype()),
           nameOf(port.dtype));
    }
    inputViews_.push_back(viewOf(inputs_[i], describe(api, KILN_INPUT, i).dtype));
  }
  module.check(api.set_shapes(module.context(), inputViews_.data()));

  outputs_.resize(info.outputs.size());
  outputViews_.resize(info.outputs.size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const KilnPort port = describe(api, KILN_OUTPUT, i);
    if (port.depends_on_data != 0) continue;
    Ints shape(port.ndim);
    module.check(api.output_shape(module.context(), static_cast<int32_t>(i), shape.data()));
    outputs_[i] = Tensor(info.outputs[i].dtype, shape);
    std::memset(outputs_[i].bytes(), kPoison, outputs_[i].byteSize());
    outputViews_[i] = viewOf(outputs_[i], port.dtype);
  }
}

KilnStatus Inference::runWith(KilnRunOptions options) {
  options.size = sizeof(options);
  return module_.api().run(module_.context(), inputViews_.data(), outputViews_.data(), &options);
}

void Inference::run() { module_.check(runWith({})); }

void Inference::run(std::function<void(double)> progress) {
  const KilnProgressCallback call = [](const KilnProgress* state) {
    (*static_cast<std::function<void(double)>*>(state->user))(state->fraction);
    return 0;
  };
  module_.check(runWith({.user = &progress, .progress = call}));
}

std::vector<KilnTiming> Inference::profile() {
  std::vector<KilnTiming> timings(module_.api().operation_count());
  module_.check(runWith({.timings = timings.data()}));
  timings.resize(module_.info().kernels.size());
  return timings;
}

void Inference::observe(const std::function<void(int)>& observer) {
  struct Relay {
    const std::function<void(int)>& observer;
    std::exception_ptr thrown;  // No exception may pass through the module.
  } relay{observer};
  const KilnObserver call = [](void* user, KilnContext*, int32_t operation) {
    auto& self = *static_cast<Relay*>(user);
    try {
      self.observer(operation);
    } catch (...) {
      self.thrown = std::current_exception();
    }
    return self.thrown ? 1 : 0;
  };
  const KilnStatus status = runWith({.observer = call, .user = &relay});
  if (relay.thrown) std::rethrow_exception(relay.thrown);
  module_.check(status);
}

std::vector<Tensor> Inference::outputs() const {
  std::vector<Tensor> results = outputs_;
  for (size_t i = 0; i < results.size(); ++i) {
    const PortInfo& port = module_.info().outputs[i];
    if (!port.dependsOnData) continue;
    const DLTensor& view = outputViews_[i];
    KILN_CHECK(view.data != nullptr);
    results[i] = Tensor(port.dtype, Ints(view.shape, view.shape + view.ndim));
    std::memcpy(results[i].bytes(), view.data, results[i].byteSize());
  }
  return results;
}

}  // namespace kiln
