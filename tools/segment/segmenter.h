// A module that was compiled with --scan.
#pragma once

#include <functional>

#include "kiln/module.h"
#include "tools/segment/scan.h"

namespace kiln::segment {

/// Unsigned integers, in the memory of the module that found them. They last until its next run.
struct Labels {
  const std::byte* data;
  int bytesEach;
};

class Segmenter {
 public:
  /// Gets the fraction done, and returns whether to go on.
  using Progress = std::function<bool(double)>;

  Segmenter(const fs::path& module, KilnOptions options);

  const ScanFormat& format() const { return format_; }
  Labels run(Scan& scan, Progress progress);
  /// JSON: each named label's voxels and volume.
  std::string measure(const Labels& labels, const Geometry& geometry) const;

 private:
  void check(KilnStatus status) const;

  const KilnApi* api_;
  std::unique_ptr<KilnContext, void (*)(KilnContext*)> context_{nullptr, nullptr};
  ScanFormat format_;
  /// A region's name stands for several values.
  std::vector<std::pair<std::string, std::vector<int64_t>>> names_;
};

}  // namespace kiln::segment
