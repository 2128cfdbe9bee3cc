#include "test/conformance/wine.h"

#include <cstdlib>
#include <filesystem>

#include "lib/module/module_info.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"

namespace kiln::test {

std::string wineObstacle() {
  using std::filesystem::exists;
  return exists("/usr/lib/wine/wine64") && exists(KILN_WINE_FOLDER "/run_tensors.exe")
             ? ""
             : "needs wine64 and MinGW-w64, which tools/bootstrap test installs";
}

std::vector<Tensor> runUnderWine(const std::string& dll, const std::vector<Tensor>& inputs) {
  std::string bytes;
  for (const Tensor& input : inputs) {
    bytes.append(reinterpret_cast<const char*>(input.shape().data()), input.rank() * sizeof(int64_t));
    bytes.append(reinterpret_cast<const char*>(input.bytes()), input.byteSize());
  }
  writeFile(dll + ".in", bytes);
  const std::string command =
      fmt::format("'{0}' '{1}/prefix' '{1}/run_tensors.exe' '{2}' '{2}.in' '{2}.out' >'{2}.log' 2>&1",
                  KILN_WINE_SCRIPT, KILN_WINE_FOLDER, dll);
  if (const int status = std::system(command.c_str())) fail("status {}: {}", status, readFile(dll + ".log"));

  bytes = readFile(dll + ".out");
  auto take = [rest = std::string_view(bytes)](void* to, size_t count) mutable {
    KILN_CHECK(count <= rest.size());
    rest.remove_prefix(rest.copy(static_cast<char*>(to), count));
  };
  std::vector<Tensor> outputs;
  for (const PortInfo& port : readModuleInfo(dll).outputs) {
    Ints shape(port.dims.size());
    take(shape.data(), shape.size() * sizeof(int64_t));
    const Tensor& output = outputs.emplace_back(port.dtype, shape);
    take(output.bytes(), output.byteSize());
  }
  return outputs;
}

}  // namespace kiln::test
