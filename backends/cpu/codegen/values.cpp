#include "backends/cpu/codegen/values.h"

#include <llvm/IR/Module.h>

#include "lib/support/error.h"

namespace kiln::cpu {

using llvm::Value;
namespace intrinsic = llvm::Intrinsic;

// Stands for any larger number in a 32-bit Index. It lies outside every tensor, and can be added to.
constexpr int64_t kFarIndex = (1 << 30) - 1;

int ValueEmitter::indexBits() const {
  return static_cast<int>(ir_.GetInsertBlock()->getModule()->getDataLayout().getPointerSizeInBits());
}

llvm::Type* ValueEmitter::typeOf(DType dtype, int lanes) const {
  llvm::Type* scalar = ir_.getIntNTy(dtype == DType::Bool    ? 1
                                     : dtype == DType::Index ? indexBits()
                                                             : bitsOf(dtype));
  if (dtype == DType::F32) scalar = ir_.getFloatTy();
  if (dtype == DType::F64) scalar = ir_.getDoubleTy();
  return lanes == 1 ? scalar : llvm::FixedVectorType::get(scalar, lanes);
}

void ValueEmitter::bind(Expr var, Value* value) {
  values_[var] = value;
  emitted_.push_back(var);
}

void ValueEmitter::scoped(const std::function<void()>& body) {
  const size_t outer = emitted_.size();
  body();
  for (; emitted_.size() > outer; emitted_.pop_back()) values_.erase(emitted_.back());
}

Value* ValueEmitter::emit(Expr e) {
  if (const auto found = values_.find(e); found != values_.end()) return found->second;
  Value* value = build(e);
  bind(e, value);
  return value;
}

Value* ValueEmitter::emit(Expr e, int lanes) {
  return e->lanes == lanes ? emit(e) : ir_.CreateVectorSplat(lanes, emit(e));
}

llvm::Constant* ValueEmitter::laneNumbers(DType dtype, int lanes) const {
  llvm::SmallVector<llvm::Constant*> numbers;
  for (int lane = 0; lane < lanes; ++lane) numbers.push_back(llvm::ConstantInt::get(typeOf(dtype, 1), lane));
  return llvm::ConstantVector::get(numbers);
}

Value* ValueEmitter::build(Expr e) {
  llvm::Type* type = typeOf(e->dtype, e->lanes);
  switch (e->op) {
    case Op::Const:
      if (isFloat(e->dtype)) return llvm::ConstantFP::get(type, e->floatValue);
      if (e->dtype == DType::Index && indexBits() < 64)
        return llvm::ConstantInt::get(type, std::clamp(e->intValue, -kFarIndex, kFarIndex), true);
      return llvm::ConstantInt::get(type, e->intValue, isSignedInt(e->dtype));
    case Op::Var: bug("'{}' has no value", e->name);
    case Op::Lane: return laneNumbers(DType::Index, e->lanes);
    case Op::Cast: return buildCast(e);
    case Op::Bitcast:
      if (e->dtype == DType::Bool || e->args[0]->dtype == DType::Bool) return buildCast(e);
      return ir_.CreateBitCast(emit(e->args[0]), type);
    case Op::Extract: return ir_.CreateExtractElement(emit(e->args[0]), e->intValue);
    case Op::Rotate: {
      llvm::SmallVector<int> sources;
      for (int lane = 0; lane < e->lanes; ++lane)
        sources.push_back(static_cast<int>((lane + e->intValue) % e->lanes));
      return ir_.CreateShuffleVector(emit(e->args[0]), sources);
    }
    case Op::Pack: {
      if (Value* shuffled = buildShuffle(e)) return shuffled;
      Value* vector = llvm::PoisonValue::get(type);
      for (int lane = 0; lane < e->lanes; ++lane)
        vector = ir_.CreateInsertElement(vector, emit(e->args[lane]), lane);
      return vector;
    }
    case Op::Select: {
      Value* condition = emit(e->args[0]);
      Value* ifTrue = emit(e->args[1], e->lanes);
      return ir_.CreateSelect(condition, ifTrue, emit(e->args[2], e->lanes));
    }
    default: break;
  }
  const DType dtype = e->args[0]->dtype;
  if (dtype == DType::Index && (e->op == Op::Div || e->op == Op::Mod)) return buildIndexDivision(e);
  if (Value* test = dtype == DType::Index && e->op == Op::Le ? buildLaneTest(e) : nullptr) return test;
  llvm::SmallVector<Value*> args;
  for (const Expr arg : e->args) args.push_back(emit(arg, e->lanes));
  return isFloat(dtype) ? buildFloatOp(e->op, args) : buildIntegerOp(e->op, dtype, args);
}

// Null unless each lane comes from one of two vectors of one length.
Value* ValueEmitter::buildShuffle(Expr e) {
  Exprs sources;
  llvm::SmallVector<int> lanes;
  for (const Expr lane : e->args) {
    if (lane->op != Op::Extract) return nullptr;
    if (std::ranges::count(sources, lane->args[0]) == 0) sources.push_back(lane->args[0]);
    if (sources.size() > 2 || sources.back()->lanes != sources[0]->lanes) return nullptr;
    lanes.push_back(static_cast<int>(lane->intValue) + (lane->args[0] == sources[0] ? 0 : sources[0]->lanes));
  }
  return ir_.CreateShuffleVector(emit(sources[0]), emit(sources.back()), lanes);
}

Value* ValueEmitter::buildCast(Expr e) {
  const DType from = e->args[0]->dtype;
  const bool narrows = e->dtype == DType::Index && indexBits() < 64 && bitsOf(from) >= 32;
  Value* x = emit(narrows ? clamp(e->args[0], isUnsignedInt(from) ? 0 : -kFarIndex, kFarIndex) : e->args[0]);
  llvm::Type* type = typeOf(e->dtype, e->lanes);
  llvm::Type* half = type->getWithNewType(ir_.getHalfTy());
  if (from == DType::F16) return ir_.CreateFPExt(ir_.CreateBitCast(x, half), type);
  if (e->dtype == DType::F16) return ir_.CreateBitCast(ir_.CreateFPTrunc(x, half), type);
  if (e->dtype == DType::Bool) return emit(!eq(e->args[0], 0));
  const auto opcode = llvm::CastInst::getCastOpcode(x, isSignedInt(from), type, isSignedInt(e->dtype));
  Value* result = ir_.CreateCast(opcode, x, type);
  // Out of range, this conversion gives poison, which must not spread through a later `select`.
  return isFloat(from) && !isFloat(e->dtype) ? ir_.CreateFreeze(result) : result;
}

Value* ValueEmitter::buildIndexDivision(Expr e) {
  // An empty tensor's dim can be a divisor where the result is never used.
  const Expr x = e->args[0];
  const Expr d = max(e->args[1], 1);
  Value* numerator = emit(x, e->lanes);
  Value* divisor = emit(d, e->lanes);
  if (x->range.min >= 0) {
    const auto opcode = e->op == Op::Div ? llvm::Instruction::UDiv : llvm::Instruction::URem;
    if (std::max(x->range.max, d->range.max) > UINT32_MAX) return ir_.CreateBinOp(opcode, numerator, divisor);
    llvm::Type* narrow = typeOf(DType::U32, e->lanes);
    return ir_.CreateZExt(
        ir_.CreateBinOp(opcode, ir_.CreateTrunc(numerator, narrow), ir_.CreateTrunc(divisor, narrow)),
        numerator->getType());
  }
  // floor(x / d) = ~(~x / d) for a negative x.
  Value* sign = ir_.CreateAShr(numerator, indexBits() - 1);
  Value* quotient = ir_.CreateXor(ir_.CreateUDiv(ir_.CreateXor(numerator, sign), divisor), sign);
  return e->op == Op::Div ? quotient : ir_.CreateSub(numerator, ir_.CreateMul(quotient, divisor));
}

// lane + a <= b, the usual mask of a loop's tail, needs only 32-bit lanes.
Value* ValueEmitter::buildLaneTest(Expr e) {
  if (e->lanes == 1) return nullptr;
  const Expr room = e->args[1] - e->args[0] + laneIndex(e->lanes);
  if (room->lanes > 1) return nullptr;
  return ir_.CreateICmpSLE(laneNumbers(DType::I32, e->lanes),
                           emit(cast(DType::I32, clamp(room, -1, e->lanes)), e->lanes));
}

Value* ValueEmitter::buildFloatOp(Op op, llvm::ArrayRef<Value*> args) {
  Value* a = args.front();
  Value* b = args.back();
  switch (op) {
    case Op::Add: return ir_.CreateFAdd(a, b);
    case Op::Sub: return ir_.CreateFSub(a, b);
    case Op::Mul: return ir_.CreateFMul(a, b);
    case Op::Div: return ir_.CreateFDiv(a, b);
    case Op::Neg: return ir_.CreateFNeg(a);
    case Op::Min: return ir_.CreateSelect(ir_.CreateFCmpOLT(a, b), a, b);
    case Op::Max: return ir_.CreateSelect(ir_.CreateFCmpOGT(a, b), a, b);
    case Op::Eq: return ir_.CreateFCmpOEQ(a, b);
    case Op::Lt: return ir_.CreateFCmpOLT(a, b);
    case Op::Le: return ir_.CreateFCmpOLE(a, b);
    case Op::Fma: return ir_.CreateIntrinsic(intrinsic::fmuladd, {a->getType()}, args);
    case Op::Abs: return ir_.CreateUnaryIntrinsic(intrinsic::fabs, a);
    case Op::Sqrt: return ir_.CreateUnaryIntrinsic(intrinsic::sqrt, a);
    case Op::Floor: return ir_.CreateUnaryIntrinsic(intrinsic::floor, a);
    case Op::Ceil: return ir_.CreateUnaryIntrinsic(intrinsic::ceil, a);
    case Op::Round: return ir_.CreateUnaryIntrinsic(intrinsic::roundeven, a);
    default: bug("the CPU backend cannot emit {} of floats", nameOf(op));
  }
}

Value* ValueEmitter::buildIntegerOp(Op op, DType dtype, llvm::ArrayRef<Value*> args) {
  Value* a = args.front();
  Value* b = args.back();
  const bool isSigned = isSignedInt(dtype);
  const bool neverWraps = dtype == DType::Index;
  switch (op) {
    case Op::Add: return ir_.CreateAdd(a, b, "", false, neverWraps);
    case Op::Sub: return ir_.CreateSub(a, b);
    case Op::Mul: return ir_.CreateMul(a, b, "", false, neverWraps);
    case Op::Fma: return ir_.CreateAdd(ir_.CreateMul(a, args[1]), b);
    case Op::Div: return isSigned ? ir_.CreateSDiv(a, b) : ir_.CreateUDiv(a, b);
    case Op::Mod: return isSigned ? ir_.CreateSRem(a, b) : ir_.CreateURem(a, b);
    case Op::Neg: return ir_.CreateNeg(a);
    case Op::Abs: return ir_.CreateBinaryIntrinsic(intrinsic::abs, a, ir_.getFalse());
    case Op::Min: return ir_.CreateBinaryIntrinsic(isSigned ? intrinsic::smin : intrinsic::umin, a, b);
    case Op::Max: return ir_.CreateBinaryIntrinsic(isSigned ? intrinsic::smax : intrinsic::umax, a, b);
    case Op::Eq: return ir_.CreateICmpEQ(a, b);
    case Op::Lt: return isSigned ? ir_.CreateICmpSLT(a, b) : ir_.CreateICmpULT(a, b);
    case Op::Le: return isSigned ? ir_.CreateICmpSLE(a, b) : ir_.CreateICmpULE(a, b);
    case Op::Not: return ir_.CreateNot(a);
    case Op::And: return ir_.CreateAnd(a, b);
    case Op::Or: return ir_.CreateOr(a, b);
    case Op::Xor: return ir_.CreateXor(a, b);
    case Op::Shl: return ir_.CreateShl(a, b);
    case Op::Shr: return isSigned ? ir_.CreateAShr(a, b) : ir_.CreateLShr(a, b);
    default: bug("the CPU backend cannot emit {} of integers", nameOf(op));
  }
}

}  // namespace kiln::cpu
