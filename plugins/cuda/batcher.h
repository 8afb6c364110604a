// The way by which all work reaches a stream. While a thread runs a compiled graph, its work is
// held back and queued in batches, which can become CUDA graphs. Anything else that uses the
// stream, on any thread, first queues what is held. So the driver sees all work in the order of the
// calls.
#pragma once

#include <optional>
#include <set>

#include "plugins/cuda/graph_cache.h"

namespace keyrail::cuda {

// Immortal, and safe for threads. The GPU's context has to be current.
class Batcher {
 public:
  Batcher(Gpu& gpu, CUstream stream) : gpu_(gpu), stream_(stream), graphs_(gpu) {}

  void Launch(const std::shared_ptr<const Kernel>& kernel, const KrLaunch& launch);
  // No two calls overlap. One is held back only if its like has worked, so that it can decline.
  void Call(LibraryCall call);
  // The stream, with all work so far queued on it.
  CUstream Flushed();

  // This thread's work is held back between these two. The pairs of all streams have to nest.
  void Enter();
  static void Leave();

  void DropGraphs();

 private:
  struct Run {
    Batcher* batcher;
    std::unique_ptr<Run> outer;
    // These are under the batcher's lock.
    int64_t batches = 0;
    std::optional<Error> failure;  // Of its held work, which another thread may have queued.
  };

  static std::unique_ptr<Run>& InnermostRun();
  Run* CurrentRun() const;
  // The rest need the lock.
  void Hold(Run& run, Work work);
  void Flush();
  static void RaiseFailureOf(const Run* run);

  Gpu& gpu_;
  CUstream stream_;
  std::mutex mutex_;
  std::atomic<Run*> holder_ = nullptr;  // Whose work is held, if any is.
  std::vector<Work> held_;
  std::set<std::vector<int64_t>> proven_;  // Problems and alignments with which a call has worked.
  GraphCache graphs_;
};

}  // namespace keyrail::cuda
