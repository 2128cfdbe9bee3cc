// The part of Windows's kernel32.dll that the runtime calls. test/wine holds it against <windows.h>.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace kiln::runtime::kernel32 {

using Handle = void*;
using Dword = unsigned long;

/// GROUP_AFFINITY
struct GroupMask {
  uint64_t processors;
  uint16_t group, reserved[3];
};
/// SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, for a core.
struct CoreRecord {
  Dword relationship, bytes;
  uint8_t details[24];
  GroupMask mask;
};

constexpr Dword kZeroMemory = 0x8, kCommitAndReserve = 0x3000, kRelease = 0x8000;
constexpr Dword kPageReadOnly = 0x2, kPageReadWrite = 0x4, kMapRead = 0x4;
constexpr Dword kGenericRead = 0x80000000, kGenericWrite = 0x40000000, kShareAll = 0x7;
constexpr Dword kCreateAlways = 2, kOpenExisting = 3;
constexpr Dword kForever = 0xffffffff, kStackIsReserved = 0x10000;
constexpr Dword kModuleFromAddress = 0x4, kKeepReferenceCount = 0x2, kSearchSystem32 = 0x800;
constexpr Dword kUtf8 = 65001, kShortPathLimit = 260;
constexpr int kRelationCore = 0;

// X(result, name, parameters...)
#define KILN_KERNEL32_FUNCTIONS(X)                                                                 \
  X(void, AcquireSRWLockExclusive, void**)                                                         \
  X(int, CloseHandle, Handle)                                                                      \
  X(Handle, CreateFileMappingW, Handle, void*, Dword, Dword, Dword, const wchar_t*)                \
  X(Handle, CreateFileW, const wchar_t*, Dword, Dword, void*, Dword, Dword, Handle)                \
  X(Handle, CreateThread, void*, size_t, void* (*)(void*), void*, Dword, Dword*)                   \
  X(Handle, GetCurrentProcess)                                                                     \
  X(Dword, GetCurrentProcessId)                                                                    \
  X(Handle, GetCurrentThread)                                                                      \
  X(int, GetFileSizeEx, Handle, int64_t*)                                                          \
  X(Dword, GetFinalPathNameByHandleW, Handle, wchar_t*, Dword, Dword)                              \
  X(Dword, GetFullPathNameW, const wchar_t*, Dword, wchar_t*, wchar_t**)                           \
  X(int, GetLogicalProcessorInformationEx, int, void*, Dword*)                                     \
  X(Dword, GetModuleFileNameW, Handle, wchar_t*, Dword)                                            \
  X(int, GetModuleHandleExW, Dword, const void*, Handle*)                                          \
  X(void*, GetProcAddress, Handle, const char*)                                                    \
  X(int, GetProcessAffinityMask, Handle, uint64_t*, uint64_t*)                                     \
  X(Handle, GetProcessHeap)                                                                        \
  X(unsigned, GetSystemDirectoryW, wchar_t*, unsigned)                                             \
  X(void, GetSystemTimePreciseAsFileTime, uint64_t*)                                               \
  X(int, GetThreadGroupAffinity, Handle, GroupMask*)                                               \
  X(uint64_t, GetTickCount64)                                                                      \
  X(void*, HeapAlloc, Handle, Dword, size_t)                                                       \
  X(int, HeapFree, Handle, Dword, void*)                                                           \
  X(Handle, LoadLibraryExW, const wchar_t*, Handle, Dword)                                         \
  X(void*, MapViewOfFile, Handle, Dword, Dword, Dword, size_t)                                     \
  X(int, MultiByteToWideChar, unsigned, Dword, const char*, int, wchar_t*, int)                    \
  X(int, QueryPerformanceCounter, int64_t*)                                                        \
  X(int, QueryPerformanceFrequency, int64_t*)                                                      \
  X(int, ReadFile, Handle, void*, Dword, Dword*, void*)                                            \
  X(void, ReleaseSRWLockExclusive, void**)                                                         \
  X(int, SetThreadGroupAffinity, Handle, const GroupMask*, GroupMask*)                             \
  X(int, SleepConditionVariableSRW, void**, void**, Dword, Dword)                                  \
  X(int, UnmapViewOfFile, const void*)                                                             \
  X(void*, VirtualAlloc, void*, size_t, Dword, Dword)                                              \
  X(int, VirtualFree, void*, size_t, Dword)                                                        \
  X(Dword, WaitForSingleObject, Handle, Dword)                                                     \
  X(void, WakeAllConditionVariable, void**)                                                        \
  X(int, WideCharToMultiByte, unsigned, Dword, const wchar_t*, int, char*, int, const char*, int*) \
  X(int, WriteFile, Handle, const void*, Dword, Dword*, void*)

}  // namespace kiln::runtime::kernel32
