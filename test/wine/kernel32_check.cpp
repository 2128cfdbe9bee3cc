// Compiles only if lib/runtime/kernel32.h agrees with MinGW's <windows.h>.
#include <windows.h>

#include <type_traits>

#include "lib/runtime/kernel32.h"

namespace kiln::runtime::kernel32 {

template <typename A, typename B>
constexpr bool kPassedAlike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <>
constexpr bool kPassedAlike<void, void> = true;

template <typename Ours, typename Theirs>
constexpr bool kCalledAlike = false;
template <typename A, typename... As, typename B, typename... Bs>
constexpr bool kCalledAlike<A(As...), B(Bs...)> = kPassedAlike<A, B> && (kPassedAlike<As, Bs> && ...);

#define KILN_COMPARE(Result, name, ...) static_assert(kCalledAlike<Result(__VA_ARGS__), decltype(name)>);
KILN_KERNEL32_FUNCTIONS(KILN_COMPARE)

static_assert(sizeof(GroupMask) == sizeof(GROUP_AFFINITY) &&
              offsetof(GroupMask, group) == offsetof(GROUP_AFFINITY, Group));
static_assert(offsetof(CoreRecord, bytes) == offsetof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, Size));
static_assert(offsetof(CoreRecord, mask) ==
              offsetof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, Processor.GroupMask));
static_assert(sizeof(SRWLOCK) == sizeof(void*) && sizeof(CONDITION_VARIABLE) == sizeof(void*));

static_assert(kZeroMemory == HEAP_ZERO_MEMORY && kCommitAndReserve == (MEM_COMMIT | MEM_RESERVE));
static_assert(kRelease == MEM_RELEASE && kMapRead == FILE_MAP_READ);
static_assert(kPageReadOnly == PAGE_READONLY && kPageReadWrite == PAGE_READWRITE);
static_assert(kGenericRead == GENERIC_READ && kGenericWrite == GENERIC_WRITE);
static_assert(kShareAll == (FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE));
static_assert(kCreateAlways == CREATE_ALWAYS && kOpenExisting == OPEN_EXISTING);
static_assert(kForever == INFINITE && kStackIsReserved == STACK_SIZE_PARAM_IS_A_RESERVATION);
static_assert(kModuleFromAddress == GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS);
static_assert(kKeepReferenceCount == GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT);
static_assert(kSearchSystem32 == LOAD_LIBRARY_SEARCH_SYSTEM32);
static_assert(kUtf8 == CP_UTF8 && kShortPathLimit == MAX_PATH && kRelationCore == RelationProcessorCore);

}  // namespace kiln::runtime::kernel32
