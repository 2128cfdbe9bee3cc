// The table of dot products: what each computes, which processors have it, and how LLVM is told to emit it.
#include "backends/cpu/codegen/dots.h"

#include <fmt/core.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/Module.h>

#include <algorithm>

#include "lib/support/error.h"

namespace kiln::cpu {

using llvm::Value;

/// The operands of one dot product, with the right one widened to the left one's type.
class DotEmitter {
 public:
  DotEmitter(llvm::IRBuilder<>& ir, const DotProduct& dot, Value* total, Value* left, Value* right)
      : ir(ir), total(total), dot_(dot), lanes_(bitsIn(total) / bitsOf(dot.sum)) {
    const int rowBits = dot.depth * bitsOf(dot.left);
    if (bitsIn(left) == rowBits)
      left = ir.CreateVectorSplat(lanes_, ir.CreateBitCast(left, ir.getIntNTy(rowBits)));
    this->left = asElements(left, dot.left);
    right = asElements(right, dot.right);
    this->right = ir.CreateSExt(right, right->getType()->getWithNewBitWidth(bitsOf(dot.left)));
  }

  int bits() const { return bitsIn(total); }
  Value* asWords(Value* operand) { return ir.CreateBitCast(operand, total->getType()); }

  Value* call(const std::string& intrinsic, llvm::ArrayRef<Value*> args) {
    llvm::SmallVector<llvm::Type*> types;
    for (const Value* arg : args) types.push_back(arg->getType());
    auto* type = llvm::FunctionType::get(total->getType(), types, false);
    return ir.CreateCall(ir.GetInsertBlock()->getModule()->getOrInsertFunction("llvm." + intrinsic, type),
                         args);
  }

  Value* expansion() {
    const int columns = lanes_ / dot_.rows;
    const auto widened = [&](Value* operand, bool isSigned) {
      return ir.CreateIntCast(operand, operand->getType()->getWithNewBitWidth(bitsOf(dot_.sum)), isSigned);
    };
    Value* wideLeft = widened(left, isSignedInt(dot_.left));
    Value* wideRight = widened(right, true);
    Value* sum = total;
    for (int term = 0; term < dot_.depth; ++term) {
      llvm::SmallVector<int> fromLeft, fromRight;
      for (int lane = 0; lane < lanes_; ++lane) {
        fromLeft.push_back((dot_.rows == 1 ? lane : lane / columns) * dot_.depth + term);
        fromRight.push_back(lane % columns * dot_.depth + term);
      }
      sum = ir.CreateAdd(sum, asWords(ir.CreateMul(ir.CreateShuffleVector(wideLeft, fromLeft),
                                                   ir.CreateShuffleVector(wideRight, fromRight))));
    }
    return sum;
  }

  llvm::IRBuilder<>& ir;
  Value *total, *left = nullptr, *right = nullptr;

 private:
  static int bitsIn(const Value* value) {
    return static_cast<int>(value->getType()->getPrimitiveSizeInBits());
  }
  Value* asElements(Value* operand, DType dtype) {
    return ir.CreateBitCast(
        operand, llvm::FixedVectorType::get(ir.getIntNTy(bitsOf(dtype)), bitsIn(operand) / bitsOf(dtype)));
  }

  const DotProduct& dot_;
  int lanes_;
};

namespace {

Value* pmaddwd(DotEmitter& e) {
  const char* name = e.bits() == 128   ? "x86.sse2.pmadd.wd"
                     : e.bits() == 256 ? "x86.avx2.pmadd.wd"
                                       : "x86.avx512.pmaddw.d.512";
  Value* sum = e.ir.CreateAdd(e.total, e.call(name, {e.left, e.right}));
  // Hidden from LLVM, which would regroup a chain of integer sums into a tree that needs more registers.
  auto* type = llvm::FunctionType::get(sum->getType(), {sum->getType()}, false);
  llvm::CallInst* same = e.ir.CreateCall(llvm::InlineAsm::get(type, "", "=v,0", false), {sum});
  same->setDoesNotAccessMemory();
  return same;
}

Value* vpdpbusd(DotEmitter& e) {
  return e.call(fmt::format("x86.avx512.vpdpbusd.{}", e.bits()),
                {e.total, e.asWords(e.left), e.asWords(e.right)});
}

// LLVM finds it in the expansion.
Value* smlal(DotEmitter& e) { return e.expansion(); }
Value* sdot(DotEmitter& e) { return e.call("aarch64.neon.sdot.v4i32.v16i8", {e.total, e.right, e.left}); }
Value* smmla(DotEmitter& e) { return e.call("aarch64.neon.smmla.v4i32.v16i8", {e.total, e.left, e.right}); }
Value* smlad(DotEmitter& e) { return e.call("arm.smlad", {e.asWords(e.left), e.asWords(e.right), e.total}); }

// SXTB16 widens bytes 0 and 2 of a word, and after a rotation that costs nothing, bytes 1 and 3.
Value* twoSmlads(DotEmitter& e) {
  Value* total = e.total;
  for (const int rotation : {0, 8}) {
    const auto widened = [&](Value* bytes) {
      Value* word = e.asWords(bytes);
      return e.call("arm.sxtb16", {e.ir.CreateIntrinsic(llvm::Intrinsic::fshr, {word->getType()},
                                                        {word, word, e.ir.getInt32(rotation)})});
    };
    total = e.call("arm.smlad", {widened(e.left), widened(e.right), total});
  }
  return total;
}

// Rates are those of a core with two vector multipliers, and of the Cortex-M7 with its one.
using Native = DotProduct::Native;
constexpr Native kSingles[] = {{"neon", 128, 2, smlal}};
constexpr Native kPairs[] = {{"avx512bw", 512, 2, pmaddwd},
                             {"avx2", 256, 2, pmaddwd},
                             {"sse2", 128, 2, pmaddwd},
                             {"dsp", 32, 1, smlad}};
constexpr Native kUnsignedQuads[] = {{"avx512vnni", 512, 2, vpdpbusd}, {"avxvnni", 256, 2, vpdpbusd}};
constexpr Native kSignedQuads[] = {{"dotprod", 128, 2, sdot}, {"dsp", 32, 0.5, twoSmlads}};
constexpr Native kByteMatrices[] = {{"i8mm", 128, 2, smmla}};

// Tuning records hold places in this table, so new rows go last. None saturates, as x86's pmaddubsw would.
constexpr DotProduct kDotProducts[] = {
    // name, left, right, sum, depth, rows, temporaries
    {"f32", DType::F32, DType::F32, DType::F32, 1, 1, 0},
    {"i16", DType::I16, DType::I16, DType::I32, 1, 1, 0, kSingles},
    {"i16x2", DType::I16, DType::I16, DType::I32, 2, 1, 1, kPairs},
    {"i16x2_i8", DType::I16, DType::I8, DType::I32, 2, 1, 1, kPairs},
    {"u8x4", DType::U8, DType::I8, DType::I32, 4, 1, 0, kUnsignedQuads},
    {"i8x4", DType::I8, DType::I8, DType::I32, 4, 1, 0, kSignedQuads},
    {"i8x8x2", DType::I8, DType::I8, DType::I32, 8, 2, 0, kByteMatrices},
};

bool isConsistent(const DotProduct& dot) {
  const auto fillsItsRegisters = [&](const Native& native) {
    const int lanes = native.vectorBits / bitsOf(dot.sum);
    return lanes % dot.rows == 0 && lanes / dot.rows * dot.depth * bitsOf(dot.left) <= native.vectorBits &&
           native.perCycle > 0;
  };
  return isFloat(dot.left) == isFloat(dot.sum) && bitsOf(dot.right) <= bitsOf(dot.left) &&
         std::ranges::all_of(dot.natives, fillsItsRegisters);
}

}  // namespace

std::span<const DotProduct> dotProducts() {
  static const bool consistent = std::ranges::all_of(kDotProducts, isConsistent);
  KILN_CHECK(consistent);
  return kDotProducts;
}

Value* emitDotProduct(llvm::IRBuilder<>& ir, const DotProduct& dot, const CpuSpec& cpu, Value* total,
                      Value* left, Value* right) {
  DotEmitter emitter(ir, dot, total, left, right);
  return dot.nativeOn(cpu) != nullptr ? dot.nativeOn(cpu)->emit(emitter) : emitter.expansion();
}

}  // namespace kiln::cpu
