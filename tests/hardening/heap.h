// Replaces the process's malloc and operator new, to count what is live and to make them fail.
#pragma once

#include <cstdint>

namespace keyrail::test {

// It leaves out the dynamic loader's blocks, which the C library keeps for later threads.
struct HeapUsage {
  int64_t blocks;
  int64_t bytes;
};
HeapUsage LiveHeap();

enum class Shortage : uint8_t { kOnce, kLasting };

struct Backtrace {
  void* frames[24];
  int size;
};

// Lets `successes` more allocations through, on any thread, and fails the next, whose
// backtrace goes to `where`.
void StartShortage(int64_t successes, Shortage shortage, Backtrace& where);
// Returns whether any allocation failed.
bool EndShortage();

}  // namespace keyrail::test
