#include "lib/kernel/winograd_transform.h"

#include <cmath>

namespace kiln {
namespace {

bool mirrors(const std::vector<double>& a, const std::vector<double>& b, double evenSign) {
  for (size_t i = 0; i < a.size(); ++i) {
    if (b[i] != (i % 2 == 0 ? evenSign : -evenSign) * a[i]) return false;
  }
  return true;
}

std::vector<double> columnOf(const Matrix& matrix, size_t column) {
  std::vector<double> entries;
  for (const auto& row : matrix) entries.push_back(row[column]);
  return entries;
}

// A sum that is `scale` times `value`, so that the last multiplication can join the next addition.
struct Scaled {
  double scale = 0;
  Expr value;
};

Scaled plus(Scaled a, Scaled b) {
  if (a.scale == 0 || b.scale == 0) return a.scale == 0 ? b : a;
  if (a.scale != 1 && b.scale == 1) std::swap(a, b);
  if (std::fabs(a.scale) == std::fabs(b.scale))
    return {a.scale, a.scale == b.scale ? a.value + b.value : a.value - b.value};
  return {1, fma(b.value, b.scale, a.value * a.scale)};
}

// The terms of row * values at `first`, first + step..., starting from one that needs no multiplication.
Scaled dot(const std::vector<double>& row, const Exprs& values, size_t first, size_t step) {
  Scaled sum;
  for (const bool unit : {true, false}) {
    for (size_t i = first; i < row.size(); i += step) {
      if ((row[i] == 1) == unit) sum = plus(sum, {row[i], values[i]});
    }
  }
  return sum;
}

}  // namespace

Exprs applyMatrix(Matrix matrix, Exprs values) {
  for (size_t column = 0; column + 1 < values.size(); ++column) {
    if (matrix.size() < 2 || !mirrors(columnOf(matrix, column), columnOf(matrix, column + 1), 1)) continue;
    const Expr sum = values[column] + values[column + 1];
    values[column + 1] = values[column] - values[column + 1];
    values[column] = sum;
    for (size_t row = 0; row < matrix.size(); ++row) {
      matrix[row][column + 1] = row % 2 == 0 ? 0 : matrix[row][column];
      if (row % 2 == 1) matrix[row][column] = 0;
    }
    ++column;
  }

  Exprs results;
  const auto finish = [&](Scaled sum) { results.push_back(sum.value * sum.scale); };
  for (size_t row = 0; row < matrix.size(); ++row) {
    const bool hasNext = row + 1 < matrix.size();
    const double evenSign = hasNext && mirrors(matrix[row], matrix[row + 1], 1) ? 1 : -1;
    if (!hasNext || !mirrors(matrix[row], matrix[row + 1], evenSign)) {
      finish(dot(matrix[row], values, 0, 1));
      continue;
    }
    const Scaled even = dot(matrix[row], values, 0, 2);
    const Scaled odd = dot(matrix[row], values, 1, 2);
    finish(plus(even, odd));
    finish(plus({even.scale * evenSign, even.value}, {-odd.scale * evenSign, odd.value}));
    ++row;
  }
  return results;
}

}  // namespace kiln
