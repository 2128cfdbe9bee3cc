// An Index expression is kept as a sum of terms plus a constant, each term a coefficient times a sorted
// product of factors. Constants distribute over sums; other factors do not, so (n*H + h)*W stays compact.
// Terms are ordered by their youngest variable, which puts what an inner loop changes last.
#include "lib/ir/index_algebra.h"

#include <algorithm>
#include <numeric>

#include "lib/support/error.h"

namespace kiln {
namespace algebra {
namespace {

int64_t checked(__int128 value) {
  if (value > INT64_MAX || value < INT64_MIN) fail("a size or an index does not fit in 64 bits");
  return static_cast<int64_t>(value);
}

// A total order that depends only on the order in which variables were made, so that a compile gives the
// same code whatever the process interned before it.
bool precedes(Expr a, Expr b) {
  if (a == b) return false;
  const auto key = [](Expr e) {
    return std::tuple(e->lanes, e->newestVar, e->op, e->dtype, e->intValue, e->floatValue);
  };
  if (key(a) != key(b)) return key(a) < key(b);
  return std::ranges::lexicographical_compare(a->args, b->args, precedes);
}

struct Term {
  Expr monomial;
  int64_t coefficient;
};

struct Sum {
  std::vector<Term> terms;
  int64_t constant = 0;

  Sum() = default;
  explicit Sum(Expr e) { add(e, 1); }

  void add(Expr e, int64_t scale) {
    if (e.isConst()) {
      constant = checked(constant + __int128{e.value()} * scale);
    } else if (e->op == Op::Add) {
      add(e->args[0], scale);
      add(e->args[1], scale);
    } else if (e->op == Op::Mul && e->args[1].isConst()) {
      add(e->args[0], checked(__int128{e->args[1].value()} * scale));
    } else if (const auto same = std::ranges::find(terms, e, &Term::monomial); same != terms.end()) {
      same->coefficient = checked(__int128{same->coefficient} + scale);
      if (same->coefficient == 0) terms.erase(same);
    } else if (scale != 0) {
      terms.insert(std::ranges::upper_bound(terms, e, precedes, &Term::monomial), {e, scale});
    }
  }

  Expr build() const {
    Expr sum;
    for (const auto& [monomial, coefficient] : terms) {
      const Expr term = coefficient == 1 ? monomial : intern(Op::Mul, DType::Index, {monomial, coefficient});
      sum = sum.defined() ? intern(Op::Add, DType::Index, {sum, term}) : term;
    }
    if (!sum.defined()) return constant;
    return constant == 0 ? sum : intern(Op::Add, DType::Index, {sum, constant});
  }
};

// An expression as coefficient * factors. A sum is one factor, less its common divisor.
struct Product {
  int64_t coefficient = 1;
  Exprs factors;

  explicit Product(Expr e) { multiply(e); }

  void multiply(Expr e) {
    if (e.isConst()) {
      coefficient = checked(__int128{coefficient} * e.value());
      return;
    }
    if (e->op == Op::Mul) {
      multiply(e->args[0]);
      multiply(e->args[1]);
      return;
    }
    if (e->op == Op::Add) {
      Sum sum(e);
      const int64_t common = sum.terms[0].coefficient < 0 ? -knownDivisor(e) : knownDivisor(e);
      for (Term& term : sum.terms) term.coefficient /= common;
      sum.constant /= common;
      multiply(common);
      e = sum.build();
    }
    factors.insert(std::ranges::upper_bound(factors, e, precedes), e);
  }

  bool divideBy(const Product& divisor) {
    if (divisor.coefficient == 0 || coefficient % divisor.coefficient != 0) return false;
    coefficient /= divisor.coefficient;
    return std::ranges::all_of(divisor.factors, [&](Expr factor) {
      const auto found = std::ranges::find(factors, factor);
      if (found == factors.end()) return false;
      factors.erase(found);
      return true;
    });
  }

  Expr build() const {
    if (factors.empty()) return coefficient;
    Expr monomial = factors[0];
    for (size_t i = 1; i < factors.size(); ++i)
      monomial = intern(Op::Mul, DType::Index, {monomial, factors[i]});
    Sum sum;
    sum.add(monomial, coefficient);
    return sum.build();
  }
};

// k * (x / d) * d + k * (x % d)  =>  k * x
bool rejoinQuotientAndRemainder(Sum& sum) {
  if (sum.terms.size() < 2) return false;
  for (const Term& term : sum.terms) {
    if (term.monomial->op != Op::Mod && term.monomial->op != Op::Mul) continue;
    const Product whole(term.monomial);
    for (const Expr remainder : whole.factors) {
      if (remainder->op != Op::Mod) continue;
      Product scale = whole;
      scale.divideBy(Product(remainder));
      scale.coefficient = term.coefficient;
      const Expr k = scale.build();
      const Expr x = remainder->args[0];
      const Expr d = remainder->args[1];
      Sum rest = sum;
      rest.add(multiply(multiply(divide(x, d), d), k), -1);
      if (rest.terms.size() >= sum.terms.size()) continue;
      rest.add(term.monomial, -term.coefficient);
      rest.add(multiply(x, k), 1);
      sum = rest;
      return true;
    }
  }
  return false;
}

struct Division {
  Expr quotient, remainder;
};

// x = quotient * d + remainder, with every term that d divides in the quotient.
Division splitMultiples(Expr x, Expr d) {
  const Product divisor(d);
  if (Product whole(x); whole.divideBy(divisor)) return {whole.build(), 0};
  Sum quotient;
  Sum rest;
  const Sum sum(x);
  for (const Term& term : sum.terms) {
    Product product(term.monomial);
    product.multiply(term.coefficient);
    if (product.divideBy(divisor)) {
      quotient.add(product.build(), 1);
    } else {
      rest.add(term.monomial, term.coefficient);
    }
  }
  const int64_t whole = d.isConst() ? floorDiv(sum.constant, d.value()) : 0;
  quotient.add(whole, 1);
  rest.add(d.isConst() ? floorMod(sum.constant, d.value()) : sum.constant, 1);
  return {quotient.build(), rest.build()};
}

bool liesBelow(Expr x, Expr d) { return x->range.min >= 0 && provablyAtMost(add(x, 1), d); }

// Finds a divisor g of d with x = g * quotient + remainder and 0 <= remainder < g.
std::optional<std::pair<Expr, Division>> splitDigits(Expr x, Expr d) {
  const Product divisor(d);
  Exprs candidates = divisor.factors;
  for (const Term& term : Sum(x).terms)
    candidates.emplace_back(std::gcd(term.coefficient, divisor.coefficient));
  for (const Expr g : candidates) {
    if (g == 1 || g == d || g->range.min < 0) continue;
    const Division digits = splitMultiples(x, g);
    if (liesBelow(digits.remainder, g)) return std::pair(g, digits);
  }
  return std::nullopt;
}

Division divideSimply(Expr x, Expr d);

// Divides an x from which the multiples of d are gone.
Division divideRemainder(Expr x, Expr d) {
  if (x == 0 || liesBelow(x, d)) return {0, x};
  if (d.isConst() && x->range.min > -Range::kUnbounded && x->range.max < Range::kUnbounded) {
    const int64_t bucket = floorDiv(x->range.min, d.value());
    if (bucket == floorDiv(x->range.max, d.value())) return {bucket, add(x, -bucket * d.value())};
  }
  if (const auto split = splitDigits(x, d)) {
    const auto& [g, digits] = *split;
    const Division high = divideSimply(digits.quotient, *exactDiv(d, g));
    return {high.quotient, add(multiply(high.remainder, g), digits.remainder)};
  }
  Division result{intern(Op::Div, DType::Index, {x, d}), intern(Op::Mod, DType::Index, {x, d})};
  const Sum sum(x);
  if (sum.terms.size() == 1 && sum.terms[0].coefficient == 1) {
    const Expr inner = sum.terms[0].monomial;
    if (inner->op == Op::Div) {  // (y / a + k) / d  =>  (y + k * a) / (a * d)
      const Expr a = inner->args[1];
      result.quotient = divide(add(inner->args[0], multiply(a, sum.constant)), multiply(a, d));
    } else if (inner->op == Op::Mod && sum.constant == 0) {  // (y % (a * d)) / d  =>  (y / d) % a
      if (const auto a = exactDiv(inner->args[1], d)) {
        result = {modulo(divide(inner->args[0], d), *a), modulo(inner->args[0], d)};
      }
    }
  }
  return result;
}

Division divideSimply(Expr x, Expr d) {
  if (d == 0) return {0, 0};
  KILN_CHECK(d->range.max > 0);
  const Division multiples = splitMultiples(x, d);
  const Division rest = divideRemainder(multiples.remainder, d);
  return {add(multiples.quotient, rest.quotient), rest.remainder};
}

// Expressions that `monomial` never exceeds (or, with `upper` false, never falls below).
Exprs boundsOf(Expr monomial, bool upper) {
  if (monomial->definition.defined()) return {monomial->definition};
  if (monomial->op == (upper ? Op::Min : Op::Max)) return monomial->args;
  if (!upper) return {};
  if (monomial->op == Op::Var && monomial->bound.defined()) return {add(monomial->bound, -1)};
  if (monomial->op == Op::Mod && monomial->args[1]->range.min > 0) return {add(monomial->args[1], -1)};
  if (monomial->op == Op::Mod && monomial->newestVar > monomial->args[1]->newestVar) {
    return {add(monomial->args[1], -1)};  // An index into an axis; no kernel indexes an empty one.
  }
  return {};
}

bool provablyNotPositive(Expr e, int depth) {
  if (e->range.max <= 0) return true;
  if (e->range.min > 0 || depth == 0) return false;
  const Sum sum(e);
  for (auto term = sum.terms.rbegin(); term != sum.terms.rend(); ++term) {
    const Expr monomial = term->monomial;
    const auto holdsWith = [&](Expr part, int64_t scale, Expr bound) {
      Sum loosened = sum;
      loosened.add(part, -scale);
      loosened.add(bound, scale);
      return provablyNotPositive(loosened.build(), depth - 1);
    };
    if (monomial->op == Op::Div && monomial->args[1].isConst() && term->coefficient > 0) {
      const int64_t d = monomial->args[1].value();  // (x / d) * d <= x
      if (term->coefficient % d == 0)
        return holdsWith(multiply(monomial, d), term->coefficient / d, monomial->args[0]);
    }
    const Exprs bounds = boundsOf(monomial, term->coefficient > 0);
    if (bounds.empty()) continue;
    return std::ranges::any_of(bounds,
                               [&](Expr bound) { return holdsWith(monomial, term->coefficient, bound); });
  }
  return false;
}

}  // namespace

int64_t floorDiv(int64_t a, int64_t b) {
  if (b == 0) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

Expr add(Expr a, Expr b) {
  Sum sum(a);
  sum.add(b, 1);
  if (!a.isConst() && !b.isConst()) {
    while (rejoinQuotientAndRemainder(sum)) {
    }
  }
  return sum.build();
}

Expr multiply(Expr a, Expr b) {
  if (a.isConst()) std::swap(a, b);
  if (b.isConst()) {
    Sum sum;
    sum.add(a, b.value());
    return sum.build();
  }
  Product product(a);
  product.multiply(b);
  return product.build();
}

Expr divide(Expr a, Expr b) { return divideSimply(a, b).quotient; }
Expr modulo(Expr a, Expr b) { return divideSimply(a, b).remainder; }

bool provablyAtMost(Expr a, Expr b) {
  if (a.isConst() && b.isConst()) return a.value() <= b.value();
  Sum difference(a);
  difference.add(b, -1);
  return provablyNotPositive(difference.build(), 4);
}

Expr extreme(Op op, Expr a, Expr b) {
  if (provablyAtMost(a, b)) return op == Op::Min ? a : b;
  if (provablyAtMost(b, a)) return op == Op::Min ? b : a;
  if (a.isConst()) std::swap(a, b);
  // max(max(x, j) + c, k)  =>  max(x + c, max(j + c, k)), which keeps a chain of crops one level deep.
  const bool isShifted = a->op == Op::Add && a->args[1].isConst();
  const Expr inner = isShifted ? a->args[0] : a;
  if (b.isConst() && inner->op == op && inner->args[1].isConst()) {
    const Expr shift = isShifted ? a->args[1] : 0;
    return extreme(op, add(inner->args[0], shift), extreme(op, add(inner->args[1], shift), b));
  }
  return intern(op, DType::Index, {a, b});
}

Expr atMost(Expr a, Expr b) {
  if (provablyAtMost(a, b)) return true;
  if (provablyAtMost(add(b, 1), a)) return false;
  // With 0 <= lane < L and x a multiple of L:  x + lane < 0  <=>  x < 0,  and  x - lane <= -L  <=>  x <= -L.
  const int lanes = std::max(a->lanes, b->lanes);
  if (lanes > 1) {
    const Expr lane = laneIndex(lanes);
    const Expr difference = add(a, multiply(b, -1));
    const Expr rising = add(difference, multiply(lane, -1));
    const Expr falling = add(difference, lane);
    if (rising->lanes == 1 && knownDivisor(add(rising, -1)) % lanes == 0) return atMost(rising, 0);
    if (falling->lanes == 1 && knownDivisor(falling) % lanes == 0) return atMost(falling, 0);
    // Lanes divide slowly:  x / c <= r  <=>  x < (r + 1) * c,  and  r <= x / c  <=>  r * c <= x.
    for (const auto& [quotient, sign] : Sum(difference).terms) {
      if (quotient->op != Op::Div || std::abs(sign) != 1) continue;
      const Expr x = quotient->args[0], c = quotient->args[1], r = quotient - difference * sign;
      if (r->lanes > 1 || !c.isConst() || c.value() <= 0 || c.value() > lanes) continue;
      constexpr int64_t kFarFromOverflow = int64_t{1} << 48;
      if (provablyAtMost(r, kFarFromOverflow) && provablyAtMost(-kFarFromOverflow, r))
        return sign > 0 ? x < (r + 1) * c : r * c <= x;
    }
  }
  return intern(Op::Le, DType::Bool, {a, b});
}

}  // namespace algebra

Expr abbreviated(Expr size) {
  constexpr int kLongest = 24;  // About what fits a line, and more than ordinary layers make.
  constexpr size_t kMostTerms = 8;
  if (size->length <= kLongest) return size;
  if (size->op == Op::Add && algebra::Sum(size).terms.size() > kMostTerms) {
    const int64_t divisor = knownDivisor(size);  // Which tells the alignment of an offset.
    return algebra::symbolFor(size / divisor) * divisor;
  }
  // Sums and products stay in sight, since reshapes cancel their terms and factors.
  if (size->op != Op::Add && size->op != Op::Mul && size->dtype == DType::Index)
    return algebra::symbolFor(size);
  Exprs args;
  std::ranges::transform(size->args, std::back_inserter(args), abbreviated);
  return withArgs(size, std::move(args));
}

std::optional<Expr> exactDiv(Expr a, Expr b) {
  if (b == 0) return std::nullopt;
  const auto [quotient, remainder] = algebra::splitMultiples(a, b);
  return remainder == 0 ? std::optional(quotient) : std::nullopt;
}

int64_t knownDivisor(Expr e) {
  if (e.isConst()) return std::abs(e.value());
  if (e->op == Op::Add) return std::gcd(knownDivisor(e->args[0]), knownDivisor(e->args[1]));
  return e->op == Op::Mul && e->args[1].isConst() ? std::abs(e->args[1].value()) : 1;
}

}  // namespace kiln
