// The state of a pretended machine with two GPUs, behind the stand-ins for NVIDIA's libraries.
// Queued work runs only when something waits for it, so a missing wait reads stale memory.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

struct CUctx_st;

struct CUstream_st {
  CUcontext context;
  bool is_blocking = true;
  std::deque<std::function<void()>> work;
  std::optional<std::vector<std::function<void()>>> captured;
  uint64_t finished = 0;

  uint64_t end() const { return finished + work.size(); }
  void RunUntil(uint64_t position);
};

namespace keyrail::stand_in {

// One call of a library: it holds the machine's lock, and may have been told to fail.
class Entry {
 public:
  explicit Entry(const char* function);

  int failure() const { return failure_; }

 private:
  std::lock_guard<std::recursive_mutex> lock_;
  int failure_ = 0;
};

#define KEYRAIL_ENTER(Status)                       \
  const ::keyrail::stand_in::Entry entry(__func__); \
  if (entry.failure() != 0) return static_cast<Status>(entry.failure())

#define KEYRAIL_ENTER_CONTEXT() \
  KEYRAIL_ENTER(CUresult);      \
  if (CurrentContext() == nullptr) return CUDA_ERROR_INVALID_CONTEXT

// For misuse that the real thing would not report.
[[noreturn]] void Die(const char* why);

// A number from the environment.
int Setting(const char* name, int otherwise);
inline int Capability() { return Setting("STAND_IN_CAPABILITY", 90); }
// The folder in STAND_IN_RECORD, or null. With one, sources are only written there, and no kernel
// runs.
const char* RecordingFolder();

// Adds work to a stream of the current context, or to its capture.
CUresult Enqueue(CUstream stream, std::function<void()> work);

// Null if the thread has none.
CUcontext CurrentContext();

// Whether the bytes are inside one allocation of the context.
bool IsAllocated(CUcontext context, const void* address, size_t nbytes);

}  // namespace keyrail::stand_in
