#include "board.h"

enum { kOpen = 0x01, kClose = 0x02, kPrint = 0x04, kWrite = 0x05, kRead = 0x06, kExit = 0x18 };
enum { kModeRead = 1, kModeWrite = 5 };
enum { kExitSuccess = 0x20026, kExitFailure = 0x20023 };
enum { kNanosecondsPerTick = 40 };

#define REGISTER(address) (*(volatile uint32_t*)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define TIMER_CONTROL REGISTER(0x40000000)
#define TIMER_VALUE REGISTER(0x40000004)
#define TIMER_RELOAD REGISTER(0x40000008)

static uintptr_t semihost(uintptr_t operation, const void* argument) {
  register uintptr_t result __asm__("r0") = operation;
  register const void* block __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
  return result;
}

static _Noreturn void stop(uintptr_t reason) {
  for (;;) semihost(kExit, (const void*)reason);
}

void board_print(const char* text) { semihost(kPrint, text); }

void board_print_number(uint32_t number) {
  if (number >= 10) board_print_number(number / 10);
  board_print((const char[]){(char)('0' + number % 10), 0});
}

void board_fail(const char* message) {
  board_print("error: ");
  board_print(message);
  board_print("\n");
  stop(kExitFailure);
}

static void transfer(const char* path, uintptr_t mode, const void* data, size_t bytes) {
  size_t length = 0;
  while (path[length] != 0) ++length;
  const uintptr_t file = semihost(kOpen, (uintptr_t[]){(uintptr_t)path, mode, length});
  if (file == UINTPTR_MAX) board_fail("cannot open a file on the host");
  if (semihost(mode == kModeRead ? kRead : kWrite, (uintptr_t[]){file, (uintptr_t)data, bytes}) != 0)
    board_fail("a file is shorter than its tensor");
  semihost(kClose, &file);
}

void board_read_file(const char* path, void* data, size_t bytes) { transfer(path, kModeRead, data, bytes); }
void board_write_file(const char* path, const void* data, size_t bytes) {
  transfer(path, kModeWrite, data, bytes);
}

uint32_t board_nanoseconds(void) { return (UINT32_MAX - TIMER_VALUE) * kNanosecondsPerTick; }

int main(void);
extern char stack_top[];

/* QEMU loads each section where it runs, and starts with its memory zeroed. */
void reset(void) {
  COPROCESSOR_ACCESS |= 0xFU << 20; /* Turns the FPU on. */
  __asm__ volatile("dsb; isb" ::: "memory");
  TIMER_RELOAD = UINT32_MAX;
  TIMER_CONTROL = 1;
  stop(main() == 0 ? kExitSuccess : kExitFailure);
}

static void fault(void) { board_fail("the processor faulted"); }

__attribute__((section(".vectors"), used)) static const struct {
  char* stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
