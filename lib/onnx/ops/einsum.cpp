// Operands are contracted from left to right. Each axis carries a one-character label; the axes under an
// ellipsis get small numbers as labels, counted from the last so that they line up as in broadcasting.
#include "lib/onnx/ops/einsum.h"

#include <algorithm>

#include "lib/onnx/ops/idioms.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln::frontend {
namespace {

struct Term {
  Val value;
  std::string labels;

  Ints axesOf(const std::string& wanted) const {
    Ints axes;
    for (const char label : wanted) axes.push_back(static_cast<int64_t>(labels.find(label)));
    return axes;
  }
  Shape dimsOf(const std::string& wanted) const { return permuted(value.shape(), axesOf(wanted)); }
  Val arranged(const std::string& order) const { return transpose(value, axesOf(order)); }
};

bool holds(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

// Those of `labels` that are, or are not, among `others`.
std::string filter(std::string labels, const std::string& others, bool among) {
  std::erase_if(labels, [&](char label) { return holds(others, label) != among; });
  return labels;
}

std::string ellipsisLabels(int64_t count) {
  std::string labels;
  for (int64_t i = count; i > 0; --i) labels += static_cast<char>(i);
  return labels;
}

std::string expandLabels(std::string text, int64_t ellipsisRank) {
  const size_t dots = text.find("...");
  if (dots != std::string::npos) text.erase(dots, 3);
  if (!std::ranges::all_of(text, [](unsigned char c) { return std::isalpha(c) != 0; })) {
    fail("the equation's term '{}' may hold only letters and one ellipsis", text);
  }
  return dots == std::string::npos ? text : text.insert(dots, ellipsisLabels(ellipsisRank));
}

// A label that a term repeats picks a diagonal.
Term takeDiagonals(const Term& term) {
  Term result;
  for (const char label : term.labels) {
    if (!holds(result.labels, label)) result.labels += label;
  }
  if (result.labels == term.labels) return term;
  const Val square = expectShape(term.value, term.dimsOf(term.labels), "an operand with a repeated label");
  result.value = gather(square, {}, result.axesOf(term.labels), term.dimsOf(result.labels));
  return result;
}

Term sumAllBut(const Term& term, const std::string& needed) {
  const Ints axes = term.axesOf(filter(term.labels, needed, false));
  return {squeeze(sum(term.value, axes), axes), filter(term.labels, needed, true)};
}

Term contract(Term a, Term b, const std::string& needed) {
  a = sumAllBut(a, needed + b.labels);
  b = sumAllBut(b, needed + a.labels);
  const std::string shared = filter(a.labels, b.labels, true);
  const std::string batch = filter(shared, needed, true);
  const std::string depth = filter(shared, needed, false);
  const std::string rows = filter(a.labels, shared, false);
  const std::string columns = filter(b.labels, shared, false);
  const Shape depthDims = broadcastShapes(a.value.builder(), a.dimsOf(depth), b.dimsOf(depth));
  const auto matrices = [&](const Term& term, const std::string& own) {
    const Val full =
        broadcast(term.arranged(batch + own + depth), joined(term.dimsOf(batch + own), depthDims));
    return reshape(full, joined(term.dimsOf(batch), {product(term.dimsOf(own)), product(depthDims)}));
  };
  const Val left = matrices(a, rows);
  const Val right = swapLastAxes(matrices(b, columns));
  const Val result = depth.empty() ? left * right : matmul(left, right);
  const Shape shape = joined(dimsOf(result, 0, std::ssize(batch)), joined(a.dimsOf(rows), b.dimsOf(columns)));
  return {reshape(result, shape), batch + rows + columns};
}

// The ellipsis, and then the letters that appear once, in order.
std::string implicitOutput(const std::string& inputs) {
  std::string once = inputs;
  std::erase_if(once,
                [&](unsigned char c) { return std::isalpha(c) == 0 || std::ranges::count(inputs, c) > 1; });
  std::ranges::sort(once);
  return "..." + once;
}

}  // namespace

Val einsum(std::string equation, const Vals& operands) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::vector<std::string> texts = split(equation.substr(0, arrow), ',');
  if (texts.size() != operands.size())
    fail("the equation '{}' does not have {} operands", equation, operands.size());
  std::vector<Term> terms;
  int64_t ellipsisRank = 0;
  for (size_t i = 0; i < texts.size(); ++i) {
    const int64_t unlabelled = operands[i].rank() - std::ssize(expandLabels(texts[i], 0));
    const Term term{operands[i], expandLabels(texts[i], unlabelled)};
    if (std::ssize(term.labels) != term.value.rank()) {
      fail("the term '{}' does not fit shape {}", texts[i], toString(term.value.shape()));
    }
    ellipsisRank = std::max(ellipsisRank, unlabelled);
    terms.push_back(takeDiagonals(term));
  }
  const std::string output = expandLabels(
      arrow == std::string::npos ? implicitOutput(equation) : equation.substr(arrow + 2), ellipsisRank);
  Term result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contract(result, terms[i], needed);
  }
  result = sumAllBut(result, output);
  if (result.labels.size() != output.size())
    fail("the output of '{}' repeats a label or has a new one", equation);
  return result.arranged(output);
}

}  // namespace kiln::frontend
