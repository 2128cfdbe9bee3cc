// What no output may replace. An AtomicFile refuses these, by whatever name or link it reaches them.
#pragma once

#include <string>

namespace kiln {

/// From now on, each file that this process reads, and did not write itself. For a command; a library's
/// caller may well rewrite what it has read.
void protectInputs();
/// Counts a file as read, for one that something other than file.h reads.
void noteInput(const std::string& path);
/// The file at `path`, or each under it, because Kiln chose that name and did not write them.
void protectForeignFiles(const std::string& path);
/// Refuses now what an AtomicFile would refuse later.
void requireReplaceable(const std::string& path);
/// What a command has written is its own, to read and to replace.
void noteOutput(const std::string& path);

}  // namespace kiln
