// A sample program, in parts that each use one side of the runtime and check their own results.
//
// A part throws an Error if the runtime gives one, and a std::logic_error for a wrong result. It
// allocates nothing itself, so a std::bad_alloc can only have crossed the ABI.
#pragma once

#include <ostream>
#include <span>

#include "keyrail/sdk/call.h"

namespace keyrail::test {

struct Workload {
  const char* name;
  void (*run)(int lane);  // Threads that run it at once pass different lanes.
};
inline void PrintTo(const Workload& workload, std::ostream* out) { *out << workload.name; }

std::span<const Workload> Workloads();

// Throws a std::logic_error unless the elements add up to `expected`.
void RequireSum(const Tensor& x, double expected);

// [[1, 2, 3], [4, 5, 6]] in float32.
Tensor Example(const KrDevice* device = api->device_host());

// Pointwise operators, a view, a write and a product. For `Example` it adds up to kModelSum.
Tensor Model(const Tensor& x);
inline constexpr double kModelSum = 1232;

enum class Tracing : uint8_t { kReal, kFake, kSymbolic };
Value TraceModel(const Tensor& example, Tracing tracing, Tensor (*model)(const Tensor&) = Model);
Tensor Replay(const Value& graph, const Tensor& x);

// Keeps a fake mode pushed on both of its keys.
class FakeScope {
 public:
  explicit FakeScope(const Value& mode)
      : twins_(GetKey("fake_twins"), mode->as.object), fake_(GetKey("fake"), mode->as.object) {}

 private:
  ModeScope twins_;
  ModeScope fake_;
};

// Keeps a new stream current.
class StreamScope {
 public:
  explicit StreamScope(const KrDevice* device);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope() { api->error_free(api->stream_set_current(previous_.get())); }

  KrStream* get() const { return stream_.get(); }
  // Later work on the stream that was current waits for this one's work so far.
  void Join() const;

 private:
  Ref<KrStream> previous_;
  Ref<KrStream> stream_;
};

}  // namespace keyrail::test
