#include "backends/cpu/codegen/dots.h"

#include <fmt/core.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/Module.h>

namespace kiln::cpu {
namespace {

using llvm::Value;

int bitsIn(const Value* value) { return static_cast<int>(value->getType()->getPrimitiveSizeInBits()); }

class DotEmitter {
 public:
  DotEmitter(llvm::IRBuilder<>& ir, const DotProduct& dot, Value* total, Value* left, Value* right)
      : ir_(ir), dot_(dot), total_(total), lanes_(bitsIn(total) / 32) {
    const int laneBits = dot.depth * bitsOf(dot.left);
    if (bitsIn(left) == laneBits)
      left = ir.CreateVectorSplat(lanes_, ir.CreateBitCast(left, ir.getIntNTy(laneBits)));
    left_ = ir.CreateBitCast(left, elements(bitsOf(dot.left)));
    right_ = ir.CreateSExt(ir.CreateBitCast(right, elements(bitsOf(dot.right))), left_->getType());
  }

  Value* emit(const CpuSpec& cpu) {
    const int bits = bitsIn(total_);
    if (dot_.depth == 2 && cpu.isX86() && (bits != 256 || cpu.has("avx2"))) {
      const char* name = bits == 128   ? "x86.sse2.pmadd.wd"
                         : bits == 256 ? "x86.avx2.pmadd.wd"
                                       : "x86.avx512.pmaddw.d.512";
      return opaque(ir_.CreateAdd(total_, call(name, {left_, right_})));
    }
    if (dot_.left == DType::U8 && (cpu.has("avx512vnni") || (cpu.has("avxvnni") && bits < 512)))
      return call(fmt::format("x86.avx512.vpdpbusd.{}", bits), {total_, asWords(left_), asWords(right_)});
    if (dot_.left == DType::I8 && cpu.has("dotprod"))
      return call("aarch64.neon.sdot.v4i32.v16i8", {total_, right_, left_});
    if (dot_.depth == 2 && cpu.has("dsp"))
      return call("arm.smlad", {asWords(left_), asWords(right_), total_});
    return dot_.left == DType::I8 && cpu.has("dsp") ? twoSmlads() : portable();
  }

 private:
  llvm::Type* elements(int bits) {
    return llvm::FixedVectorType::get(ir_.getIntNTy(bits), lanes_ * dot_.depth);
  }
  Value* asWords(Value* operand) { return ir_.CreateBitCast(operand, total_->getType()); }

  Value* call(const std::string& intrinsic, llvm::ArrayRef<Value*> args) {
    llvm::SmallVector<llvm::Type*> types;
    for (const Value* arg : args) types.push_back(arg->getType());
    auto* type = llvm::FunctionType::get(total_->getType(), types, false);
    return ir_.CreateCall(ir_.GetInsertBlock()->getModule()->getOrInsertFunction("llvm." + intrinsic, type),
                          args);
  }

  // LLVM would regroup a chain of integer sums into a tree, which needs more registers than there are.
  Value* opaque(Value* vector) {
    auto* type = llvm::FunctionType::get(vector->getType(), {vector->getType()}, false);
    llvm::CallInst* same = ir_.CreateCall(llvm::InlineAsm::get(type, "", "=v,0", false), {vector});
    same->setDoesNotAccessMemory();
    return same;
  }

  // SXTB16 widens bytes 0 and 2 of a word, and after a rotation that costs nothing, bytes 1 and 3.
  Value* twoSmlads() {
    Value* total = total_;
    for (const int rotation : {0, 8}) {
      const auto widened = [&](Value* bytes) {
        Value* word = asWords(bytes);
        return call("arm.sxtb16", {ir_.CreateIntrinsic(llvm::Intrinsic::fshr, {word->getType()},
                                                       {word, word, ir_.getInt32(rotation)})});
      };
      total = call("arm.smlad", {widened(left_), widened(right_), total});
    }
    return total;
  }

  Value* portable() {
    Value* products = ir_.CreateMul(ir_.CreateIntCast(left_, elements(32), isSignedInt(dot_.left)),
                                    ir_.CreateSExt(right_, elements(32)));
    Value* total = total_;
    for (int part = 0; part < dot_.depth; ++part) {
      llvm::SmallVector<int> sources;
      for (int lane = 0; lane < lanes_; ++lane) sources.push_back(lane * dot_.depth + part);
      total = ir_.CreateAdd(total, asWords(ir_.CreateShuffleVector(products, sources)));
    }
    return total;
  }

  llvm::IRBuilder<>& ir_;
  const DotProduct& dot_;
  Value* total_;
  int lanes_;
  Value* left_ = nullptr;
  Value* right_ = nullptr;
};

}  // namespace

Value* emitDotProduct(llvm::IRBuilder<>& ir, const DotProduct& dot, const CpuSpec& cpu, Value* total,
                      Value* left, Value* right) {
  return DotEmitter(ir, dot, total, left, right).emit(cpu);
}

}  // namespace kiln::cpu
