#include "lib/runtime/weights.h"

#include "lib/runtime/payload.h"

namespace kiln::runtime {
namespace {

Span<const char> mappedFile;

/// The module's own path, with the extension ".weights".
void nameDefaultFile(Message& path) {
  LibraryInfo module{};
  const char* own = dladdr(&kiln_payload, &module) != 0 && module.path != nullptr ? module.path : "";
  const char *end = own, *dot = nullptr;
  for (; *end != '\0'; ++end) {
    if (*end == '/') dot = nullptr;
    if (*end == '.' && end != own && end[-1] != '/') dot = end;
  }
  for (const char* next = own; next != (dot != nullptr ? dot : end); ++next) path.put(*next);
  path.append(".weights");
}

bool belongsToThisModule(Span<const char> file) {
  const Span<const char> fingerprint = view(kiln_payload.weightsFingerprint);
  return file.count == kiln_payload.weights.count + fingerprint.count &&
         memcmp(file.end() - fingerprint.count, fingerprint.items, fingerprint.count) == 0;
}

}  // namespace

bool WeightsFile::isNeeded() { return kiln_payload.weightsFingerprint.count > 0; }

bool WeightsFile::open(Key, Error& error, const char* path) {
  Message defaultPath;
  if (path == nullptr) {
    nameDefaultFile(defaultPath);
    path = defaultPath.text();
  }
  mappedFile = mapFile(path);
  if (mappedFile.items == nullptr) {
    return error.fail(KILN_UNAVAILABLE,
                      "cannot read the weights in '{}'; put the file there, or give its path in the options",
                      path);
  }
  return belongsToThisModule(mappedFile) ||
         error.fail(KILN_UNAVAILABLE,
                    "'{}' is cut short or belongs to another module; use the weights that were compiled with "
                    "this one",
                    path);
}

WeightsFile::~WeightsFile() {
  unmapFile(mappedFile);
  mappedFile = {};
}

Span<const char> hostWeights() {
  if (!WeightsFile::isNeeded()) return view(kiln_payload.weights);
  return {mappedFile.items, kiln_payload.weights.count};
}

}  // namespace kiln::runtime
