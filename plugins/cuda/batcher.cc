#include "plugins/cuda/batcher.h"

#include <bit>

namespace keyrail::cuda {
namespace {

// The GPU works on one batch while the host gathers the next.
constexpr size_t kBatchLength = 32;
constexpr size_t kMostProven = 4096;

// A library chooses its kernel by these.
std::vector<int64_t> ProblemAndAlignments(const LibraryCall& call) {
  std::vector<int64_t> words = call.problem;
  for (const void* address : call.addresses) {
    words.push_back(std::countr_zero(reinterpret_cast<uintptr_t>(address) | 256));
  }
  return words;
}

}  // namespace

Replay ReplayFromEnvironment() {
  const std::string text = Setting("KEYRAIL_CUDA_GRAPHS");
  if (text.empty() || text == "kernels") return Replay::kKernels;
  if (text == "all") return Replay::kAll;
  if (text == "off") return Replay::kOff;
  Fail(KR_ERROR_VALUE, "KEYRAIL_CUDA_GRAPHS must be off, kernels or all, not '", text, "'");
}

void Batcher::Run::Finish() {
  if (batcher->holder_ != this) return;
  const std::lock_guard lock(batcher->mutex_);
  if (batcher->holder_ == this) batcher->Flush();
}

std::unique_ptr<Batcher::Run>& Batcher::InnermostRun() {
  thread_local std::unique_ptr<Run> run;
  return run;
}

Batcher::Run* Batcher::CurrentRun() const {
  if (replay_ == Replay::kOff) return nullptr;
  Run* run = InnermostRun().get();
  while (run != nullptr && run->batcher != this) run = run->outer.get();
  return run;
}

void Batcher::Enter() {
  auto run = std::make_unique<Run>(this);
  run->outer = std::move(InnermostRun());
  InnermostRun() = std::move(run);
}

void Batcher::Leave() {
  const std::unique_ptr<Run> run = std::move(InnermostRun());
  if (run == nullptr) Fail(KR_ERROR_RUNTIME, "this thread has entered no graph");
  InnermostRun() = std::move(run->outer);
  run->Finish();
  RaiseFailureOf(run.get());
}

void Batcher::Launch(const std::shared_ptr<const Kernel>& kernel, const KrLaunch& launch) {
  if (launch.groups > INT32_MAX) {
    Fail(KR_ERROR_DEVICE, "a grid of ", launch.groups, " blocks is beyond CUDA's limit");
  }
  Run* run = CurrentRun();
  if (run == nullptr) return KernelParameters(*kernel, launch).Launch(Flushed());
  const std::lock_guard lock(mutex_);
  Hold(*run, KeptLaunch(kernel, launch));
}

void Batcher::Call(LibraryCall call) {
  Run* run = CurrentRun();
  const bool may_hold = run != nullptr && replay_ == Replay::kAll;
  std::vector<int64_t> kind = may_hold ? ProblemAndAlignments(call) : std::vector<int64_t>();
  gpu_.RetryIfFull([&] {
    const std::lock_guard lock(mutex_);
    if (may_hold && proven_.contains(kind)) return Hold(*run, std::move(call));
    Flush();
    RaiseFailureOf(run);
    call.run(stream_);
    if (!may_hold) return;
    if (proven_.size() == kMostProven) proven_.clear();
    proven_.insert(std::move(kind));
  });
}

CUstream Batcher::Flushed() {
  const Run* run = CurrentRun();
  if (run == nullptr && holder_ == nullptr) return stream_;
  const std::lock_guard lock(mutex_);
  Flush();
  RaiseFailureOf(run);
  return stream_;
}

void Batcher::DropGraphs() {
  const std::lock_guard lock(mutex_);
  graphs_.Clear();
}

void Batcher::Hold(Run& run, Work work) {
  if (holder_ != &run) Flush();
  RaiseFailureOf(&run);
  held_.push_back(std::move(work));
  holder_ = &run;
  if (held_.size() == kBatchLength) Flush();
}

void Batcher::Flush() {
  Run* run = holder_;
  if (run == nullptr) return;
  KrError* failure = Protect([&] {
    const ContextScope scope(gpu_);
    graphs_.Enqueue(held_, run->batches++, stream_);
  });
  if (failure != nullptr) run->failure.emplace(failure);
  held_.clear();
  holder_ = nullptr;  // Only now may other threads pass without the lock.
}

// Work has been lost, so this is never an error after which a caller tries again or another way.
void Batcher::RaiseFailureOf(const Run* run) {
  if (run != nullptr && run->failure) Fail(KR_ERROR_DEVICE, run->failure->what());
}

}  // namespace keyrail::cuda
