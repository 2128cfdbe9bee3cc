// The mean and the variance of each channel, from parts that are measured where their values are at hand.
//
// A part is a few values of one sample and channel, and leaves their count, their mean and their squared
// distances from it. A last stage joins the parts. So a large mean never meets the variance in one sum.
#pragma once

#include "backends/gpu/schedules/team.h"
#include "lib/kernel/kernel.h"

namespace kiln::gpu {

/// A value as a kernel has stored it, and whether it has.
struct Stored {
  Expr value, mask;
};

struct Part {
  Expr count, mean, squares;

  /// One for each lane of the values, which lie with the threads of `team`.
  static std::vector<Part> of(LoopBuilder& code, const Target& target, const Team& team,
                              const std::vector<Stored>& values);
  static Part joined(LoopBuilder& code, const std::vector<Part>& parts);
};

/// Joins parts through shared memory: at each of `places`, those of several members of a block.
class PartsOfBlock {
 public:
  PartsOfBlock(LoopBuilder& code, int64_t members, int64_t places);

  void put(Expr member, Expr place, const Part& part, Expr mask) const;
  /// Every thread of the block must come here. A place goes to the thread of that number, as far as there is
  /// one.
  void join(Expr thread, int64_t threads, const std::function<void(Expr place, const Part&)>& keep) const;

 private:
  LoopBuilder& code_;
  int64_t members_, places_;
  Buffer parts_;
};

class MomentGatherer {
 public:
  /// Of the kernel's Ports::moments, with so many parts for each sample.
  MomentGatherer(Kernel& kernel, Expr parts);

  /// Measures a part whose values lie with the threads of `team`. Lanes are neighbouring channels.
  void add(LoopBuilder& code, const Team& team, const std::vector<Stored>& values, Expr sample, Expr part,
           Expr channel, Expr exists) const;
  void add(LoopBuilder& code, const Part& measured, Expr sample, Expr part, Expr channel, Expr exists) const;
  /// Adds the stages that store the moments. They follow the kernel's last round.
  void finish() const;

 private:
  Kernel& kernel_;
  Shape shape_;
  Expr parts_;
  Buffer sums_;
};

/// Whether the GEMM under this node's knobs stores whole sums, and so can measure them.
inline bool canGatherMoments(const Node& node) { return node.choice.config.at("split_k") == 1; }

}  // namespace kiln::gpu
