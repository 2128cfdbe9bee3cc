#include "backends/cpu/codegen/firmware.h"

#include <fmt/core.h>

#include "backends/cpu/codegen/function.h"
#include "backends/cpu/codegen/values.h"
#include "lib/graph/builder.h"
#include "lib/kernel/firmware.h"
#include "lib/support/error.h"

namespace kiln::cpu {
namespace {

using llvm::BasicBlock;
using llvm::Value;

class EntryEmitter {
 public:
  EntryEmitter(llvm::Function& entry, const Plan& plan, const std::vector<Function>& kernels,
               const CpuSpec& cpu)
      : entry_(entry),
        plan_(plan),
        kernels_(kernels),
        arena_(plan),
        ir_(BasicBlock::Create(entry.getContext(), "entry", &entry)),
        values_(ir_) {
    for (const Function& kernel : kernels) bodies_.push_back(emitBody(*entry.getParent(), kernel, cpu));
    for (const Storage& storage : plan.storages) storages_.push_back(addressOf(storage));
    llvm::Argument* argument = entry.arg_begin();
    for (const auto* ports : {&plan.inputs, &plan.outputs}) {
      for (const Endpoint& port : *ports) storages_[port.storage] = ++argument;
    }
  }

  void emit() {
    Value* misplaced =
        ir_.CreateAnd(ir_.CreatePtrToInt(entry_.getArg(0), ir_.getInt32Ty()), kFirmwareAlignment - 1);
    failIf(ir_.CreateIsNotNull(misplaced),
           fmt::format("the arena must be aligned to {} bytes", kFirmwareAlignment));
    for (size_t i = 0; i < plan_.faults.size(); ++i) ir_.CreateStore(ir_.getInt32(0), faultWord(i));
    emit(plan_.steps);
    checkFaults();
    ir_.CreateRet(llvm::ConstantPointerNull::get(ir_.getPtrTy()));
  }

 private:
  BasicBlock* newBlock() { return BasicBlock::Create(entry_.getContext(), "", &entry_); }
  Value* inArena(int64_t offset) { return ir_.CreateConstGEP1_32(ir_.getInt8Ty(), entry_.getArg(0), offset); }
  Value* faultWord(size_t i) { return inArena(arena_.faults + i * sizeof(int32_t)); }
  Value* addressOf(const Address& address) {
    return ir_.CreatePtrAdd(storages_[address.storage], valueOf(address.offset));
  }

  Value* addressOf(const Storage& storage) {
    if (storage.kind == Storage::Kind::Faults) return inArena(arena_.faults);
    if (storage.kind != Storage::Kind::Constant) return inArena(storage.arenaOffset.value_or(0));
    const llvm::StringRef bytes(reinterpret_cast<const char*>(storage.constant.bytes()),
                                storage.constant.byteSize());
    llvm::Constant* data = llvm::ConstantDataArray::getString(entry_.getContext(), bytes, /*AddNull=*/false);
    auto* weight = new llvm::GlobalVariable(*entry_.getParent(), data->getType(), /*isConstant=*/true,
                                            llvm::GlobalValue::PrivateLinkage, data, "weight");
    weight->setAlignment(llvm::Align(kFirmwareAlignment));
    return weight;
  }

  // A symbol changes from trip to trip of a loop, so it lives in memory.
  Value* cellOf(Expr symbol) {
    Value*& cell = cells_[symbol];
    BasicBlock& first = entry_.getEntryBlock();
    if (cell == nullptr)
      cell = llvm::IRBuilder<>(&first, first.begin()).CreateAlloca(values_.typeOf(symbol->dtype, 1));
    return cell;
  }

  Value* valueOf(Expr e) {
    e = substitute(e, {{threadCount(), 1}});
    Value* value = nullptr;
    values_.scoped([&] {
      for (const Expr symbol : variablesOf(e))
        values_.bind(symbol, ir_.CreateLoad(values_.typeOf(symbol->dtype, 1), cellOf(symbol)));
      value = values_.emit(e);
    });
    return value;
  }

  void branch(Value* condition, const std::function<void()>& then, const std::function<void()>& otherwise) {
    const std::array blocks = {newBlock(), newBlock(), newBlock()};
    ir_.CreateCondBr(condition, blocks[0], blocks[1]);
    for (const int side : {0, 1}) {
      ir_.SetInsertPoint(blocks[side]);
      side == 0 ? then() : otherwise();
      if (ir_.GetInsertBlock()->getTerminator() == nullptr) ir_.CreateBr(blocks[2]);
    }
    ir_.SetInsertPoint(blocks[2]);
  }

  void repeatWhile(Expr condition, const std::function<void()>& body) {
    BasicBlock* test = newBlock();
    ir_.CreateBr(test);
    ir_.SetInsertPoint(test);
    branch(
        valueOf(condition),
        [&] {
          body();
          ir_.CreateBr(test);
        },
        [] {});
  }

  void repeat(Expr count, const std::function<void(Expr)>& body) {
    const Expr i = makeVar("i", DType::Index);
    emit(step::Assign{{i}, {0}});
    repeatWhile(i < count, [&] {
      body(i);
      emit(step::Assign{{i}, {i + 1}});
    });
  }

  void failIf(Value* condition, const std::string& message) {
    branch(condition, [&] { ir_.CreateRet(ir_.CreateGlobalString(message)); }, [] {});
  }

  void checkFaults() {
    for (size_t i = 0; i < plan_.faults.size(); ++i)
      failIf(ir_.CreateIsNotNull(ir_.CreateLoad(ir_.getInt32Ty(), faultWord(i))), plan_.faults[i]);
  }

  void emit(const Steps& steps) {
    for (const Step& step : steps)
      std::visit([&](const auto& each) { emit(each); }, static_cast<const Step::variant&>(step));
  }

  void emit(const step::Reserve&) {}

  // A plain loop, so that the firmware needs no C library.
  void emit(const step::Copy& s) {
    repeat(s.bytes, [&](Expr i) {
      ir_.CreateStore(ir_.CreateLoad(ir_.getInt8Ty(), addressOf({s.from.storage, s.from.offset + i})),
                      addressOf({s.to.storage, s.to.offset + i}));
    });
  }

  void emit(const step::If& s) {
    branch(valueOf(s.condition), [&] { emit(s.then); }, [&] { emit(s.otherwise); });
  }
  void emit(const step::While& s) {
    repeatWhile(s.condition, [&] { emit(s.body); });
  }

  // The message is a constant, so it names the sizes that a hosted module would print.
  void emit(const step::Guard& s) { failIf(valueOf(!s.condition), fillBlanks(s.message, s.values)); }

  void emit(const step::Assign& s) {
    std::vector<Value*> values;
    for (const Expr value : s.values) values.push_back(valueOf(value));
    for (size_t i = 0; i < values.size(); ++i) ir_.CreateStore(values[i], cellOf(s.symbols[i]));
  }

  static void emit(const step::Draw&) {
    fail("firmware has no source of random numbers; add --seed-input NAME, and pass a new seed to each run");
  }

  void emit(const step::Read& s) {
    checkFaults();
    const Expr stored = makeVar("stored", s.dtype == DType::Bool ? DType::U8 : s.dtype);
    ir_.CreateStore(
        ir_.CreateAlignedLoad(values_.typeOf(stored->dtype, 1), addressOf(s.from), llvm::Align(1)),
        cellOf(stored));
    emit(step::Assign{{s.symbol}, {cast(s.symbol->dtype, stored)}});
  }

  void emit(const step::Launch& s) {
    const Function& kernel = kernels_[s.function];
    Substitution scalars;
    for (size_t i = 0; i < s.scalars.size(); ++i) scalars[kernel.scalars[i]] = s.scalars[i];
    const SharedMemory scratch = sharedMemoryOf(kernel);
    repeat(s.blocks, [&](Expr block) {
      std::vector<Value*> arguments;
      for (const Address& address : s.buffers) arguments.push_back(addressOf(address));
      for (const Buffer& buffer : sharedBuffersOf(kernel))
        arguments.push_back(ir_.CreatePtrAdd(inArena(arena_.scratch),
                                             valueOf(substitute(scratch.offsets.at(buffer.get()), scalars))));
      for (const Expr scalar : s.scalars) arguments.push_back(valueOf(scalar));
      arguments.push_back(valueOf(block));
      ir_.CreateCall(bodies_[s.function], arguments);
    });
  }

  llvm::Function& entry_;
  const Plan& plan_;
  const std::vector<Function>& kernels_;
  const FirmwareArena arena_;
  llvm::IRBuilder<> ir_;
  ValueEmitter values_;
  std::vector<llvm::Function*> bodies_;
  std::vector<Value*> storages_;
  std::unordered_map<Expr, Value*> cells_;
};

}  // namespace

void emitFirmware(llvm::Module& module, const Plan& plan, const std::vector<Function>& kernels,
                  const std::string& entry, const CpuSpec& cpu) {
  llvm::Type* pointer = llvm::PointerType::getUnqual(module.getContext());
  const std::vector parameters(1 + plan.inputs.size() + plan.outputs.size(), pointer);
  EntryEmitter(*declareFunction(module, entry, pointer, parameters, cpu), plan, kernels, cpu).emit();
}

}  // namespace kiln::cpu
