#include "tools/segment/cases.h"

#include <algorithm>
#include <optional>
#include <regex>

namespace kiln::segment {
namespace {

struct ScanName {
  std::string scan;
  std::optional<int> channel;
  bool isNifti = false;
};

// Other formats count as scans too, so that none is passed over in silence.
std::optional<ScanName> parseName(const fs::path& file) {
  static const std::regex pattern(R"((.+?)(_(\d{4}))?\.((nii|nii\.gz)|nrrd|mha|mhd|gipl|hdr))",
                                  std::regex::icase);
  const std::string name = textOf(file.filename());
  std::smatch parts;
  if (!std::regex_match(name, parts, pattern)) return std::nullopt;
  return ScanName{parts[1], parts[3].matched ? std::optional(std::stoi(parts[3])) : std::nullopt,
                  parts[5].matched};
}

bool namesNifti(const fs::path& path) { return parseName(path).value_or(ScanName()).isNifti; }

std::map<std::string, Case> casesIn(const fs::path& folder) {
  std::map<std::string, Case> cases;
  for (const fs::path& file : fs::directory_iterator(folder.empty() ? "." : folder)) {
    const std::optional<ScanName> name = parseName(file);
    if (!name || name->scan.starts_with('.')) continue;
    Case& found = cases[name->scan];
    found.stem = folder / pathOf(name->scan);
    found.channels.emplace(name->channel.value_or(0), folder / file.filename());
  }
  return cases;
}

/// The first of several channels brings the others with it.
Case caseOf(const fs::path& file, int64_t channels) {
  const ScanName name = parseName(file).value_or(ScanName{textOf(file.stem())});
  Case found{.stem = file.parent_path() / pathOf(name.scan), .channels = {{0, file}}};
  if (channels == 1 || name.channel != 0) return found;
  const Case beside = casesIn(file.parent_path())[name.scan];
  for (const auto& [number, other] : beside.channels) {
    if (number > 0) found.channels.emplace(number, other);
  }
  return found;
}

bool isSameFile(const fs::path& a, const fs::path& b) {
  std::error_code isMissing;
  return fs::equivalent(a, b, isMissing);
}

void requireInputsKept(const std::vector<Case>& cases) {
  for (const Case& writer : cases) {
    if (!fs::exists(writer.labels)) continue;
    // A link in the input folder may lead to any name.
    for (const Case& reader : cases) {
      for (const auto& [number, file] : reader.channels) {
        if ((&reader == &writer || fs::is_symlink(file)) && isSameFile(file, writer.labels))
          fail("{}: the labels would replace the scan {}; give -o another place", textOf(writer.labels),
               textOf(file));
      }
    }
  }
}

}  // namespace

std::vector<fs::path> Case::files() const {
  std::vector<fs::path> files;
  for (const auto& [number, file] : channels) {
    if (number < std::ssize(files))
      fail("{}: {} is the same channel; keep one", textOf(file), textOf(files.back()));
    if (number > std::ssize(files))
      fail("{0}_{1:04}.nii.gz: channel {1} is missing, though {2} is there", textOf(stem), files.size(),
           textOf(file));
    files.push_back(file);
  }
  return files;
}

bool Case::isGzipped() const { return labels.extension() == ".gz" || labels.extension() == ".GZ"; }

fs::path Case::volumes() const {
  return (isGzipped() ? labels.parent_path() / labels.stem() : fs::path(labels))
      .replace_extension(".volumes.json");
}

std::vector<Case> findCases(const fs::path& input, const fs::path& output, int64_t channels) {
  std::vector<Case> cases;
  const bool readsFolder = fs::is_directory(input),
             writesFile = namesNifti(output) && !fs::is_directory(output);
  if (!fs::exists(input)) fail("{}: there is no such file or folder", textOf(input));
  if (readsFolder) {
    if (writesFile) fail("{}: a folder of scans needs a folder for their labels", textOf(output));
    if (isSameFile(input, output))
      fail("{}: the labels would be taken for scans; give -o another folder", textOf(output));
    for (auto& [name, found] : casesIn(input)) cases.push_back(std::move(found));
    if (cases.empty()) fail("{}: it holds no scan, such as CASE_0000.nii.gz", textOf(input));
  } else {
    if (!writesFile && output.has_extension() && !fs::is_directory(output))
      fail("{}: labels are written as .nii.gz or .nii; for a new folder, end its name with a slash",
           textOf(output));
    cases.push_back(caseOf(input, channels));
  }
  for (Case& each : cases)
    each.labels = writesFile ? output : output / each.stem.filename().concat(".nii.gz");
  requireInputsKept(cases);

  std::error_code error;
  const fs::path folder = cases[0].labels.parent_path();
  if (!folder.empty()) fs::create_directories(folder, error);
  if (error) fail("{}: cannot make the folder: {}", textOf(folder), error.message());
  return cases;
}

}  // namespace kiln::segment
