// CUDA's threads on the host.
#pragma once

#include <cstdint>
#include <functional>

namespace keyrail::stand_in {

// What a compiled kernel uses of the machine. host_compiler.cc declares it again, for the kernel.
struct Hardware {
  uint32_t thread;
  uint32_t block;
  void (*barrier)();
  uint32_t (*shuffle)(uint32_t mask, uint32_t value, int lane);
};

extern Hardware hardware;

// Runs `body` once for each thread of each block, one block at a time. A thread runs until it meets
// a barrier or a shuffle, and the order of threads and blocks changes from launch to launch, so
// that a missing barrier shows. It aborts if threads wait for one that never comes.
void RunGrid(uint32_t blocks, uint32_t threads, const std::function<void()>& body);

}  // namespace keyrail::stand_in
