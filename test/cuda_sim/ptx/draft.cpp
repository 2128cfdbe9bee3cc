#include "test/cuda_sim/ptx/draft.h"

#include <algorithm>
#include <map>

#include "lib/support/error.h"

namespace kiln::ptx {
namespace {

/// Steps, both included.
struct Span {
  int first = -1, last = -1;
};

/// For each step, the steps that may run again after it: the loops around it, and all that overlap those.
std::vector<Span> loopsOf(const Draft& draft) {
  const int count = static_cast<int>(draft.steps.size());
  std::vector<int> loopEnds(count);
  for (int i = 0; i < count; ++i) {
    const Instruction& instruction = draft.steps[i].instruction;
    if (instruction.flow == Flow::Branch && instruction.offset <= i) loopEnds[instruction.offset] = i;
  }
  std::vector<Span> loops;
  while (std::ssize(loops) < count) {
    Span loop{static_cast<int>(loops.size()), static_cast<int>(loops.size())};
    for (int i = loop.first; i <= loop.last; ++i) loop.last = std::max(loop.last, loopEnds[i]);
    loops.resize(loop.last + 1, loop);
  }
  return loops;
}

std::vector<Span> lifetimesOf(const Draft& draft) {
  std::vector<bool> isTarget(draft.steps.size());
  for (const Draft::Step& step : draft.steps) {
    if (step.instruction.flow == Flow::Branch) isTarget[step.instruction.offset] = true;
  }
  std::vector<Span> lives(draft.variables.size());
  // Whether each run of straight code that mentions it may need what it held before.
  std::vector<bool> isCarried(draft.variables.size());
  for (int i = 0, straightSince = 0; i < std::ssize(draft.steps); ++i) {
    const Draft::Step& step = draft.steps[i];
    if (isTarget[i]) straightSince = i;
    const auto mention = [&](Draft::Place place, bool overwrites) {
      Span& life = lives[place.variable];
      if (life.first < 0 ? !overwrites : life.first < straightSince) isCarried[place.variable] = true;
      life = {life.first < 0 ? i : life.first, i};
    };
    if (step.guard) mention(*step.guard, false);
    for (int k = static_cast<int>(step.operands.size()); k-- > 0;)
      mention(step.operands[k], k < step.results && !step.guard);
  }
  const std::vector<Span> loops = loopsOf(draft);
  for (size_t v = 0; v < lives.size(); ++v) {
    if (isCarried[v]) lives[v] = {loops[lives[v].first].first, loops[lives[v].last].last};
  }
  return lives;
}

}  // namespace

Program assignRows(const Draft& draft) {
  Program program{.rows = draft.fixedRows};
  std::vector<int64_t> rowOf(draft.variables.size());
  const auto freshRows = [&](int count) { return (program.rows += count) - count; };
  std::vector<std::vector<size_t>> born(draft.steps.size()), dying(draft.steps.size());
  const std::vector<Span> lives = lifetimesOf(draft);
  for (size_t v = 0; v < lives.size(); ++v) {
    const Draft::Variable& variable = draft.variables[v];
    if (variable.fixedRow) {
      rowOf[v] = *variable.fixedRow;
    } else if (variable.constant) {
      program.constants.push_back({static_cast<uint16_t>(rowOf[v] = freshRows(2)), *variable.constant});
    } else if (lives[v].first >= 0) {
      born[lives[v].first].push_back(v);
      dying[lives[v].last].push_back(v);
    }
  }

  std::map<int, std::vector<int64_t>> freeBySize;
  for (size_t i = 0; i < draft.steps.size(); ++i) {
    for (const size_t v : born[i]) {
      std::vector<int64_t>& free = freeBySize[draft.variables[v].rows];
      rowOf[v] = free.empty() ? freshRows(draft.variables[v].rows) : free.back();
      if (!free.empty()) free.pop_back();
    }
    const Draft::Step& step = draft.steps[i];
    Instruction& instruction = program.code.emplace_back(step.instruction);
    const auto rowAt = [&](Draft::Place place) {
      return static_cast<uint16_t>(rowOf[place.variable] + place.row);
    };
    std::ranges::transform(step.operands, instruction.rows.begin(), rowAt);
    if ((instruction.isGuarded = step.guard.has_value())) instruction.guard = rowAt(*step.guard);
    for (const size_t v : dying[i]) freeBySize[draft.variables[v].rows].push_back(rowOf[v]);
  }
  if (program.rows > UINT16_MAX) fail("the kernel has too many live registers");
  return program;
}

}  // namespace kiln::ptx
