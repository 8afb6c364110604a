#include "tests/hardening/heap.h"

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <iterator>
#include <new>

// The allocator underneath: AddressSanitizer's if it is there, or else the C library's.
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* block, size_t size);
void* __libc_memalign(size_t alignment, size_t size);
void __libc_free(void* block);
[[gnu::weak]] void* __interceptor_malloc(size_t size);
[[gnu::weak]] void* __interceptor_calloc(size_t count, size_t size);
[[gnu::weak]] void* __interceptor_realloc(void* block, size_t size);
[[gnu::weak]] void* __interceptor_memalign(size_t alignment, size_t size);
[[gnu::weak]] void __interceptor_free(void* block);
}
#define UNDERLYING(name) (__interceptor_##name != nullptr ? __interceptor_##name : __libc_##name)

namespace keyrail::test {
namespace {

std::atomic<int64_t> live_blocks = 0;
std::atomic<int64_t> live_bytes = 0;
std::atomic<bool> is_short = false;
std::atomic<bool> lasts = false;
std::atomic<int64_t> successes_left = 0;
Backtrace* first_failure = nullptr;
thread_local bool is_spared = false;

struct Addresses {
  uintptr_t begin;
  uintptr_t end;
};

// All zeros until this file's initialisers run, and nothing is counted before that.
const Addresses loader = [] {
  Addresses found = {getauxval(AT_BASE), 0};
  const auto* header = reinterpret_cast<const ElfW(Ehdr)*>(found.begin);
  const auto* segments = reinterpret_cast<const ElfW(Phdr)*>(found.begin + header->e_phoff);
  for (int i = 0; i < header->e_phnum; ++i) {
    found.end = std::max(found.end, found.begin + segments[i].p_vaddr + segments[i].p_memsz);
  }
  return found;
}();

void Count(void* block, int change, const void* caller) {
  const auto from = reinterpret_cast<uintptr_t>(caller);
  if (block == nullptr || loader.end == 0 || (from >= loader.begin && from < loader.end)) return;
  live_blocks += change;
  live_bytes += change * static_cast<int64_t>(malloc_usable_size(block));
}

_Unwind_Reason_Code NoteFrame(_Unwind_Context* frame, void* /*unused*/) {
  Backtrace& trace = *first_failure;
  trace.frames[trace.size++] = reinterpret_cast<void*>(_Unwind_GetIP(frame));
  return trace.size < std::ssize(trace.frames) ? _URC_NO_REASON : _URC_END_OF_STACK;
}

template <typename Make>
void* Allocate(const void* caller, Make make) {
  if (is_short && !is_spared) {
    const int64_t left = successes_left--;
    if (left == 0) _Unwind_Backtrace(NoteFrame, nullptr);
    if (left == 0 || (left < 0 && lasts)) {
      errno = ENOMEM;
      return nullptr;
    }
  }
  void* block = make();
  Count(block, 1, caller);
  return block;
}

void* OrThrow(void* block) { return block != nullptr ? block : throw std::bad_alloc(); }

}  // namespace

HeapUsage LiveHeap() { return {live_blocks, live_bytes}; }

void StartShortage(int64_t successes, Shortage shortage, Backtrace& where) {
  where.size = 0;
  first_failure = &where;
  successes_left = successes;
  lasts = shortage == Shortage::kLasting;
  is_short = true;
}

bool EndShortage() {
  is_short = false;
  return successes_left < 0;
}

}  // namespace keyrail::test

using keyrail::test::Allocate;
using keyrail::test::Count;
using keyrail::test::OrThrow;

#define REPLACEMENT extern "C" [[gnu::visibility("default"), gnu::noinline]]
#define CALLER __builtin_return_address(0)

REPLACEMENT void* malloc(size_t size) noexcept {
  return Allocate(CALLER, [&] { return UNDERLYING(malloc)(size); });
}

REPLACEMENT void* calloc(size_t count, size_t size) noexcept {
  return Allocate(CALLER, [&] { return UNDERLYING(calloc)(count, size); });
}

REPLACEMENT void* realloc(void* block, size_t size) noexcept {
  return Allocate(CALLER, [&, caller = CALLER] {
    Count(block, -1, caller);
    return UNDERLYING(realloc)(block, size);
  });
}

REPLACEMENT void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return Allocate(CALLER, [&] { return UNDERLYING(memalign)(alignment, size); });
}

REPLACEMENT int posix_memalign(void** out, size_t alignment, size_t size) noexcept {
  void* block = aligned_alloc(alignment, size);
  if (block == nullptr) return ENOMEM;
  *out = block;
  return 0;
}

REPLACEMENT void free(void* block) noexcept {
  Count(block, -1, CALLER);
  UNDERLYING(free)(block);
}

// AddressSanitizer asks this as each thread starts, and aborts if it fails.
REPLACEMENT int pthread_getattr_np(pthread_t thread, pthread_attr_t* attributes) noexcept {
  keyrail::test::is_spared = true;
  const auto next = reinterpret_cast<decltype(&pthread_getattr_np)>(dlsym(RTLD_NEXT, __func__));
  const int status = next(thread, attributes);
  keyrail::test::is_spared = false;
  return status;
}

// The C++ library's would call the functions above, but AddressSanitizer's would not.
void* operator new(size_t size) { return OrThrow(malloc(size)); }
void* operator new[](size_t size) { return OrThrow(malloc(size)); }
void* operator new(size_t size, const std::nothrow_t&) noexcept { return malloc(size); }
void* operator new[](size_t size, const std::nothrow_t&) noexcept { return malloc(size); }
void* operator new(size_t size, std::align_val_t alignment) {
  return OrThrow(aligned_alloc(static_cast<size_t>(alignment), size));
}
void* operator new[](size_t size, std::align_val_t alignment) {
  return operator new(size, alignment);
}
void operator delete(void* block) noexcept { free(block); }
void operator delete[](void* block) noexcept { free(block); }
void operator delete(void* block, size_t) noexcept { free(block); }
void operator delete[](void* block, size_t) noexcept { free(block); }
void operator delete(void* block, std::align_val_t) noexcept { free(block); }
void operator delete[](void* block, std::align_val_t) noexcept { free(block); }
void operator delete(void* block, size_t, std::align_val_t) noexcept { free(block); }
void operator delete[](void* block, size_t, std::align_val_t) noexcept { free(block); }
