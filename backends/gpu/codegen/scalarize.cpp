#include "backends/gpu/codegen/scalarize.h"

#include <algorithm>
#include <numeric>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/words.h"
#include "lib/ir/loop_builder.h"
#include "lib/support/error.h"

namespace kiln::gpu {
namespace {

int elementsPerWord(DType dtype) { return bytesOf(wordType(dtype)) / bytesOf(dtype); }

class Scalarizer {
 public:
  explicit Scalarizer(Device device) : device_(device) {}

  Block rewrite(const Block& block) {
    return code_.collect([&] {
      for (const Stmt& statement : block) statement.match([&](const auto& kind) { rewrite(kind); });
    });
  }

 private:
  Expr lane(Expr e, int i) {
    if (e->lanes == 1) i = 0;
    if (e->op == Op::Lane) return i;
    if (e->args.empty() && e->lanes == 1) return e;
    Exprs& known = lanes_.try_emplace(e, e->lanes).first->second;
    if (!known[i].defined()) known[i] = computeLane(e, i);
    return known[i];
  }

  Expr computeLane(Expr e, int i) {
    const int immediate = static_cast<int>(e->intValue);
    switch (e->op) {
      case Op::Var: return makeVar(e->name, e->dtype, 1, e->range);
      case Op::Pack: return lane(e->args[i], 0);
      case Op::Extract: return lane(e->args[0], immediate);
      case Op::Rotate: return lane(e->args[0], ((i + immediate) % e->lanes + e->lanes) % e->lanes);
      default: break;
    }
    Exprs args;
    for (const Expr arg : e->args) args.push_back(lane(arg, i));
    return asLoaded(withArgs(e, std::move(args)));
  }

  /// A word that is put together from the elements of a loaded one is that one.
  Expr asLoaded(Expr e) const {
    const auto found = loadedWords_.find(e);
    return found == loadedWords_.end() ? e : found->second;
  }

  Expr wordOf(const Exprs& elements) {
    const auto isRounded = [](Expr e) { return e->op == Op::Cast && isNarrowFloat(e->dtype); };
    if (device_ != Device::Cuda || elements.size() != 2 || !std::ranges::all_of(elements, isRounded))
      return asLoaded(packWord(elements));
    const auto packed = [&](Expr low, Expr high) {
      return callIntrinsic(code_, "pack_" + std::string(nameOf(elements[0]->dtype)), DType::U32, 1,
                           {low, high});
    };
    const Expr low = elements[0]->args[0], high = elements[1]->args[0];
    // Padding then takes one instruction for both.
    const auto isPadded = [&](Expr e) {
      return e->op == Op::Select && e == select(low->args[0], e->args[1], 0);
    };
    return isPadded(low) && isPadded(high) ? select(low->args[0], packed(low->args[1], high->args[1]), 0)
                                           : packed(low, high);
  }

  Exprs allLanes(const Exprs& vectors) {
    Exprs scalars;
    for (const Expr vector : vectors) {
      for (int i = 0; i < vector->lanes; ++i) scalars.push_back(lane(vector, i));
    }
    return scalars;
  }

  Access part(const Access& access, int first, int lanes) {
    const Expr offset = access.isContiguous() ? lane(access.offset, 0) + first : lane(access.offset, first);
    return {access.buffer, offset, lanes, lane(access.mask, first)};
  }

  template <typename Pair>
  void rewriteLanes(Expr first, Expr second) {
    for (int i = 0; i < first->lanes; ++i) code_.emit(Pair{lane(first, i), lane(second, i)});
  }
  void rewrite(const stmt::Let& s) { rewriteLanes<stmt::Let>(s.var, s.value); }
  void rewrite(const stmt::Declare& s) { rewriteLanes<stmt::Declare>(s.reg, s.value); }
  void rewrite(const stmt::Read& s) { rewriteLanes<stmt::Read>(s.var, s.reg); }

  void rewrite(const stmt::Assign& s) {
    if (device_ != Device::OpenCl || s.value->op != Op::Fma || s.value->dtype != DType::F32 ||
        s.value->lanes != 4) {
      return rewriteLanes<stmt::Assign>(s.reg, s.value);
    }
    Exprs vectors;
    for (const Expr arg : s.value->args)
      vectors.push_back(pack({lane(arg, 0), lane(arg, 1), lane(arg, 2), lane(arg, 3)}));
    const Expr sums = code_.let("sums", apply(Op::Fma, vectors));
    for (int i = 0; i < sums->lanes; ++i) code_.emit(stmt::Assign{lane(s.reg, i), extract(sums, i)});
  }

  void rewrite(const stmt::Load& s) {
    const int width = lanesPerInstruction(s.from);
    const DType dtype = s.var->dtype;
    const int perWord = elementsPerWord(dtype);
    for (int first = 0; first < s.from.lanes; first += width) {
      if (width == 1) {
        code_.emit(stmt::Load{lane(s.var, first), part(s.from, first, 1)});
        continue;
      }
      const Expr words = makeVar(s.var->name, wordType(dtype), width / perWord);
      code_.emit(stmt::Load{words, part(s.from, first, width)});
      Exprs& known = lanes_.try_emplace(s.var, s.var->lanes).first->second;
      for (int word = 0; word < words->lanes; ++word) {
        Exprs elements;
        for (int i = 0; i < perWord; ++i)
          elements.push_back(known[first + word * perWord + i] = unpackWord(extract(words, word), dtype, i));
        if (perWord > 1) loadedWords_[packWord(elements)] = extract(words, word);
      }
    }
  }

  void rewrite(const stmt::Store& s) {
    const int width = lanesPerInstruction(s.to);
    const int perWord = width == 1 ? 1 : elementsPerWord(s.to.buffer->dtype);
    for (int first = 0; first < s.to.lanes; first += width) {
      Exprs words;
      for (int word = first; word < first + width; word += perWord) {
        Exprs elements;
        for (int i = 0; i < perWord; ++i) elements.push_back(lane(s.value, word + i));
        words.push_back(wordOf(elements));
      }
      const Access to = part(s.to, first, width);
      if (to.mask != false) code_.emit(stmt::Store{to, pack(words)});
    }
  }

  void rewrite(const stmt::For& s) {
    code_.emit(stmt::For{s.var, lane(s.begin, 0), lane(s.end, 0), s.unroll, rewrite(s.body)});
  }
  void rewrite(const stmt::While& s) { code_.emit(stmt::While{s.reg, rewrite(s.body)}); }
  void rewrite(const stmt::If& s) {
    code_.emit(stmt::If{lane(s.condition, 0), rewrite(s.then), rewrite(s.otherwise)});
  }

  void rewrite(const stmt::Intrinsic& s) {
    stmt::Intrinsic flat{s.name, allLanes(s.results), allLanes(s.args)};
    for (const Access& access : s.reads) flat.reads.push_back(part(access, 0, access.lanes));
    for (const Access& access : s.writes) flat.writes.push_back(part(access, 0, access.lanes));
    code_.emit(std::move(flat));
  }

  void rewrite(const stmt::Allocate& s) { code_.emit(s); }
  void rewrite(const stmt::Barrier& s) { code_.emit(s); }
  void rewrite(const stmt::Comment& s) { code_.emit(s); }

  Device device_;
  LoopBuilder code_;
  std::unordered_map<Expr, Exprs> lanes_;
  Substitution loadedWords_;
};

}  // namespace

int lanesPerInstruction(const Access& access) {
  if (!access.isContiguous() || access.mask->lanes > 1 || access.buffer->scope == Scope::Private) return 1;
  const int size = bytesOf(access.buffer->dtype);
  const int64_t aligned =
      std::gcd(std::gcd(knownDivisor(access.offset), kWidestAccessBytes) * size, access.buffer->alignment);
  const int bytes = static_cast<int>(std::gcd(aligned, std::gcd(access.lanes * size, kWidestAccessBytes)));
  return bytes < std::max(kWordBytes, size) ? 1 : bytes / size;
}

DType wordType(DType dtype) {
  KILN_CHECK(dtype != DType::Index);
  return bytesOf(dtype) < kWordBytes ? DType::U32 : dtype;
}

Function scalarize(const Function& function, Device device) {
  Function result = function;
  result.body = Scalarizer(device).rewrite(function.body);
  return result;
}

}  // namespace kiln::gpu
