#include <windows.h>

#include "tools/segment/errors.h"
#include "tools/segment/system.h"

namespace kiln::segment {
namespace {

/// Windows's own words for an error. The C++ library would give them in the user's code page.
std::string describe(DWORD error) {
  wchar_t text[256];
  const DWORD flags =
      FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  const DWORD length = FormatMessageW(flags, nullptr, error, 0, text, std::size(text), nullptr);
  return fmt::format("{}(error {})", textOf(std::wstring(text, length)), error);
}

}  // namespace

std::string_view systemName() { return "Windows"; }

// main's are in the user's code page, which cannot spell every name.
std::vector<std::string> argumentsInUtf8(int count, char** /*arguments*/) {
  wchar_t** wide = CommandLineToArgvW(GetCommandLineW(), &count);
  if (wide == nullptr) throw std::bad_alloc();
  std::vector<std::string> arguments;
  for (int i = 1; i < count; ++i) arguments.push_back(textOf(wide[i]));
  LocalFree(wide);
  return arguments;
}

void* loadFunction(const fs::path& module, const char* name) {
  SetErrorMode(SEM_FAILCRITICALERRORS);  // Or a damaged file opens a dialog, on which a batch would wait.
  // The loader adds ".dll" to a name with no dot.
  const HMODULE library =
      LoadLibraryW(fs::absolute(module).concat(module.has_extension() ? "" : ".").c_str());
  const FARPROC function = library != nullptr ? GetProcAddress(library, name) : nullptr;
  if (function != nullptr) return reinterpret_cast<void*>(function);
  const DWORD error = GetLastError();
  if (!fs::exists(module)) fail("there is no such file");
  if (error == ERROR_BAD_EXE_FORMAT)
    fail("it is no DLL, or is cut short or damaged; copy or compile it again");
  fail("cannot load it as a Kiln module for Windows: {}", describe(error));
}

gzFile openWithZlib(const fs::path& path, const char* mode) { return gzopen_w(path.c_str(), mode); }

void flushToDisk(const fs::path& path) {
  const HANDLE file = CreateFileW(path.c_str(), GENERIC_WRITE, FILE_SHARE_READ | FILE_SHARE_WRITE, nullptr,
                                  OPEN_EXISTING, 0, nullptr);
  const DWORD error = file == INVALID_HANDLE_VALUE || FlushFileBuffers(file) == 0 ? GetLastError() : 0;
  CloseHandle(file);
  if (error != 0) fail("cannot write it: {}", describe(error));
}

int64_t physicalMemoryBytes() {
  MEMORYSTATUSEX status{.dwLength = sizeof(status)};
  GlobalMemoryStatusEx(&status);
  return static_cast<int64_t>(status.ullTotalPhys);
}

// _isatty would say so of NUL too.
bool errorsGoToTerminal() {
  DWORD mode = 0;
  return GetConsoleMode(GetStdHandle(STD_ERROR_HANDLE), &mode) != 0;
}

}  // namespace kiln::segment
