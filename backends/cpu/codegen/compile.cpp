#include "backends/cpu/codegen/compile.h"

#include <llvm-c/BitWriter.h>
#include <llvm-c/Core.h>
#include <llvm-c/Error.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/IR/DiagnosticHandler.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/raw_ostream.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include <mutex>

#include "backends/cpu/codegen/firmware.h"
#include "backends/cpu/codegen/function.h"
#include "lib/support/error.h"
#include "lib/support/parallel.h"
#include "lib/support/text.h"
#include "passes/loop/passes.h"

namespace kiln::cpu {
namespace {

// Kernels come vectorised and tiled. What is left for LLVM is registers, hoisting and clean-up, and a short
// pipeline does that in a fraction of the time of -O2.
constexpr const char* kPipeline =
    "function(sroa,early-cse,simplifycfg,instcombine<no-verify-fixpoint>,loop-mssa(licm),loop(indvars),"
    "loop-unroll<O2>,early-cse<memssa>,instcombine<no-verify-fixpoint>,loop-mssa(licm),simplifycfg)";

// Firmware knows each kernel's arguments, and has loops that only prefetched.
constexpr const char* kFirmwareStart = "function(sroa,simplifycfg,loop(loop-deletion)),ipsccp,deadargelim";

// Small kernels share an object, since each object has a fixed cost.
constexpr int64_t kStatementsPerObject = 400;

std::string takeBytes(LLVMMemoryBufferRef buffer) {
  std::string bytes(LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer));
  LLVMDisposeMemoryBuffer(buffer);
  return bytes;
}

class Machine {
 public:
  explicit Machine(const CpuSpec& cpu) {
    static std::once_flag initialized;
    std::call_once(initialized, [] {
      LLVMInitializeAllTargetInfos();
      LLVMInitializeAllTargets();
      LLVMInitializeAllTargetMCs();
      LLVMInitializeAllAsmPrinters();
    });
    LLVMTargetRef target = nullptr;
    if (LLVMGetTargetFromTriple(cpu.triple().c_str(), &target, nullptr) != 0)
      fail("this build of LLVM lacks {}", cpu.triple());
    // The oldest CPU plus the listed features, so that a kernel uses only what the module checks for.
    const std::string features =
        join(cpu.features, ",", [](const std::string& feature) { return "+" + feature; });
    const char* oldest = cpu.isBareMetal() ? cpu.name.c_str() : cpu.isX86() ? "x86-64" : "generic";
    machine_.reset(LLVMCreateTargetMachine(
        target, cpu.triple().c_str(), oldest, (cpu.isBareMetal() ? "-fp64," + features : features).c_str(),
        LLVMCodeGenLevelDefault, cpu.isBareMetal() ? LLVMRelocStatic : LLVMRelocPIC, LLVMCodeModelSmall));
  }

  void adopt(llvm::Module& module, const CpuSpec& cpu) const {
    module.setTargetTriple(cpu.triple());
    LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine_.get());
    LLVMSetModuleDataLayout(llvm::wrap(&module), layout);
    LLVMDisposeTargetData(layout);
  }

  void optimize(llvm::Module& module, const char* pipeline = kPipeline) const {
    const std::unique_ptr<LLVMOpaquePassBuilderOptions, decltype(&LLVMDisposePassBuilderOptions)> options(
        LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
    if (LLVMErrorRef error = LLVMRunPasses(llvm::wrap(&module), pipeline, machine_.get(), options.get())) {
      bug("LLVM's passes failed: {}", LLVMGetErrorMessage(error));
    }
  }

  std::string emit(llvm::Module& module, LLVMCodeGenFileType type) const {
    char* error = nullptr;
    LLVMMemoryBufferRef buffer = nullptr;
    if (LLVMTargetMachineEmitToMemoryBuffer(machine_.get(), llvm::wrap(&module), type, &error, &buffer) !=
        0) {
      bug("LLVM could not generate code: {}", error);
    }
    return takeBytes(buffer);
  }

 private:
  std::unique_ptr<LLVMOpaqueTargetMachine, decltype(&LLVMDisposeTargetMachine)> machine_{
      nullptr, LLVMDisposeTargetMachine};
};

DeviceCode groupIntoObjects(const std::vector<Function>& kernels) {
  DeviceCode objects;
  int64_t statements = kStatementsPerObject;
  for (int i = 0; i < std::ssize(kernels); ++i) {
    if (statements >= kStatementsPerObject) {
      objects.push_back({DeviceImage::Format::Object});
      statements = 0;
    }
    objects.back().kernels.push_back(i);
    walk(kernels[i].body, [&](const Stmt&) { ++statements; });
  }
  return objects;
}

struct Listing {
  std::string llvm, assembly;
};

/// `listing` may be null.
std::string compileObject(llvm::Module& module, const Machine& machine, Listing* listing) {
  std::string problems;
  if (llvm::raw_string_ostream stream(problems); llvm::verifyModule(module, &stream))
    bug("invalid LLVM IR: {}", problems);
  machine.optimize(module);
  if (listing != nullptr) {
    // Firmware's weights would make up most of the text, so data is only declared.
    llvm::ValueToValueMapTy twins;
    const auto code = llvm::CloneModule(
        module, twins, [](const llvm::GlobalValue* each) { return llvm::isa<llvm::Function>(each); });
    llvm::raw_string_ostream(listing->llvm) << *code;
    listing->assembly = machine.emit(*code, LLVMAssemblyFile);
  }
  return machine.emit(module, LLVMObjectFile);
}

/// LLVM tells the size of a frame only as a warning that it is too large.
struct FrameSizes : llvm::DiagnosticHandler {
  int64_t entry = 0, deepestKernel = 0;

  bool handleDiagnostics(const llvm::DiagnosticInfo& info) override {
    const auto* frame = llvm::dyn_cast<llvm::DiagnosticInfoStackSize>(&info);
    if (frame == nullptr) return false;
    int64_t& most = frame->getFunction().hasLocalLinkage() ? deepestKernel : entry;
    most = std::max(most, static_cast<int64_t>(frame->getStackSize()));
    return true;
  }
};

void dumpListing(const DumpFile& dump, const std::string& name, const Listing& listing) {
  dump(name + ".ll", listing.llvm);
  dump(name + ".s", listing.assembly);
}

/// The bitcode names the triple and LLVM's version too.
KernelCache::Parts cacheKey(const llvm::Module& module, const CpuSpec& cpu) {
  return {KILN_VERSION, kPipeline, join(cpu.features, ","),
          takeBytes(LLVMWriteBitcodeToMemoryBuffer(llvm::wrap(&module)))};
}

}  // namespace

DeviceCode compileKernels(const std::vector<Function>& kernels, const CpuSpec& cpu, const KernelCache& cache,
                          const DumpFile& dump) {
  const NativeMath native{.rounding = !cpu.isX86() || cpu.has("sse4.1"),
                          .half = !cpu.isX86() || cpu.has("f16c"),
                          .scalingLanes = cpu.vectorBytes == 64 ? 16 : 0};
  DeviceCode objects = groupIntoObjects(kernels);
  std::vector<Listing> listings(objects.size());

  parallelFor(std::ssize(objects), [&](int64_t i) {
    const Machine machine(cpu);
    llvm::LLVMContext context;
    llvm::Module module("kiln", context);
    machine.adopt(module, cpu);
    for (const int kernel : objects[i].kernels) {
      Function function = kernels[kernel];
      expandMath(function, native);
      emitFunction(module, function, cpu);
    }
    const auto compile = [&] {
      return KernelCache::Parts{compileObject(module, machine, dump ? &listings[i] : nullptr)};
    };
    objects[i].bytes =
        (dump || !cache.isOn() ? compile() : cache.remember(cacheKey(module, cpu), compile)).at(0);
  });

  for (size_t i = 0; dump && i < objects.size(); ++i)
    dumpListing(dump, kernels[objects[i].kernels[0]].name, listings[i]);
  return objects;
}

DeviceImage compileFirmware(const Plan& plan, const std::string& entry, const CpuSpec& cpu,
                            const DumpFile& dump) {
  const Machine machine(cpu);
  llvm::LLVMContext context;
  context.setDiagnosticHandler(std::make_unique<FrameSizes>());
  llvm::Module module("kiln", context);
  machine.adopt(module, cpu);
  std::vector<Function> kernels = plan.functions;
  for (Function& kernel : kernels) expandMath(kernel, {.rounding = false, .half = true});
  emitFirmware(module, plan, kernels, entry, cpu);
  for (llvm::Function& function : module) {
    if (!function.isDeclaration()) function.addFnAttr("warn-stack-size", "0");
  }
  machine.optimize(module, kFirmwareStart);

  Listing listing;
  DeviceImage image{.format = DeviceImage::Format::Object,
                    .bytes = compileObject(module, machine, dump ? &listing : nullptr)};
  const auto& frames = static_cast<const FrameSizes&>(*context.getDiagHandlerPtr());
  image.stackBytes = frames.entry + frames.deepestKernel;
  if (dump) dumpListing(dump, entry, listing);
  return image;
}

}  // namespace kiln::cpu
