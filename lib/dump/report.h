// report.html: the page in report/, with the dumps and their drawings inside it.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace kiln {

struct Report {
  struct Stage {
    std::string json, dot;
  };
  std::vector<Stage> stages;
  std::string plan = "null";                   ///< As JSON.
  std::map<std::string, std::string> sources;  ///< By file name.
  std::map<std::string, double> milliseconds;  ///< By kernel.
  std::string failure;                         ///< Why the compile stopped, if it did.
};

std::string toHtml(const Report& report);

}  // namespace kiln
