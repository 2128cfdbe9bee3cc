#include "lib/onnx/external_data.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "lib/support/error.h"
#include "lib/support/file.h"

namespace kiln::frontend {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLfsMagic = "version https://git-lfs";
constexpr std::string_view kLfsAdvice = "a Git LFS pointer; fetch the real file with 'git lfs pull'";

bool liesUnder(const fs::path& file, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, file).in1 == folder.end();
}

struct TextForm {
  std::string_view description, format;  ///< The second as `onnx.load` spells it.
};

// Each of ONNX's forms of text names the IR version near its start.
std::optional<TextForm> textFormOf(std::string_view text) {
  const std::string_view start = text.substr(0, 256);
  const auto has = [&](std::string_view key) { return start.find(key) != std::string_view::npos; };
  if (!has("ir_version") && !has("irVersion")) return std::nullopt;
  if (start.starts_with('<')) return TextForm{"ONNX's text syntax", "onnxtxt"};
  if (start.starts_with('{')) return TextForm{"JSON", "json"};
  return TextForm{"Protobuf's text format", "textproto"};
}

}  // namespace

std::string ExternalData::pathFor(const std::string& modelPath) const {
  const fs::path beside = fs::path(modelPath).parent_path() / location;
  std::error_code error;
  if (fs::exists(beside, error)) return beside;
  // The model may be a link to a file that has its data beside it.
  const fs::path besideTarget = fs::canonical(modelPath, error).parent_path() / location;
  return fs::exists(besideTarget, error) ? besideTarget : beside;
}

std::string ExternalData::checkedPathFor(const std::string& modelPath, int64_t bytes) const {
  if (location.empty() || location.find('\0') != std::string::npos)
    fail("its external data has no valid location");
  std::error_code error;
  const fs::path file = fs::weakly_canonical(fs::absolute(pathFor(modelPath)), error);
  if (error) fail("cannot open external data '{}': {}", location, error.message());
  if (!liesUnder(file, fs::canonical(fs::absolute(modelPath).parent_path(), error)) &&
      !liesUnder(file, fs::canonical(modelPath, error).parent_path())) {
    fail("external data '{}' lies outside the model's folder; copy it beside the model", location);
  }
  if (!fs::exists(file, error))
    fail("external data file '{}' is missing; put it beside the model", file.string());
  if (!fs::is_regular_file(file, error)) fail("external data '{}' is not a regular file", location);
  if (fileStartsWith(file, kLfsMagic)) fail("external data file '{}' is {}", location, kLfsAdvice);
  if (length && *length != bytes)
    fail("its external data has length {}, but its shape needs {} bytes", *length, bytes);
  const auto size = static_cast<int64_t>(fs::file_size(file, error));
  if (offset > size || bytes > size - offset) {
    fail("external data file '{}' is cut short: it has {} bytes, but the tensor takes {} from offset {}",
         location, size, bytes, offset);
  }
  return file;
}

void readRange(const std::string& path, int64_t offset, int64_t bytes, std::byte* destination) {
  std::ifstream file(path, std::ios::binary);
  if (!file.seekg(offset).read(reinterpret_cast<char*>(destination), bytes)) fail("cannot read '{}'", path);
}

std::optional<std::string> recogniseForeignFile(std::string_view start) {
  const auto at = [&](size_t offset, std::string_view magic) {
    return start.size() >= offset && start.substr(offset).starts_with(magic);
  };
  const size_t text = start.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  if (start.empty()) return "empty; download or export the model again";
  if (at(0, kLfsMagic)) return std::string(kLfsAdvice);
  if (at(4, "TFL3")) return "a TFLite model; convert it to ONNX, for example with tf2onnx";
  if (at(4, "ORTM")) return "in ONNX Runtime's own .ort format; give the .onnx file that it was made from";
  if (at(0, "PK\x03\x04") || at(0, "\x80\x02") || at(0, "\x80\x04")) {
    return "a PyTorch checkpoint (a zip archive or a pickle); export the model with torch.onnx.export";
  }
  if (at(8, "{\"")) return "a safetensors file, which holds only weights; export the model to ONNX";
  if (at(0, "\x89HDF")) return "an HDF5 file, such as Keras writes; export the model to ONNX";
  if (at(0, "\x1f\x8b")) return "a gzip archive; unpack it first";
  if (at(text, "after \"") || at(text, "# after ")) return "a dumped graph; give it the extension .txt";
  if (const auto form = textFormOf(start.substr(std::min(text, start.size())))) {
    return fmt::format(
        "an ONNX model in {}; save it in binary, with onnx.save(onnx.load(FILE, format='{}'), 'model.onnx')",
        form->description, form->format);
  }
  if (at(text, "<")) return "an HTML page; download the raw file, not the page that shows it";
  return std::nullopt;
}

}  // namespace kiln::frontend
