#include "lib/link/module_writer.h"

#include <filesystem>

#include "lib/link/archive.h"
#include "lib/link/c_header.h"
#include "lib/link/embedded.h"
#include "lib/link/firmware_library.h"
#include "lib/link/import_library.h"
#include "lib/link/library.h"
#include "lib/link/linker.h"
#include "lib/link/metadata.h"
#include "lib/link/payload.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/file_formats.h"
#include "lib/support/output_file.h"
#include "lib/support/protected_files.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;
using Pieces = std::vector<std::string_view>;

// A program's code reaches its data through 32-bit offsets.
constexpr int64_t kMostElfObjectWeightBytes = 2'000'000'000;
// Windows maps an image of a little less than 2 GB, from a file of less than 4 GB.
constexpr int64_t kMostImageWeightBytes = 1'800'000'000, kMostDllWeightBytes = 4'000'000'000;

enum class WeightsPlace : uint8_t { InPayload, AfterLibrary, Separate };

WeightsPlace placeWeights(int64_t bytes, const ModuleOptions& options, Os os, bool isStatic) {
  if (options.separateWeights) return WeightsPlace::Separate;
  const int64_t mostLinked = os == Os::Windows ? kMostImageWeightBytes : kMostElfObjectWeightBytes;
  if (isStatic && bytes > mostLinked) {
    fail("a program cannot link more than {} GB of weights; add --separate-weights, or make a shared module",
         mostLinked / 1e9);
  }
  if (os != Os::Windows || bytes <= mostLinked) return WeightsPlace::InPayload;
  if (bytes > kMostDllWeightBytes)
    fail("Windows cannot load a DLL of more than 4 GB; add --separate-weights");
  return WeightsPlace::AfterLibrary;
}

bool namesStaticLibrary(const std::string& path) {
  return hasExtension(path, ".a") || hasExtension(path, ".lib");
}

std::string dllNameOf(const ModuleOptions& options, const std::string& path) {
  if (options.soname.find_first_of("/\\") != std::string::npos)
    fail("--soname {}: a program names a DLL without its folder", options.soname);
  return options.soname.empty() ? fs::path(path).filename().string() : options.soname;
}

void write(AtomicFile& file, const Pieces& pieces) {
  for (const std::string_view piece : pieces) file.write(piece);
}

std::string concatenate(const Pieces& pieces) {
  size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  std::string whole;
  whole.reserve(size);
  for (const std::string_view piece : pieces) whole += piece;
  return whole;
}

std::vector<std::string_view> objectsOf(const std::vector<ModuleVariant>& variants) {
  std::vector<std::string_view> objects = {runtimeObject(variants[0].target)};
  for (const ModuleVariant& variant : variants) {
    for (const DeviceImage& image : variant.code) {
      if (image.format == DeviceImage::Format::Object) objects.push_back(image.bytes);
    }
  }
  return objects;
}

bool looksLikeHeader(const std::string& path) {
  // An editor may have put a byte order mark before it.
  return peekFile(path, 0, 64).find("/* A model compiled by Kiln for ") != std::string::npos;
}

/// A module sent to /dev/null or a pipe has no folder for the files beside it.
bool hasFolder(const std::string& path) {
  std::error_code ignored;
  return !fs::is_other(path, ignored);
}

/// Adds a file whose name the user did not choose. It may replace only one that Kiln wrote.
AtomicFile& addBeside(OutputFiles& files, const std::string& path, const char* extension, const char* role,
                      bool (*isKilns)(const std::string&)) {
  if (!hasFolder(path)) fail("'{}' has no folder for the module's {}; give -o a file", path, role);
  const std::string beside = fs::path(path).replace_extension(extension);
  if (beside == path)
    fail("'{}' is the name of the module's {}; end it in .so or .a, or for Windows in .dll or .lib", path,
         role);
  if (!isKilns(beside)) protectForeignFiles(beside);
  return files.add(beside);
}

void addHeader(OutputFiles& files, const std::string& text, const ModuleOptions& options,
               const std::string& path) {
  if (options.writeHeader && hasFolder(path))
    addBeside(files, path, ".h", "header", looksLikeHeader).write(text);
}

void addImportLibrary(OutputFiles& files, const LinkJob& job, const std::string& path) {
  std::vector<std::string> exports = {KILN_ENTRY_POINT};
  if (job.alias != KILN_ENTRY_POINT) exports.push_back(job.alias);
  addBeside(files, path, ".lib", "import library", looksLikeImportLibrary)
      .write(importLibrary(job.soname, exports));
}

/// The payload's tables, and the library around the payload.
struct Contents {
  std::string tables;
  Envelope envelope;

  Contents(const std::vector<ModuleVariant>& variants, const Weights& weights, WeightsPlace place,
           const Library& library, const std::vector<std::string>& metadata)
      : tables(encodeTables(variants, weights, library, metadata)),
        envelope(library.envelop(
            library.bytes, std::ssize(tables) + (place == WeightsPlace::InPayload ? weights.bytes() : 0))) {
    // The tables hold the library's size, which changes their own in no way.
    if (place == WeightsPlace::AfterLibrary)
      tables = encodeTables(variants, weights, library, metadata,
                            std::ssize(envelope.before) + std::ssize(tables) + std::ssize(envelope.after));
  }

  Pieces pieces(const Weights& weights, WeightsPlace place) const {
    Pieces all = place == WeightsPlace::Separate ? Pieces{} : weights.pieces();
    all.insert(place == WeightsPlace::AfterLibrary ? all.begin() : all.end(), envelope.after);
    all.insert(all.begin(), {envelope.before, tables});
    return all;
  }
};

std::string addFirmware(OutputFiles& files, const ModuleVariant& variant, const ModuleOptions& options,
                        const std::string& path) {
  if (hasExtension(path, ".so")) {
    fail(
        "{} code is a static library for firmware, and cannot be loaded here; compile with -o NAME.a, and "
        "run or verify the model with --target cpu",
        variant.target.name);
  }
  if (options.separateWeights) fail("firmware keeps its weights in flash; drop --separate-weights");
  checkBudgets(variant, options);
  writeArchive(files.add(path), {{"model.o", variant.code.at(0).bytes}});
  addHeader(files, firmwareHeader(variant, toIdentifier(options.name)), options, path);
  return describeVariants({variant}, options, Weights({variant}))[0];
}

}  // namespace

std::string addModule(OutputFiles& files, const std::vector<ModuleVariant>& variants,
                      const ModuleOptions& options, const std::string& path) {
  if (variants[0].target.cpu.isBareMetal()) return addFirmware(files, variants[0], options, path);
  if (options.flashBudget > 0 || options.ramBudget > 0)
    fail("--flash-budget and --ram-budget apply to --target cortex-m7");
  const Target& target = variants[0].target;
  const bool isStatic = namesStaticLibrary(path), isDll = !isStatic && target.cpu.os == Os::Windows;
  if (isStatic && !options.soname.empty())
    fail("--soname applies to a shared module; end '{}' in .so or .dll", path);
  Weights weights(variants);
  const WeightsPlace place = placeWeights(weights.bytes(), options, target.cpu.os, isStatic);
  if (place != WeightsPlace::InPayload) weights.addFingerprint();
  AtomicFile& file = files.add(path);

  const std::string prefix = toIdentifier(options.name);
  const LinkJob job{target.cpu, objectsOf(variants), prefix + "_api",
                    isDll ? dllNameOf(options, path) : options.soname};
  const Library library = (isStatic ? linkerFor(target).linkObject : linkerFor(target).linkShared)(job);
  const std::vector<std::string> metadata = describeVariants(variants, options, weights);
  const Contents contents(variants, weights, place, library, metadata);
  const Pieces pieces = contents.pieces(weights, place);

  if (place == WeightsPlace::Separate)
    write(addBeside(files, path, ".weights", "weights", looksLikeWeights), weights.pieces());
  isStatic ? writeArchive(file, {{"module.o", concatenate(pieces)}}) : write(file, pieces);
  if (isDll && hasFolder(path)) addImportLibrary(files, job, path);
  addHeader(files, cHeader(variants[0].plan, target, prefix), options, path);
  return metadata[0];
}

void writeModule(const Plan& plan, const DeviceCode& code, const Target& target, const ModuleOptions& options,
                 const std::string& path) {
  OutputFiles files;
  addModule(files, {{plan, code, target}}, options, path);
  files.commit();
}

}  // namespace kiln
