#include "backends/cpu/codegen/function.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/MDBuilder.h>

#include "backends/cpu/codegen/dots.h"
#include "backends/cpu/codegen/memory.h"
#include "backends/cpu/intrinsics.h"
#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/loop/passes.h"

namespace kiln::cpu {
namespace {

using llvm::BasicBlock;
using llvm::Value;

// How often LLVM should expect a loop to repeat. Left to itself it takes all loops for equally long, and may
// then spill a product's sums to keep the constants of a transform that is nested as deeply.
uint32_t weightOf(const stmt::For& loop) {
  constexpr int64_t kLongLoop = 32;  // LLVM's own guess.
  // A spilled sum adds the latency of a store and a load to every step, which LLVM does not count.
  constexpr uint32_t kSummingLoop = 1024;
  const auto sums = [](const Stmt& statement) { return std::holds_alternative<stmt::Assign>(statement); };
  if (std::ranges::any_of(loop.body, sums)) return kSummingLoop;
  return std::clamp<int64_t>((loop.end - loop.begin)->range.max - 1, 1, kLongLoop);
}

class BodyEmitter {
 public:
  BodyEmitter(llvm::Function& function, const CpuSpec& cpu)
      : function_(function),
        cpu_(cpu),
        ir(BasicBlock::Create(function.getContext(), "entry", &function)),
        values(ir),
        memory(ir, values, cpu) {}

  void emit(const Block& block) {
    values.scoped([&] {
      for (const Stmt& statement : block) statement.match([&](const auto& s) { emit(s); });
    });
  }

 private:
  BasicBlock* newBlock(const std::string& name) {
    return BasicBlock::Create(function_.getContext(), name, &function_);
  }
  Value* read(Expr reg) { return ir.CreateLoad(registers_.at(reg)->getAllocatedType(), registers_.at(reg)); }

  void emit(const stmt::Let& s) { values.bind(s.var, values.emit(s.value)); }
  void emit(const stmt::Load& s) { values.bind(s.var, memory.load(s.from)); }
  void emit(const stmt::Store& s) { memory.store(s.to, s.value); }
  void emit(const stmt::Read& s) { values.bind(s.var, read(s.reg)); }
  void emit(const stmt::Assign& s) {
    ir.CreateStore(values.emit(s.value, s.reg->lanes), registers_.at(s.reg));
  }
  void emit(const stmt::Barrier&) {}
  void emit(const stmt::Comment&) {}

  void emit(const stmt::Allocate& s) {
    if (s.buffer->scope != Scope::Private) return;
    llvm::AllocaInst* room =
        memory.reserve(ir.getInt8Ty(), s.buffer->size.value() * bytesOf(s.buffer->dtype));
    room->setAlignment(llvm::Align(cpu_.isBareMetal() ? 8 : 64));
    memory.bind(s.buffer, room);
  }

  void emit(const stmt::Declare& s) {
    registers_[s.reg] = memory.reserve(values.typeOf(s.reg->dtype, s.reg->lanes));
    registers_[s.reg]->setName(toIdentifier(s.reg->name));
    emit(stmt::Assign{s.reg, s.value});
  }

  void emit(const stmt::For& s) {
    const std::string name = toIdentifier(s.var->name);
    Value* begin = values.emit(s.begin);
    Value* end = values.emit(s.end);
    BasicBlock* before = ir.GetInsertBlock();
    BasicBlock* body = newBlock("for." + name);
    BasicBlock* after = newBlock("end." + name);
    ir.CreateCondBr(values.emit(s.begin < s.end), body, after);
    ir.SetInsertPoint(body);
    llvm::PHINode* counter = ir.CreatePHI(begin->getType(), 2, name);
    values.bind(s.var, counter);
    emit(s.body);
    Value* next = ir.CreateNSWAdd(counter, values.emit(1));
    counter->addIncoming(begin, before);
    counter->addIncoming(next, ir.GetInsertBlock());
    llvm::MDNode* odds = llvm::MDBuilder(ir.getContext()).createBranchWeights(weightOf(s), 1);
    ir.CreateCondBr(ir.CreateICmpSLT(next, end), body, after, odds)
        ->setMetadata(llvm::LLVMContext::MD_loop, unrolling(s.unroll));
    after->moveAfter(ir.GetInsertBlock());
    ir.SetInsertPoint(after);
  }

  llvm::MDNode* unrolling(int copies) {
    llvm::LLVMContext& context = ir.getContext();
    llvm::SmallVector<llvm::Metadata*> hint = {
        llvm::MDString::get(context, copies > 1 ? "llvm.loop.unroll.count" : "llvm.loop.unroll.disable")};
    if (copies > 1) hint.push_back(llvm::ConstantAsMetadata::get(ir.getInt32(copies)));
    llvm::MDNode* loop = llvm::MDNode::getDistinct(context, {nullptr, llvm::MDNode::get(context, hint)});
    loop->replaceOperandWith(0, loop);
    return loop;
  }

  void emit(const stmt::While& s) {
    BasicBlock* body = newBlock("while");
    BasicBlock* after = newBlock("end.while");
    ir.CreateCondBr(read(s.reg), body, after);
    ir.SetInsertPoint(body);
    emit(s.body);
    ir.CreateCondBr(read(s.reg), body, after);
    ir.SetInsertPoint(after);
  }

  void emit(const stmt::If& s) {
    BasicBlock* then = newBlock("then");
    BasicBlock* otherwise = newBlock("else");
    BasicBlock* after = newBlock("end.if");
    ir.CreateCondBr(values.emit(s.condition), then, otherwise);
    for (const auto& [start, block] : {std::pair(then, &s.then), std::pair(otherwise, &s.otherwise)}) {
      ir.SetInsertPoint(start);
      emit(*block);
      ir.CreateBr(after);
    }
    ir.SetInsertPoint(after);
  }

  Value* scale(Value* x, Value* power, int lanes) {
    constexpr int kLanes = 16, kCurrentRounding = 4;
    llvm::SmallVector<Value*> registers;
    for (int first = 0; first < lanes; first += kLanes) {
      const auto part = [&](Value* vector) {
        return ir.CreateShuffleVector(vector, llvm::createSequentialMask(first, kLanes, 0));
      };
      registers.push_back(ir.CreateIntrinsic(
          llvm::Intrinsic::x86_avx512_mask_scalef_ps_512, {},
          {part(x), part(power), part(x), ir.getInt16(UINT16_MAX), ir.getInt32(kCurrentRounding)}));
    }
    return registers.size() == 1 ? registers[0] : llvm::concatenateVectors(ir, registers);
  }

  void moveTile(const DotProduct& dot, const stmt::Intrinsic& s) {
    if (s.results.empty())
      return emitTileStore(ir, dot, cpu_, values.emit(s.args[0]),
                           memory.addressOf(s.writes[0].buffer, s.writes[0].offset));
    const Access& first = s.reads[0];
    Value* address = memory.addressOf(first.buffer, first.offset);
    values.bind(s.results[0],
                emitTileLoad(ir, dot, cpu_, values.typeOf(first.buffer->dtype, first.lanes),
                             s.results[0]->lanes / first.lanes, address, values.emit(s.args[0])));
  }

  void emit(const stmt::Intrinsic& s) {
    for (const DotProduct& dot : dotProducts()) {
      if (s.name == (std::string(kTilePrefix) += dot.name)) return moveTile(dot, s);
      if (s.name != (std::string(kDotPrefix) += dot.name)) continue;
      const std::array args = {values.emit(s.args[0]), values.emit(s.args[1]), values.emit(s.args[2])};
      return values.bind(s.results[0], emitDotProduct(ir, dot, cpu_, args[0], args[1], args[2]));
    }
    if (s.name == kScale)
      return values.bind(s.results[0],
                         scale(values.emit(s.args[0]), values.emit(s.args[1]), s.args[0]->lanes));
    if (s.name != kPrefetch) bug("the CPU backend has no intrinsic '{}'", s.name);
    if (cpu_.isBareMetal()) return;
    Value* address = memory.addressOf(s.reads[0].buffer, s.reads[0].offset);
    // Its operands: for reading, how long to keep the line, and into the data cache.
    ir.CreateIntrinsic(llvm::Intrinsic::prefetch, {ir.getPtrTy()},
                       {address, ir.getInt32(0), ir.getInt32(s.args[0].value()), ir.getInt32(1)});
  }

  llvm::Function& function_;
  const CpuSpec& cpu_;
  std::unordered_map<Expr, llvm::AllocaInst*> registers_;

 public:
  llvm::IRBuilder<> ir;
  ValueEmitter values;
  MemoryEmitter memory;
};

}  // namespace

llvm::Function* declareFunction(llvm::Module& module, const std::string& name, llvm::Type* result,
                                llvm::ArrayRef<llvm::Type*> parameters, const CpuSpec& cpu) {
  auto* type = llvm::FunctionType::get(result, parameters, false);
  llvm::Function* function = llvm::Function::Create(type, llvm::Function::ExternalLinkage, name, module);
  function->setVisibility(llvm::Function::HiddenVisibility);
  function->setDoesNotThrow();
  // Windows walks a stack only through functions that have a table, as for a crash dump or a profile.
  if (cpu.os == Os::Windows) function->setUWTableKind(llvm::UWTableKind::Async);
  function->addFnAttr("tune-cpu", cpu.name);
  function->addFnAttr("prefer-vector-width", std::to_string(cpu.vectorBytes * 8));
  return function;
}

// The body is a function of its own so that each buffer can be a `noalias` parameter.
llvm::Function* emitBody(llvm::Module& module, const Function& function, const CpuSpec& cpu) {
  std::vector<Buffer> buffers = function.buffers;
  std::ranges::copy(sharedBuffersOf(function), std::back_inserter(buffers));
  Exprs scalars = function.scalars;
  scalars.push_back(function.block);
  llvm::Type* index = module.getDataLayout().getIntPtrType(module.getContext());
  std::vector<llvm::Type*> types(buffers.size(), llvm::PointerType::getUnqual(module.getContext()));
  types.resize(buffers.size() + scalars.size(), index);
  llvm::Function* body = declareFunction(module, function.name + ".body",
                                         llvm::Type::getVoidTy(module.getContext()), types, cpu);
  body->setLinkage(llvm::Function::InternalLinkage);
  BodyEmitter emitter(*body, cpu);
  llvm::Argument* argument = body->arg_begin();
  for (const Buffer& buffer : buffers) {
    argument->setName(toIdentifier(buffer->name));
    argument->addAttr(llvm::Attribute::NoAlias);
    emitter.memory.bind(buffer, argument++);
  }
  for (const Expr scalar : scalars) {
    argument->setName(toIdentifier(scalar->name));
    emitter.values.bind(scalar, argument++);
  }
  emitter.values.bind(function.thread, emitter.values.emit(0));
  emitter.emit(function.body);
  emitter.ir.CreateRetVoid();
  return body;
}

void emitFunction(llvm::Module& module, const Function& function, const CpuSpec& cpu) {
  llvm::Function* body = emitBody(module, function, cpu);

  llvm::Type* pointer = llvm::PointerType::getUnqual(module.getContext());
  llvm::Function* entry =
      declareFunction(module, function.name, body->getReturnType(),
                      {pointer, llvm::Type::getInt64Ty(module.getContext()), pointer}, cpu);
  llvm::IRBuilder<> ir(BasicBlock::Create(module.getContext(), "entry", entry));
  ValueEmitter values(ir);
  uint64_t next = 0;
  const auto nextArgument = [&](llvm::Type* type) {
    return ir.CreateLoad(type, ir.CreateConstGEP1_64(ir.getInt64Ty(), entry->getArg(0), next++));
  };

  std::vector<Value*> arguments;
  for (size_t i = 0; i < function.buffers.size(); ++i) arguments.push_back(nextArgument(pointer));
  for (const Expr scalar : function.scalars) values.bind(scalar, nextArgument(ir.getInt64Ty()));
  values.bind(function.block, entry->getArg(1));
  const SharedMemory scratch = sharedMemoryOf(function);
  for (const Buffer& buffer : sharedBuffersOf(function))
    arguments.push_back(ir.CreatePtrAdd(entry->getArg(2), values.emit(scratch.offsets.at(buffer.get()))));
  for (const Expr scalar : function.scalars) arguments.push_back(values.emit(scalar));
  arguments.push_back(entry->getArg(1));
  ir.CreateCall(body, arguments);
  ir.CreateRetVoid();
}

}  // namespace kiln::cpu
