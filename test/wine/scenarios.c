/* usage: scenarios NAME MODULE
 * What a program can observe of a module that takes one matrix of 64 columns and gives one result. */
#include "host.h"
/* It needs <windows.h> first. */
#include <tlhelp32.h>

enum { kColumns = 64, kMostRows = 4096 };

static const wchar_t* path;
static HMODULE library;
static const KilnApi* api;
static KilnContext* context;
static float* rows;

static void open_module(KilnOptions options) {
  options.size = sizeof options;
  api = api_of(library = LoadLibraryW(path));
  check(api, &context, api->create(&options, &context));
}

static void close_module(void) {
  api->destroy(context);
  REQUIRE(FreeLibrary(library));
}

static KilnStatus run(int64_t count, const KilnRunOptions* options) {
  int64_t shape[] = {count, kColumns};
  DLTensor input = {rows, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape}, output = {0};
  return api->run(context, &input, &output, options);
}

static int count_threads(void) {
  const HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
  THREADENTRY32 entry = {.dwSize = sizeof entry};
  int count = 0;
  for (BOOL more = Thread32First(snapshot, &entry); more; more = Thread32Next(snapshot, &entry))
    count += entry.th32OwnerProcessID == GetCurrentProcessId();
  CloseHandle(snapshot);
  return count;
}

static void print_resources(void) {
  long long mapped = 0, heap = 0, handles = 0;
  MEMORY_BASIC_INFORMATION region;
  for (char* next = NULL; VirtualQuery(next, &region, sizeof region); next += region.RegionSize)
    mapped += region.State != MEM_FREE ? region.RegionSize : 0;
  for (PROCESS_HEAP_ENTRY block = {0}; HeapWalk(GetProcessHeap(), &block);)
    heap += block.wFlags & PROCESS_HEAP_ENTRY_BUSY ? block.cbData : 0;
  DWORD flags;
  for (uintptr_t handle = 4; handle < 4096; handle += 4)
    handles += GetHandleInformation((HANDLE)handle, &flags);
  printf("%lld bytes mapped, %lld on the heap, %lld handles, %d threads\n", mapped, heap, handles,
         count_threads());
}

/* The first cycles fill Windows's own pools. */
static void cycle(void) {
  for (int i = -20; i < 1000; ++i) {
    if (i == -10 || i == 0) print_resources();
    open_module((KilnOptions){.threads = 3});
    check(api, &context, run(64, NULL));
    close_module();
    REQUIRE(GetModuleHandleW(path) == NULL);
  }
  print_resources();
}

static void print_team(int threads) {
  const int before = count_threads();
  open_module((KilnOptions){.threads = threads});
  check(api, &context, run(64, NULL));
  printf("%d\n", count_threads() - before + 1);
  close_module();
  REQUIRE(count_threads() == before);
}

static void teams(void) {
  print_team(0);
  print_team(5);
  DWORD_PTR allowed, all;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  REQUIRE(SetProcessAffinityMask(GetCurrentProcess(), allowed & -allowed));
  print_team(0);
}

static int stop_at_third_report(const KilnProgress* progress) {
  printf("%f\n", progress->fraction);
  return ++*(int*)progress->user == 3;
}

/* For a module that takes seconds over the most rows. */
static void stop(void) {
  open_module((KilnOptions){.threads = 2});
  int reports = 0;
  const KilnRunOptions options = {.size = sizeof options, .user = &reports, .progress = stop_at_third_report};
  REQUIRE(run(kMostRows, &options) == KILN_STOPPED);
  check(api, &context, run(1, NULL));
}

static void check_again(void) {
  open_module((KilnOptions){.skip_checksums = 1});
  open_module((KilnOptions){.verify = 1});
  check(api, &context, run(1, NULL));
  puts(api->weights_path(context));
}

static HMODULE owner_of(DWORD64 code) {
  void* base;
  return RtlPcToFileHeader((void*)code, &base);
}

/* Walks from a kernel that read the protected rows, back to this program. */
static LONG WINAPI walk_stack(EXCEPTION_POINTERS* fault) {
  CONTEXT frame = *fault->ContextRecord;
  int depth = 0;
  for (; owner_of(frame.Rip) == library; ++depth) {
    DWORD64 base, establisher;
    void* handler_data;
    RUNTIME_FUNCTION* function = RtlLookupFunctionEntry(frame.Rip, &base, NULL);
    REQUIRE(function != NULL);
    RtlVirtualUnwind(UNW_FLAG_NHANDLER, base, frame.Rip, function, &frame, &handler_data, &establisher, NULL);
  }
  REQUIRE(owner_of(frame.Rip) == GetModuleHandleW(NULL));
  printf("%d\n", depth);
  DWORD before;
  VirtualProtect(rows, kMostRows * kColumns * sizeof(float), PAGE_READWRITE, &before);
  return EXCEPTION_CONTINUE_EXECUTION;
}

static void unwind(void) {
  open_module((KilnOptions){.threads = 1});
  AddVectoredExceptionHandler(1, walk_stack);
  DWORD before;
  VirtualProtect(rows, kMostRows * kColumns * sizeof(float), PAGE_NOACCESS, &before);
  check(api, &context, run(64, NULL));
}

/* Linux's convention would let a kernel change these registers. */
#define KEPT_REGISTERS(X) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)

static void keep_registers(void) {
  open_module((KilnOptions){.threads = 1});
#define SET(n)                               \
  register double kept##n asm("xmm" #n) = n; \
  asm volatile("" : "+x"(kept##n));
#define PRINT(n)                    \
  asm volatile("" : "+x"(kept##n)); \
  printf("%g\n", kept##n);
  KEPT_REGISTERS(SET)
  check(api, &context, run(64, NULL));
  KEPT_REGISTERS(PRINT)
}

int wmain(int argc, wchar_t** argv) {
  static const struct {
    const wchar_t* name;
    void (*play)(void);
  } scenarios[] = {{L"cycle", cycle},   {L"teams", teams},
                   {L"stop", stop},     {L"check-again", check_again},
                   {L"unwind", unwind}, {L"keep-registers", keep_registers}};
  REQUIRE(argc == 3);
  path = argv[2];
  rows = VirtualAlloc(NULL, kMostRows * kColumns * sizeof(float), MEM_COMMIT, PAGE_READWRITE);
  for (size_t i = 0; i < ARRAYSIZE(scenarios); ++i) {
    if (wcscmp(argv[1], scenarios[i].name) != 0) continue;
    scenarios[i].play();
    return 0;
  }
  return 2;
}
