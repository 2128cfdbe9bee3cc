#include "backends/cpu/codegen/memory.h"

#include <llvm/IR/Module.h>

namespace kiln::cpu {
namespace {

using llvm::Value;

// One lane of `e`, as scalar arithmetic as far as that goes.
Expr laneOf(Expr e, int lane) {
  if (e->lanes == 1 || e->args.empty() || e->op == Op::Pack || e->op == Op::Rotate) return extract(e, lane);
  const auto isIndexOrBool = [](Expr x) { return x->dtype == DType::Index || x->dtype == DType::Bool; };
  if (e->op == Op::Cast || e->op == Op::Bitcast || !isIndexOrBool(e) || !isIndexOrBool(e->args[0]))
    return extract(e, lane);
  Exprs args;
  for (const Expr arg : e->args) args.push_back(laneOf(arg, lane));
  return withArgs(e, args);
}

// The n of a test that comes to lane <= n, if that is a constant.
std::optional<int64_t> lastLaneOf(Expr test) {
  if (test->op != Op::Le || test->args[0]->dtype != DType::Index) return std::nullopt;
  return (test->args[1] - test->args[0] + laneIndex(test->lanes)).asInt();
}

struct Mask {
  Expr uniform = true;
  Expr varying = true;
  int prefix;  ///< The lanes from here on are off.

  explicit Mask(const Access& access) : prefix(access.lanes) { add(access.mask); }

  void add(Expr term) {
    if (term->lanes == 1) {
      uniform = uniform && term;
    } else if (term->op == Op::And) {
      add(term->args[0]);
      add(term->args[1]);
    } else if (const int64_t last = lastLaneOf(term).value_or(-1); last >= 0) {
      prefix = static_cast<int>(std::min<int64_t>(prefix, last + 1));
    } else {
      varying = varying && term;
    }
  }
};

llvm::Align alignmentOf(const Access& access) { return llvm::Align(bytesOf(access.buffer->dtype)); }

}  // namespace

llvm::AllocaInst* MemoryEmitter::reserve(llvm::Type* type, int64_t count) {
  llvm::BasicBlock& entry = ir_.GetInsertBlock()->getParent()->getEntryBlock();
  return llvm::IRBuilder<>(&entry, entry.begin())
      .CreateAlloca(count == 1 ? type : llvm::ArrayType::get(type, count));
}

llvm::Type* MemoryEmitter::storedType(const Buffer& buffer, int lanes) const {
  return values_.typeOf(buffer->dtype == DType::Bool ? DType::U8 : buffer->dtype, lanes);
}

Value* MemoryEmitter::addressOf(const Buffer& buffer, Expr offset) {
  // One step for each term, oldest variable first, so that an inner loop only moves a hoisted pointer.
  const bool isSum = offset->op == Op::Add;
  Value* base = isSum ? addressOf(buffer, offset->args[0]) : addresses_.at(buffer.get());
  return ir_.CreateGEP(storedType(buffer, 1), base, values_.emit(isSum ? offset->args[1] : offset));
}

Value* MemoryEmitter::addressIf(Expr condition, const Buffer& buffer, Expr offset, bool writes) {
  Value* address = addressOf(buffer, offset);
  if (condition == true) return address;
  llvm::Type* bytes = llvm::ArrayType::get(ir_.getInt8Ty(), longestVectorBytes_);
  if (writes) {
    if (sink_ == nullptr) sink_ = reserve(ir_.getInt64Ty(), longestVectorBytes_ / 8);
    return ir_.CreateSelect(values_.emit(condition), address, sink_);
  }
  llvm::Module& module = *ir_.GetInsertBlock()->getModule();
  llvm::GlobalVariable* zeros = module.getNamedGlobal("zeros");
  if (zeros == nullptr) {
    zeros = new llvm::GlobalVariable(module, bytes, true, llvm::GlobalValue::PrivateLinkage,
                                     llvm::Constant::getNullValue(bytes), "zeros");
    zeros->setAlignment(llvm::Align(64));
  }
  return ir_.CreateSelect(values_.emit(condition), address, zeros);
}

// Cut short, or extended with zeros.
Value* MemoryEmitter::resized(Value* vector, int lanes) {
  const int present =
      static_cast<int>(llvm::cast<llvm::FixedVectorType>(vector->getType())->getNumElements());
  if (present == lanes) return vector;
  llvm::SmallVector<int> sources;
  for (int lane = 0; lane < lanes; ++lane) sources.push_back(std::min(lane, present));
  return ir_.CreateShuffleVector(vector, llvm::Constant::getNullValue(vector->getType()), sources);
}

Value* MemoryEmitter::load(const Access& from) {
  Value* stored = loadStored(from);
  return from.buffer->dtype == DType::Bool ? ir_.CreateIsNotNull(stored) : stored;
}

Value* MemoryEmitter::loadStored(const Access& from) {
  llvm::Type* element = storedType(from.buffer, 1);
  llvm::Type* type = storedType(from.buffer, from.lanes);
  if (!from.isContiguous()) {
    Value* vector = llvm::Constant::getNullValue(type);
    for (int lane = 0; lane < from.lanes; ++lane) {
      Value* address = addressIf(laneOf(from.mask, lane), from.buffer, laneOf(from.offset, lane), false);
      vector =
          ir_.CreateInsertElement(vector, ir_.CreateAlignedLoad(element, address, alignmentOf(from)), lane);
    }
    return vector;
  }
  const Mask mask(from);
  if (mask.varying != true) {
    Value* address = addressOf(from.buffer, from.offset);
    return ir_.CreateMaskedLoad(type, address, alignmentOf(from), values_.emit(from.mask),
                                llvm::Constant::getNullValue(type));
  }
  Value* address = addressIf(mask.uniform, from.buffer, from.offset, false);
  if (from.lanes == 1) return ir_.CreateAlignedLoad(type, address, alignmentOf(from));
  return resized(
      ir_.CreateAlignedLoad(llvm::FixedVectorType::get(element, mask.prefix), address, alignmentOf(from)),
      from.lanes);
}

void MemoryEmitter::store(const Access& to, Expr value) {
  Value* stored = values_.emit(value, to.lanes);
  if (to.buffer->dtype == DType::Bool) stored = ir_.CreateZExt(stored, storedType(to.buffer, to.lanes));
  if (!to.isContiguous()) {
    for (int lane = 0; lane < to.lanes; ++lane) {
      const Expr enabled = laneOf(to.mask, lane);
      if (enabled == false) continue;
      Value* address = addressIf(enabled, to.buffer, laneOf(to.offset, lane), true);
      ir_.CreateAlignedStore(ir_.CreateExtractElement(stored, lane), address, alignmentOf(to));
    }
    return;
  }
  const Mask mask(to);
  if (mask.varying != true) {
    Value* address = addressOf(to.buffer, to.offset);
    ir_.CreateMaskedStore(stored, address, alignmentOf(to), values_.emit(to.mask));
    return;
  }
  Value* address = addressIf(mask.uniform, to.buffer, to.offset, true);
  ir_.CreateAlignedStore(to.lanes == 1 ? stored : resized(stored, mask.prefix), address, alignmentOf(to));
}

}  // namespace kiln::cpu
