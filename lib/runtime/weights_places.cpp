#include "lib/runtime/weights_places.h"

#include "lib/runtime/system.h"

namespace kiln::runtime {
namespace {

void giveWeightsExtension(PathText& path) {
  char* dot = nullptr;
  for (char* next = path.text; *next != '\0'; ++next) {
    if (isPathSeparator(*next)) dot = nullptr;
    if (*next == '.' && next != path.text && !isPathSeparator(next[-1])) dot = next;
  }
  if (dot != nullptr) *dot = '\0';
  path.append(".weights");
}

}  // namespace

WeightsPlaces::WeightsPlaces(const char* modulePath) {
  paths[0].append(modulePath);
  if (resolveLinks(modulePath, paths[1])) count = 2;
  for (int i = 0; i < count; ++i) giveWeightsExtension(paths[i]);
}

}  // namespace kiln::runtime
