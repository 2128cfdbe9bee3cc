#include "lib/runtime/weights.h"

#include "lib/runtime/checksum.h"
#include "lib/runtime/parallel_checksum.h"
#include "lib/runtime/payload.h"
#include "lib/runtime/weights_places.h"

namespace kiln::runtime {
namespace {

using Bytes = Span<const char>;

Bytes mappedFile;

// What has matched its checksum since it was mapped. Contexts that open at once wait for the one that reads.
uint32_t checkingLock;
bool isModuleChecked, areWeightsChecked;

bool areInFile() { return kiln_payload.weightsFingerprint.count > 0; }
bool areInOwnFile() { return kiln_payload.weightsOffsetInFile > 0; }

Bytes weightsIn(Bytes file) {
  return {file.items + kiln_payload.weightsOffsetInFile, kiln_payload.weights.count};
}

const format::Checksums& checksums() {
  return reinterpret_cast<const format::Checksums*>(addressOf(kiln_payload.weights.position))[-1];
}

bool areIntact(Bytes weights, const KilnOptions& options) {
  return parallelChecksum(weights, options.threads) == checksums().weights;
}

/// Whether a context must compare what an earlier one may have found intact.
bool mustCheck(const KilnOptions& options, bool isChecked) {
  return options.verify != 0 || (options.skip_checksums == 0 && !isChecked);
}

bool refuseModule(Error& error) {
  return error.fail(KILN_DAMAGED, "the module does not match its checksum; copy or compile it again");
}

/// Checks a part of the module's own file, if it must. Once that has passed, contexts take no lock.
template <typename IsIntact>
bool checkPart(bool& isChecked, const KilnOptions& options, Error& error, IsIntact isIntact) {
  const auto isDue = [&] { return mustCheck(options, __atomic_load_n(&isChecked, __ATOMIC_ACQUIRE)); };
  if (!isDue()) return true;
  const Lock lock(checkingLock);
  if (isDue()) __atomic_store_n(&isChecked, isIntact(), __ATOMIC_RELEASE);
  return isChecked || refuseModule(error);
}

bool belongsToThisModule(Bytes file) {
  const Bytes fingerprint = view(kiln_payload.weightsFingerprint);
  const int64_t end = kiln_payload.weightsOffsetInFile + kiln_payload.weights.count + fingerprint.count;
  // A signature may follow in the module's own file.
  return (areInOwnFile() ? file.count >= end : file.count == end) &&
         memcmp(weightsIn(file).end(), fingerprint.items, fingerprint.count) == 0;
}

/// The first file in the module's places that belongs to it, or else the last that exists there.
Bytes mapDefaultFile(PathText& path) {
  PathText module;
  readModulePath(module);
  const WeightsPlaces places(module.text);
  path = places.paths[0];
  Bytes found;
  for (int i = 0; i < places.count && !belongsToThisModule(found); ++i) {
    const Bytes file = mapFile(places.paths[i].text);
    if (file.items == nullptr) continue;
    unmapFile(found);
    found = file;
    path = places.paths[i];
  }
  return found;
}

Bytes mapWeightsFile(const KilnOptions& options, PathText& path) {
  if (areInOwnFile()) {
    readModulePath(path);
    return mapFile(path.text);
  }
  if (options.weights_path == nullptr) return mapDefaultFile(path);
  path.append(options.weights_path);
  return mapFile(options.weights_path);
}

bool isRightFile(Bytes file, const char* path, Error& error) {
  if (file.items == nullptr) {
    return error.fail(KILN_UNAVAILABLE,
                      "cannot read the weights in '{}'; put the file there, or give its path in the options",
                      path);
  }
  if (!belongsToThisModule(file)) {
    return error.fail(
        KILN_UNAVAILABLE,
        "'{}' is cut short or belongs to another module; use the weights that were compiled with "
        "this one",
        path);
  }
  return true;
}

bool areCodeAndTablesIntact() {
  const auto* start = reinterpret_cast<const char*>(&kiln_payload);
  const auto* end = reinterpret_cast<const char*>(&checksums().tables);
  if (format::Checksum().add(start, end - start).value() != checksums().tables) return false;
  format::Checksum code;
  for (const format::Table<char> section : view(kiln_payload.codeSections))
    code.add(view(section).items, section.count);
  return kiln_payload.codeSections.count == 0 || code.value() == checksums().code;
}

}  // namespace

bool HeldWeights::open(const KilnOptions& options, Error& error) {
  if (!areInFile())
    return checkPart(areWeightsChecked, options, error, [&] { return areIntact(hostWeights(), options); });
  const Lock lock(checkingLock);
  return openFile(options, error);
}

bool HeldWeights::openFile(const KilnOptions& options, Error& error) {
  Bytes file = mapWeightsFile(options, path_);
  const char* const path = path_.text;
  const Bytes whole = file;
  // Unless other contexts have mapped a file, this one becomes the mapping, and `file` is left empty.
  bool held = isRightFile(file, path, error) && mapping_.acquire({}, error, &file);
  const bool isStale = held && !belongsToThisModule(mappedFile);
  const bool checks = held && mustCheck(options, mapping_->isChecked && !isStale);
  if (checks && !areIntact(weightsIn(whole), options)) {
    held = error.fail(KILN_DAMAGED, "'{}' does not match its checksum; copy or compile it again", path);
  } else if (checks || isStale) {
    // The file that other contexts mapped is in doubt, so this one takes its place.
    held =
        file.items == nullptr || moveMapping(file, mappedFile.items) ||
        error.fail(KILN_UNAVAILABLE,
                   "cannot put '{}' in the place of the weights that other contexts use; destroy those first",
                   path);
    if (held) file = {};
    mapping_->isChecked = held && checks;
  }
  unmapFile(file);
  if (!held) mapping_.release();
  return held;
}

bool HeldWeights::areUnchanged(Error& error) const {
  return !areInFile() || belongsToThisModule(mappedFile) ||
         error.fail(
             KILN_UNAVAILABLE,
             "the file of weights was overwritten while in use; replace such a file by renaming another");
}

const char* HeldWeights::path() const { return areInFile() && !areInOwnFile() ? path_.text : nullptr; }

bool HeldWeights::Mapping::open(Key, Error&, Bytes* file) {
  mappedFile = *file;
  *file = {};
  return true;
}

HeldWeights::Mapping::~Mapping() {
  unmapFile(mappedFile);
  mappedFile = {};
}

Bytes hostWeights() { return areInFile() ? weightsIn(mappedFile) : view(kiln_payload.weights); }

bool checkModule(const KilnOptions& options, Error& error) {
  return checkPart(isModuleChecked, options, error, areCodeAndTablesIntact);
}

}  // namespace kiln::runtime
