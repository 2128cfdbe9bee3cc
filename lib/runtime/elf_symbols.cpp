// The symbols that an ELF module defines for itself.

// lib/link replaces the placeholder with the payload after linking.
asm(R"(
  .pushsection .kiln.payload, "a"
  .globl kiln_payload
  .hidden kiln_payload
  .balign 8
kiln_payload:
  .byte 0
  .popsection

  .pushsection .text
  .globl kiln_code_origin
  .hidden kiln_code_origin
kiln_code_origin:
  .popsection
)");

// Never called, but the vtable of an abstract class names it.
extern "C" void __cxa_pure_virtual() {}
