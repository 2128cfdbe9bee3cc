#include "lib/tune/records.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <map>
#include <set>

#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/text.h"

namespace kiln::tune {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array<std::string_view, 3> kKinds = {"trial", "failed", "kept"};

Json toJson(const Record& record) {
  Json json = {{"format", kRecordFormat},
               {"schedules", kScheduleVersion},
               {"target", record.target},
               {"workload", record.workload},
               {"kind", kKinds[static_cast<size_t>(record.kind)]},
               {"impl", record.variant.impl},
               {"config", record.variant.config},
               {"start", record.start},
               {"ratio", record.ratio},
               {"noise", record.noise}};
  if (record.threads > 0) json["threads"] = record.threads;
  if (!record.device.empty()) json["device"] = record.device;
  if (!record.failure.empty()) json["failure"] = record.failure;
  return json;
}

// Brings a record of any release up to date. Nothing else knows what earlier ones wrote.
void migrate(Json& record) {
  // A GPU's knobs for the Winograd tile were "winograd0", "winograd1"...
  const auto renamed = [](const std::string& knob) {
    constexpr std::string_view kOld = "winograd";
    return knob.starts_with(kOld) ? "tile" + knob.substr(kOld.size()) : knob;
  };
  Config config;
  for (const auto& [knob, value] : record.at("config").items()) config[renamed(knob)] = value.get<int64_t>();
  // The halo conv had one warp for each sum, and no knob for more.
  const auto isHalo = [](const std::string& impl) { return impl == "cuda.conv.mma.halo"; };
  if (isHalo(record.at("impl"))) config.try_emplace("warps_k", 1);
  record["config"] = config;

  const std::vector<std::string> start = split(record.value("start", ""), ':');
  if (start.size() != 2) return;
  std::map<std::string, std::string> settings;  // In the order of their knobs.
  for (const std::string& setting : split(start[1], ','))
    settings[renamed(setting.substr(0, setting.find('=')))] = renamed(setting);
  if (isHalo(start[0])) settings.try_emplace("warps_k", "warps_k=1");
  record["start"] = start[0] + ":" + join(settings, ",", [](const auto& setting) { return setting.second; });
}

// A record for CUDA serves a plan with which it shares an architecture, at the same precision.
bool serves(const std::string& recorded, const std::string& target) {
  constexpr std::string_view kCuda = "cuda:";
  if (!recorded.starts_with(kCuda) || !target.starts_with(kCuda)) return recorded == target;
  const auto partsOf = [&](const std::string& key) {
    const size_t end = std::min(key.find(' '), key.size());
    const std::vector<std::string> names = split(key.substr(kCuda.size(), end - kCuda.size()), ',');
    return std::pair(std::set(names.begin(), names.end()), key.substr(end));
  };
  const auto [some, precision] = partsOf(recorded);
  const auto [all, wantedPrecision] = partsOf(target);
  return precision == wantedPrecision && std::ranges::find_first_of(some, all) != some.end();
}

Record parseRecord(const std::string& line, const std::string& target) {
  try {
    Json json = Json::parse(line);  // Which skips a byte order mark and a carriage return.
    if (json.at("format") != kRecordFormat)
      fail("in another format than {}; a later Kiln may read them", kRecordFormat);
    if (json.at("schedules") != kScheduleVersion) fail("for other versions of the schedules; tune again");
    if (!serves(json.at("target"), target))
      fail("for target {}, not {}", quote(json.at("target").get<std::string>()), target);
    migrate(json);
    const auto* kind = std::ranges::find(kKinds, json.at("kind").get<std::string>());
    if (kind == kKinds.end() || !(json.at("ratio").get<double>() > 0)) fail("damaged");
    return {static_cast<Record::Kind>(kind - kKinds.begin()),
            json.at("target"),
            json.at("workload"),
            {json.at("impl"), json.at("config").get<Config>()},
            json.at("ratio"),
            json.at("noise"),
            json.value("failure", ""),
            json.value("start", ""),
            json.value("threads", 0),
            json.value("device", "")};
  } catch (const Json::exception&) {
    fail("damaged");
  }
}

bool endsInMidLine(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return file.seekg(-1, std::ios::end) && file.get() != '\n';
}

}  // namespace

std::vector<Record> readRecords(const std::string& path, const std::string& target, const Warn& warn) {
  return parseRecords(readFile(path), path, target, warn);
}

std::vector<Record> parseRecords(const std::string& text, const std::string& source,
                                 const std::string& target, const Warn& warn) {
  std::vector<Record> records;
  std::map<std::string, int> skipped;
  for (const std::string& line : split(text, '\n')) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      // Concatenation joins a cut last line to the next file's first.
      const size_t start = line.rfind(R"({"format")");
      const bool joined = start != std::string::npos && line.find('{') < start;
      if (joined) ++skipped["damaged"];
      records.push_back(parseRecord(joined ? line.substr(start) : line, target));
    } catch (const UserError& reason) {
      ++skipped[reason.what()];
    }
  }
  std::string device;
  for (const Record& record : records) device = record.device.empty() ? device : record.device;
  std::erase_if(records, [&](const Record& record) {
    if (record.device.empty() || record.device == device) return false;
    ++skipped[fmt::format("for device {}, not {}, which is the file's last", quote(record.device),
                          quote(device))];
    return true;
  });
  const auto isOwn = [&](const Record& record) { return record.target == target; };
  std::vector<Record> ordered;
  std::ranges::remove_copy_if(records, std::back_inserter(ordered), isOwn);
  std::ranges::copy_if(records, std::back_inserter(ordered), isOwn);
  for (const auto& [reason, count] : skipped)
    warn(fmt::format("{}: skipped {} record(s): {}", source, count, reason));
  return ordered;
}

void appendRecords(const std::string& path, const std::vector<Record>& records) {
  std::string text = endsInMidLine(path) ? "\n" : "";
  for (const Record& record : records)
    text += toJson(record).dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
  std::ofstream file(path, std::ios::binary | std::ios::app);
  if (!(file << text << std::flush)) fail("cannot write '{}': {}", path, std::strerror(errno));
}

std::string builtInRecords() {
  return
#include "built_in_records.inc"
      ;
}

}  // namespace kiln::tune
