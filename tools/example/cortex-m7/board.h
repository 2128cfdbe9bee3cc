/* The MPS2 AN500 board as QEMU emulates it. Files and messages reach the host through semihosting. */
#ifndef BOARD_H_
#define BOARD_H_

#include <stddef.h>
#include <stdint.h>

void board_print(const char* text);
void board_print_number(uint32_t number);
_Noreturn void board_fail(const char* message);

/* Each fails unless it moves all the bytes. */
void board_read_file(const char* path, void* data, size_t bytes);
void board_write_file(const char* path, const void* data, size_t bytes);

/* Nanoseconds since reset. Under QEMU's `-icount shift=0`, each is one instruction. */
uint32_t board_nanoseconds(void);

#endif
