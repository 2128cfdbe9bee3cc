// The table of dot products: what each computes, which processors have it, and how LLVM is told to emit it.
#include "backends/cpu/codegen/dots.h"

#include <fmt/core.h>
#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsX86.h>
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
  Value* asFloats(Value* operand) {
    return ir.CreateBitCast(operand, operand->getType()->getWithNewType(
                                         dot_.left == DType::F16 ? ir.getHalfTy() : ir.getBFloatTy()));
  }

  Value* call(const std::string& intrinsic, llvm::ArrayRef<Value*> args) {
    llvm::SmallVector<llvm::Type*> types;
    for (const Value* arg : args) types.push_back(arg->getType());
    auto* type = llvm::FunctionType::get(total->getType(), types, false);
    return ir.CreateCall(ir.GetInsertBlock()->getModule()->getOrInsertFunction("llvm." + intrinsic, type),
                         args);
  }

  Value* expansion() {
    const int columns = lanes_ / dot_.rows, terms = dot_.depth * dot_.tiles.steps;
    Value* wideLeft = widened(left, dot_.left);
    Value* wideRight = widened(right, dot_.right);
    Value* sum = total;
    for (int term = 0; term < terms; ++term) {
      llvm::SmallVector<int> fromLeft, fromRight;
      for (int lane = 0; lane < lanes_; ++lane) {
        fromLeft.push_back((dot_.rows == 1 ? lane : lane / columns) * terms + term);
        fromRight.push_back((term / dot_.depth * columns + lane % columns) * dot_.depth + term % dot_.depth);
      }
      Value* a = ir.CreateShuffleVector(wideLeft, fromLeft);
      Value* b = ir.CreateShuffleVector(wideRight, fromRight);
      sum = isFloat(dot_.sum) ? ir.CreateFAdd(sum, ir.CreateFMul(a, b))
                              : ir.CreateAdd(sum, asWords(ir.CreateMul(a, b)));
    }
    return sum;
  }

  llvm::IRBuilder<>& ir;
  Value *total, *left = nullptr, *right = nullptr;

 private:
  static int bitsIn(const Value* value) {
    return static_cast<int>(value->getType()->getPrimitiveSizeInBits());
  }
  Value* widened(Value* operand, DType dtype) {
    Value* words = ir.CreateIntCast(operand, operand->getType()->getWithNewBitWidth(bitsOf(dot_.sum)),
                                    !isUnsignedInt(dtype));
    if (!isFloat(dtype)) return words;
    llvm::Type* floats = words->getType()->getWithNewType(ir.getFloatTy());
    if (dtype == DType::BF16) return ir.CreateBitCast(ir.CreateShl(words, 16), floats);
    // Operands are finite. So a half's fields move into a float's, and a product mends the exponent's bias.
    Value* fields = ir.CreateBitCast(ir.CreateAnd(ir.CreateShl(words, 13), 0x8fffffff), floats);
    return ir.CreateFMul(fields, llvm::ConstantFP::get(floats, 0x1p112));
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
  // Hidden from LLVM, and fixed in its place. The register tile leaves nothing to spare, and LLVM would spill
  // to regroup a chain of integer sums into a tree, or to load the next step's operands early.
  auto* type = llvm::FunctionType::get(sum->getType(), {sum->getType()}, false);
  llvm::CallInst* same =
      e.ir.CreateCall(llvm::InlineAsm::get(type, "", "=v,0", /*hasSideEffects=*/true), {sum});
  same->setDoesNotAccessMemory();
  return same;
}

Value* vpdpbusd(DotEmitter& e) {
  return e.call(fmt::format("x86.avx512.vpdpbusd.{}", e.bits()),
                {e.total, e.asWords(e.left), e.asWords(e.right)});
}

Value* vpdpwssd(DotEmitter& e) {
  return e.call(fmt::format("x86.avx512.vpdpwssd.{}", e.bits()),
                {e.total, e.asWords(e.left), e.asWords(e.right)});
}

Value* vdpbf16ps(DotEmitter& e) {
  return e.call("x86.avx512bf16.dpbf16ps.512", {e.total, e.asFloats(e.right), e.asFloats(e.left)});
}

// Every AMX tile has its full size. LLVM removes the casts, assigns the tile registers and configures them.
constexpr int kTileRows = 16, kTileRowBytes = 64;

Value* fromTile(llvm::IRBuilder<>& ir, Value* tile, llvm::Type* vector) {
  return ir.CreateIntrinsic(llvm::Intrinsic::x86_cast_tile_to_vector, {vector}, {tile});
}

Value* toTile(llvm::IRBuilder<>& ir, Value* vector) {
  return ir.CreateIntrinsic(llvm::Intrinsic::x86_cast_vector_to_tile, {vector->getType()}, {vector});
}

template <llvm::Intrinsic::ID kInstruction>
Value* tileProduct(DotEmitter& e) {
  Value* rowBytes = e.ir.getInt16(kTileRowBytes);
  const std::array<Value*, 6> args = {
      e.ir.getInt16(kTileRows), rowBytes, rowBytes, toTile(e.ir, e.total), toTile(e.ir, e.left),
      toTile(e.ir, e.right)};
  return fromTile(e.ir, e.ir.CreateIntrinsic(kInstruction, {}, args), e.total->getType());
}

// It reads the lower half of each operand.
Value* fmlal(DotEmitter& e) {
  const auto whole = [&](Value* half) {
    return e.ir.CreateShuffleVector(e.asFloats(half), llvm::createSequentialMask(0, 4, 4));
  };
  return e.call("aarch64.neon.fmlal.v4f32.v8f16", {e.total, whole(e.right), whole(e.left)});
}

Value* bfmmla(DotEmitter& e) {
  return e.call("aarch64.neon.bfmmla", {e.total, e.asFloats(e.left), e.asFloats(e.right)});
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
// Without VNNI, AVX-512 means Skylake, where the addition after a pmaddwd takes a multiplier's turn.
constexpr Native kPairs[] = {{"avx512vnni", 512, 2, vpdpwssd}, {"avxvnni", 256, 2, vpdpwssd},
                             {"avx512bw", 512, 1, pmaddwd},    {"avx2", 256, 2, pmaddwd},
                             {"sse2", 128, 2, pmaddwd},        {"dsp", 32, 1, smlad}};
constexpr Native kUnsignedQuads[] = {{"avx512vnni", 512, 2, vpdpbusd}, {"avxvnni", 256, 2, vpdpbusd}};
constexpr Native kSignedQuads[] = {{"dotprod", 128, 2, sdot}, {"dsp", 32, 0.5, twoSmlads}};
constexpr Native kByteMatrices[] = {{"i8mm", 128, 2, smmla}};
constexpr Native kHalves[] = {{"fp16fml", 128, 2, fmlal}};
// From the peaks that the cpufp project publishes for Zen 4, Zen 5 and Sapphire Rapids.
constexpr Native kBrainPairs[] = {{"avx512bf16", 512, 2, vdpbf16ps, "znver"},
                                  {"avx512bf16", 512, 0.5, vdpbf16ps}};
constexpr Native kBrainTiles[] = {
    {"amx-bf16", 512, 1.0 / 16, tileProduct<llvm::Intrinsic::x86_tdpbf16ps_internal>}};
constexpr Native kByteTiles[] = {
    {"amx-int8", 512, 1.0 / 16, tileProduct<llvm::Intrinsic::x86_tdpbusd_internal>}};
constexpr DotProduct::Tiles kAmxTiles{.steps = 16, .registers = 8, .loadCycles = 16};  // By Intel's manual.
constexpr Native kBrainMatrices[] = {{"bf16", 128, 2, bfmmla}};

// None saturates, as x86's pmaddubsw would.
constexpr DotProduct kDotProducts[] = {
    // knob, name, left, right, sum, depth, rows, temporaries, natives, tiles
    {0, "f32", DType::F32, DType::F32, DType::F32, 1, 1, 0},
    {1, "i16", DType::I16, DType::I16, DType::I32, 1, 1, 0, kSingles},
    {2, "i16x2", DType::I16, DType::I16, DType::I32, 2, 1, 1, kPairs},
    {3, "i16x2_i8", DType::I16, DType::I8, DType::I32, 2, 1, 1, kPairs},
    {4, "u8x4", DType::U8, DType::I8, DType::I32, 4, 1, 0, kUnsignedQuads},
    {5, "i8x4", DType::I8, DType::I8, DType::I32, 4, 1, 0, kSignedQuads},
    {6, "i8x8x2", DType::I8, DType::I8, DType::I32, 8, 2, 0, kByteMatrices},
    {7, "f16", DType::F16, DType::F16, DType::F32, 1, 1, 0, kHalves},
    {8, "bf16x2", DType::BF16, DType::BF16, DType::F32, 2, 1, 0, kBrainPairs},
    {9, "bf16x4x2", DType::BF16, DType::BF16, DType::F32, 4, 2, 0, kBrainMatrices},
    {10, "amx", DType::BF16, DType::BF16, DType::F32, 2, kTileRows, 0, kBrainTiles, kAmxTiles},
    {11, "amx_u8", DType::U8, DType::I8, DType::I32, 4, kTileRows, 0, kByteTiles, kAmxTiles},
};

bool isConsistent(const DotProduct& dot) {
  const auto fillsItsRegisters = [&](const Native& native) {
    const int lanes = native.vectorBits / bitsOf(dot.sum);
    const int stepsOrColumns = dot.takesTiles() ? dot.tiles.steps : lanes / dot.rows;
    return lanes % dot.rows == 0 && stepsOrColumns * dot.depth * bitsOf(dot.left) <= native.vectorBits &&
           native.perCycle > 0;
  };
  return std::ranges::count(kDotProducts, dot.knob, &DotProduct::knob) == 1 &&
         isFloat(dot.left) == isFloat(dot.sum) && bitsOf(dot.right) <= bitsOf(dot.left) &&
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

Value* emitTileLoad(llvm::IRBuilder<>& ir, const DotProduct& dot, const CpuSpec& cpu, llvm::Type* row,
                    int rows, Value* address, Value* stride) {
  Value* bytes = ir.CreateMul(stride, ir.getInt64(row->getScalarSizeInBits() / 8));
  if (dot.nativeOn(cpu) != nullptr) {
    Value* tile = ir.CreateIntrinsic(llvm::Intrinsic::x86_tileloadd64_internal, {},
                                     {ir.getInt16(kTileRows), ir.getInt16(kTileRowBytes), address, bytes});
    const unsigned lanes = llvm::cast<llvm::FixedVectorType>(row)->getNumElements();
    return fromTile(ir, tile, llvm::FixedVectorType::get(row->getScalarType(), lanes * rows));
  }
  llvm::SmallVector<Value*> loaded;
  for (int i = 0; i < rows; ++i) {
    loaded.push_back(ir.CreateAlignedLoad(row, ir.CreatePtrAdd(address, ir.CreateMul(bytes, ir.getInt64(i))),
                                          llvm::Align(1)));
  }
  return llvm::concatenateVectors(ir, loaded);
}

void emitTileStore(llvm::IRBuilder<>& ir, const DotProduct& dot, const CpuSpec& cpu, Value* sums,
                   Value* address) {
  if (dot.nativeOn(cpu) == nullptr) {
    ir.CreateAlignedStore(sums, address, llvm::Align(1));
    return;
  }
  ir.CreateIntrinsic(llvm::Intrinsic::x86_tilestored64_internal, {},
                     {ir.getInt16(kTileRows), ir.getInt16(kTileRowBytes), address, ir.getInt64(kTileRowBytes),
                      toTile(ir, sums)});
}

}  // namespace kiln::cpu
