#include "test/harness/emulator.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "lib/graph/tensor_type.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"

namespace kiln::test {
namespace {

// Calls `line` with "input0", "input1"... and then the outputs' names, and joins what it returns.
std::string forEachPort(const Plan& plan,
                        const std::function<std::string(const std::string&, const Endpoint&, size_t)>& line) {
  std::string text;
  for (size_t i = 0; i < plan.inputs.size(); ++i) text += line("input", plan.inputs[i], i);
  for (size_t i = 0; i < plan.outputs.size(); ++i) text += line("output", plan.outputs[i], i);
  return text;
}

std::string programFor(const Plan& plan, const CpuSpec& cpu) {
  const auto each = [&](std::string_view role, const char* format) {
    return forEachPort(plan, [&](const std::string& own, const Endpoint& port, size_t i) {
      if (!own.starts_with(role)) return std::string();
      return fmt::format(
          fmt::runtime(format), fmt::arg("role", own), fmt::arg("i", i), fmt::arg("rank", port.shape.size()),
          fmt::arg("bytes", plan.storages[port.storage].bytes.value()),
          fmt::arg("shape",
                   join(toInts(port.shape), "", [](int64_t dim) { return fmt::format("{},", dim); })));
    });
  };
  const std::string tensors = each("", "_Alignas(8) char {role}{i}[{bytes} + 1];\n");
  if (cpu.isBareMetal()) {
    return fmt::format(R"(#include "board.h"
      #include "model.h"
      _Alignas(model_arena_alignment) char arena[model_arena_bytes]; {}
      int main(void) {{ {} const char* error = model_run(arena{}); if (error) board_fail(error); {} }})",
                       tensors, each("input", R"(board_read_file("input{i}.bin", input{i}, {bytes});)"),
                       each("", ", (void*){role}{i}"),
                       each("output", R"(board_write_file("output{i}.bin", output{i}, {bytes});)"));
  }
  return fmt::format(R"(#include <stdio.h>
      #include "model.h"
      DLTensor inputs[model_input_count + 1], outputs[model_output_count]; KilnPort port; KilnContext* context; {}
      int main(void) {{ {} {}
        if (model_create(NULL, &context) || model_run(context, inputs, outputs)) return puts(model_last_error(context));
        {} }})",
                     tensors, each("input", R"(fread(input{i}, 1, {bytes}, fopen("input{i}.bin", "r"));)"),
                     each("",
                          "model_describe_{role}({i}, &port); {role}s[{i}] = (DLTensor){{{role}{i}, "
                          "{{kDLCPU}}, {rank}, port.dtype, (int64_t[]){{{shape} 0}}}};"),
                     each("output", R"(fwrite(output{i}, 1, {bytes}, fopen("output{i}.bin", "w"));)"));
}

std::string commandFor(const CpuSpec& cpu, const std::string& mainFile) {
  if (!cpu.isBareMetal()) {
    return fmt::format(
        "{} --target=aarch64-linux-gnu -fuse-ld=lld -I. '{}' model.a -o program && "
        "qemu-aarch64 -L /usr/aarch64-linux-gnu ./program",
        KILN_CLANG, mainFile);
  }
  return fmt::format(
      "{0} --target=thumbv7em-none-eabihf -mcpu=cortex-m7 -O1 -ffreestanding -nostdlib -fuse-ld=lld "
      "-I. -I'{1}' -T '{1}/board.ld' '{1}/board.c' '{2}' model.a -o firmware.elf && "
      "qemu-system-arm -machine mps2-an500 -nographic -semihosting -icount shift=0 -kernel firmware.elf",
      KILN_CLANG, std::string(std::getenv("KILN_SOURCE_DIR")) + "/tools/example/cortex-m7", mainFile);
}

}  // namespace

std::string emulatorObstacle(const CpuSpec& cpu) {
  const auto has = [](const char* path) { return access(path, R_OK) == 0; };
  if (cpu.isBareMetal())
    return has("/usr/bin/qemu-system-arm") ? ""
                                           : "needs qemu-system-arm, which tools/bootstrap test installs";
  return has("/usr/bin/qemu-aarch64") && has("/usr/aarch64-linux-gnu/lib/libc.so")
             ? ""
             : "needs qemu-user and libc6-dev-arm64-cross, which tools/bootstrap test installs";
}

EmulatedRun emulate(const Plan& plan, const CpuSpec& cpu, const TemporaryFolder& folder,
                    const std::vector<Tensor>& inputs, std::string mainFile) {
  if (mainFile.empty()) writeFile(mainFile = folder.file("main.c"), programFor(plan, cpu));
  for (size_t i = 0; i < inputs.size(); ++i) {
    writeFile(folder.file(fmt::format("input{}.bin", i)),
              {reinterpret_cast<const char*>(inputs[i].bytes()), static_cast<size_t>(inputs[i].byteSize())});
  }
  const int status = std::system(
      fmt::format("cd '{}' && ({}) </dev/null >printed 2>&1", folder.path(), commandFor(cpu, mainFile))
          .c_str());
  EmulatedRun run{.printed = readFile(folder.file("printed"))};
  if (status != 0) fail("{}", run.printed);
  for (const Endpoint& port : plan.outputs) {
    const std::string bytes = readFile(folder.file(fmt::format("output{}.bin", run.outputs.size())));
    const Tensor& output = run.outputs.emplace_back(port.dtype, toInts(port.shape));
    KILN_CHECK(std::ssize(bytes) == output.byteSize());
    std::memcpy(output.bytes(), bytes.data(), bytes.size());
  }
  return run;
}

}  // namespace kiln::test
