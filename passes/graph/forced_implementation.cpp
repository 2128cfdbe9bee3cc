#include <algorithm>
#include <charconv>

#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/graph/selection.h"

namespace kiln {

ForcedImplementation::ForcedImplementation(const std::string& flag)
    : flag_(flag), name_(flag.substr(0, flag.find(':'))) {
  if (name_ == flag) return;
  for (const std::string& setting : split(flag.substr(name_.size() + 1), ',')) {
    const std::vector<std::string> sides = split(setting, '=');
    const char* end = sides.back().data() + sides.back().size();
    const auto parsed = std::from_chars(sides.back().data(), end, knobs_[sides[0]]);
    if (sides.size() != 2 || parsed.ec != std::errc() || parsed.ptr != end) {
      fail("--force-impl {}: write knobs as NAME:KNOB=NUMBER,KNOB=NUMBER", flag);
    }
  }
}

bool ForcedImplementation::names(const std::string& impl) const {
  return ("." + impl + ".").find("." + name_ + ".") != std::string::npos;
}

int64_t ForcedImplementation::knobsMissed(const Config& config) const {
  return std::ranges::count_if(knobs_, [&](const auto& knob) {
    return !config.contains(knob.first) || config.at(knob.first) != knob.second;
  });
}

// As many as can be reached from one legal config to the next.
Candidate ForcedImplementation::withKnobsSet(const Node& node, Candidate candidate,
                                             const Target& target) const {
  while (knobsMissed(candidate.config) > 0) {
    const std::vector<Config> neighbors = candidate.impl->neighbors(node, candidate.config, target);
    const auto nearer = std::ranges::find_if(
        neighbors, [&](const Config& config) { return knobsMissed(config) < knobsMissed(candidate.config); });
    if (nearer == neighbors.end()) break;
    candidate.config = *nearer;
  }
  return candidate;
}

std::optional<Candidate> ForcedImplementation::applyTo(const Node& node, std::vector<Candidate> candidates,
                                                       const Target& target) {
  for (const Choice::Option& option : node.choice.considered) {
    if (names(option.impl) && !option.refusal.empty()) obstacle_ = option.refusal;
  }
  std::erase_if(candidates, [&](const Candidate& each) { return !names(each.name()); });
  std::ranges::sort(candidates, {},
                    [&](const Candidate& each) { return std::pair(knobsMissed(each.config), each.seconds); });
  for (const Candidate& start : candidates) {
    const Candidate reached = withKnobsSet(node, start, target);
    if (knobsMissed(reached.config) == 0) {
      applied_ = true;
      return reached;
    }
    if (&start == &candidates.front())
      obstacle_ =
          fmt::format("the nearest legal config of {} is {}", reached.name(), toString(reached.config));
  }
  return std::nullopt;
}

void ForcedImplementation::requireApplied(const Backend& backend) const {
  if (applied_ || isGeneric()) return;
  if (!obstacle_.empty()) fail("--force-impl {} suits no node of this model: {}", flag_, obstacle_);
  fail("--force-impl {} matches no node of this model; the target's implementations are generic, {}", flag_,
       join(backend.implementations(), ", ", [](const Implementation* impl) { return impl->name; }));
}

}  // namespace kiln
