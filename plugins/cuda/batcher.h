// The way by which all work reaches a stream. While a thread runs a compiled graph, its work is
// held back and queued in batches, which can become CUDA graphs. Anything else that uses the
// stream, on any thread, first queues what is held. So the driver sees all work in the order of the
// calls.
#pragma once

#include <optional>
#include <set>

#include "plugins/cuda/graph_cache.h"

namespace keyrail::cuda {

// What may go into CUDA graphs. A library's call gets there only by a capture, during which CUDA
// lets no thread wait for the whole device. So that is done only on request.
enum class Replay : uint8_t { kOff, kKernels, kAll };

Replay ReplayFromEnvironment();

// Immortal, and safe for threads. The GPU's context has to be current.
class Batcher {
 public:
  Batcher(Gpu& gpu, CUstream stream) : gpu_(gpu), stream_(stream), graphs_(gpu) {}

  void Launch(const std::shared_ptr<const Kernel>& kernel, const KrLaunch& launch);
  // No two calls overlap. One is held back only under kAll, and only if its like has worked, so
  // that it can decline.
  void Call(LibraryCall call);
  // The stream, with all work so far queued on it.
  CUstream Flushed();

  // This thread's work is held back between these two. The pairs of all streams have to nest.
  void Enter();
  static void Leave();

  void set_replay(Replay replay) { replay_ = replay; }
  void DropGraphs();

 private:
  struct Run {
    explicit Run(Batcher* owner) : batcher(owner) {}
    ~Run() { Finish(); }  // Its thread may end without leaving it.
    void Finish();

    Batcher* batcher;
    std::unique_ptr<Run> outer;
    // These are under the batcher's lock.
    int64_t batches = 0;
    std::optional<Error> failure;  // Of its held work, which another thread may have queued.
  };

  static std::unique_ptr<Run>& InnermostRun();
  Run* CurrentRun() const;  // Null if this thread's work is not to be held back.
  // The rest need the lock.
  void Hold(Run& run, Work work);
  void Flush();
  static void RaiseFailureOf(const Run* run);

  Gpu& gpu_;
  CUstream stream_;
  std::atomic<Replay> replay_ = Replay::kOff;
  std::mutex mutex_;
  std::atomic<Run*> holder_ = nullptr;  // Whose work is held, if any is.
  std::vector<Work> held_;
  std::set<std::vector<int64_t>> proven_;  // Problems and alignments with which a call has worked.
  GraphCache graphs_;
};

}  // namespace keyrail::cuda
