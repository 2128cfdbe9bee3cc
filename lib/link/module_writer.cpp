#include "lib/link/module_writer.h"

#include <filesystem>

#include "lib/link/archive.h"
#include "lib/link/c_header.h"
#include "lib/link/embedded.h"
#include "lib/link/firmware_library.h"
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
constexpr int64_t kMostStaticWeightBytes = 2'000'000'000;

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

/// Adds a file whose name the user did not choose. It may replace only one that Kiln wrote.
AtomicFile& addBeside(OutputFiles& files, const std::string& path, const char* extension, const char* role,
                      bool (*isKilns)(const std::string&)) {
  std::error_code ignored;
  if (fs::is_other(path, ignored)) fail("'{}' has no folder for the module's {}; give -o a file", path, role);
  const std::string beside = fs::path(path).replace_extension(extension);
  if (beside == path) fail("'{}' is the name of the module's {}; end it in .so or .a", path, role);
  if (!isKilns(beside)) protectForeignFiles(beside);
  return files.add(beside);
}

void addHeader(OutputFiles& files, const std::string& text, const ModuleOptions& options,
               const std::string& path) {
  // A module sent to /dev/null or a pipe has no folder for a header.
  std::error_code ignored;
  if (options.writeHeader && !fs::is_other(path, ignored))
    addBeside(files, path, ".h", "header", looksLikeHeader).write(text);
}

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
  return describeVariants({variant}, options, Weights({variant}, false))[0];
}

}  // namespace

std::string addModule(OutputFiles& files, const std::vector<ModuleVariant>& variants,
                      const ModuleOptions& options, const std::string& path) {
  if (variants[0].target.cpu.isBareMetal()) return addFirmware(files, variants[0], options, path);
  if (options.flashBudget > 0 || options.ramBudget > 0)
    fail("--flash-budget and --ram-budget apply to --target cortex-m7");
  const std::string prefix = toIdentifier(options.name);
  const bool isStatic = hasExtension(path, ".a");
  if (isStatic && !options.soname.empty()) fail("--soname applies to a shared module; end '{}' in .so", path);
  const Weights weights(variants, options.separateWeights);
  const int64_t weightBytesInside = options.separateWeights ? 0 : weights.bytes();
  if (isStatic && weightBytesInside > kMostStaticWeightBytes)
    fail("a program cannot link more than 2 GB of weights; add --separate-weights, or end '{}' in .so", path);
  AtomicFile& file = files.add(path);

  const Linker& linker = linkerFor(variants[0].target);
  const LinkJob job{variants[0].target.cpu, objectsOf(variants), prefix + "_api", options.soname};
  const Library library = (isStatic ? linker.linkObject : linker.linkShared)(job);
  const std::vector<std::string> metadata = describeVariants(variants, options, weights);
  const std::string tables = encodeTables(variants, weights, library, metadata);
  const Envelope envelope = library.envelop(library.bytes, std::ssize(tables) + weightBytesInside);

  Pieces pieces = weights.pieces();
  if (options.separateWeights)
    write(addBeside(files, path, ".weights", "weights", looksLikeWeights), std::exchange(pieces, {}));
  pieces.insert(pieces.begin(), {envelope.before, tables});
  pieces.push_back(envelope.after);
  isStatic ? writeArchive(file, {{"module.o", concatenate(pieces)}}) : write(file, pieces);
  addHeader(files, cHeader(variants[0].plan, variants[0].target, prefix), options, path);
  return metadata[0];
}

void writeModule(const Plan& plan, const DeviceCode& code, const Target& target, const ModuleOptions& options,
                 const std::string& path) {
  OutputFiles files;
  addModule(files, {{plan, code, target}}, options, path);
  files.commit();
}

}  // namespace kiln
