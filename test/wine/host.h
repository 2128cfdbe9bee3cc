/* What the Windows programs of these tests share. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

#include "kiln/module.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(2)))

static inline const KilnApi* api_of(HMODULE library) {
  REQUIRE(library != NULL);
  return ((KilnEntryPoint)(void*)GetProcAddress(library, KILN_ENTRY_POINT))(KILN_ABI_VERSION);
}

/* Ends the program with status 1 and the module's message, unless all is well. */
static inline void check(const KilnApi* api, KilnContext* const* context, KilnStatus status) {
  if (status == KILN_OK) return;
  printf("status %d: %s\n", status, api->last_error(*context));
  exit(1);
}
