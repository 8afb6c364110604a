#include "plugins/cuda/testing/threads.h"

#include <ucontext.h>

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "plugins/cuda/testing/machine.h"

namespace keyrail::stand_in {
namespace {

constexpr uint32_t kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;

// It runs threads one after another, and stays with one that has to wait.
struct Fiber {
  void* resume_at[5];
  bool started = false;
  uint32_t thread = 0;
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
};

struct Warp {
  std::vector<Fiber*> waiting;
  // The last shuffle's values stay while the first threads post those of the next.
  uint32_t values[2][kWarp];
  uint32_t shuffles = 0;
};

// The driver's lock covers this.
struct Block {
  const std::function<void()>* body;
  bool backwards = false;
  uint32_t threads;
  uint32_t started;
  uint32_t finished;
  Fiber* running;
  void* scheduler[5];
  std::vector<Fiber*> idle;
  std::vector<Fiber*> ready;
  std::vector<Fiber*> at_barrier;
  Warp warps[1024 / kWarp];
  std::deque<Fiber> fibers;
} block;

// Unlike swapcontext, the built-in jumps make no system call.
[[gnu::noinline, noreturn]] void Jump(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void Suspend() {
  if (__builtin_setjmp(block.running->resume_at) == 0) Jump(block.scheduler);
}

void RunThreads() {
  Fiber* self = block.running;
  while (true) {
    while (block.started < block.threads && block.ready.empty()) {
      const uint32_t turn = block.started++;
      hardware.thread = self->thread = block.backwards ? block.threads - 1 - turn : turn;
      (*block.body)();
      ++block.finished;
    }
    block.idle.push_back(self);
    Suspend();
  }
}

[[gnu::noinline, noreturn]] void Enter(Fiber& fiber) {
  if (std::exchange(fiber.started, true)) Jump(fiber.resume_at);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, RunThreads, 0);
  setcontext(&context);
  Die("cannot start a fiber");
}

[[gnu::noinline]] void Resume(Fiber* fiber) {
  block.running = fiber;
  hardware.thread = fiber->thread;
  if (__builtin_setjmp(block.scheduler) == 0) Enter(*block.running);
}

Fiber* TakeLast(std::vector<Fiber*>& fibers) {
  Fiber* fiber = fibers.back();
  fibers.pop_back();
  return fiber;
}

void RunBlock() {
  block.started = block.finished = 0;
  while (block.finished < block.threads) {
    if (!block.ready.empty()) {
      Resume(TakeLast(block.ready));
    } else if (block.started < block.threads) {
      Resume(block.idle.empty() ? &block.fibers.emplace_back() : TakeLast(block.idle));
    } else {
      Die("threads wait at a barrier or a shuffle that others have not reached");
    }
  }
}

// The last of `count` to come frees the others, and goes on first.
void Meet(std::vector<Fiber*>& waiting, uint32_t count) {
  if (waiting.size() + 1 < count) {
    waiting.push_back(block.running);
    return Suspend();
  }
  block.ready.insert(block.ready.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void Barrier() { Meet(block.at_barrier, block.threads); }

uint32_t Shuffle(uint32_t mask, uint32_t value, int lane) {
  if (mask != ~0U) Die("only whole warps can shuffle here");
  Warp& warp = block.warps[hardware.thread / kWarp];
  uint32_t* values = warp.values[warp.shuffles % 2];
  values[hardware.thread % kWarp] = value;
  if (warp.waiting.size() + 1 == kWarp) ++warp.shuffles;
  Meet(warp.waiting, kWarp);
  return values[lane % kWarp];
}

}  // namespace

Hardware hardware = {0, 0, Barrier, Shuffle};

void RunGrid(uint32_t blocks, uint32_t threads, const std::function<void()>& body) {
  block.body = &body;
  block.backwards = !block.backwards;
  block.threads = threads;
  for (uint32_t turn = 0; turn < blocks; ++turn) {
    hardware.block = block.backwards ? blocks - 1 - turn : turn;
    RunBlock();
  }
}

}  // namespace keyrail::stand_in
