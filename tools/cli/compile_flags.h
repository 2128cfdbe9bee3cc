// From the flags that `compile`, `verify` and `tune` share to the compiler's options.
#pragma once

#include "lib/driver/options.h"
#include "lib/tune/workload.h"
#include "tools/cli/commands.h"

namespace kiln::cli {

/// One for each CPU that --arch lists, from the one that asks least of the machine. A GPU target has one.
std::vector<CompileOptions> toVariants(const CompileFlags& flags);
/// The plan that this machine's first GPU would run. Without a GPU, the first plan.
CompileOptions variantForThisGpu(const std::vector<CompileOptions>& variants);
/// Refuses a list of CPUs.
CompileOptions toOptions(const CompileFlags& flags);

/// The files of --const, by input.
std::map<std::string, std::string> constantFiles(const CompileFlags& flags);

/// Null without --tuning-records. Otherwise `options` then refers to the result.
std::unique_ptr<tune::RecordedChoices> followRecords(const RecordFlags& flags, CompileOptions& options,
                                                     tune::Warn warn);

/// Of flags of the form --dim SYMBOL=N.
std::map<std::string, int64_t> pinnedSizes(const std::vector<std::string>& dims);

}  // namespace kiln::cli
