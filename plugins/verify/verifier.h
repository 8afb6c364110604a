// The watcher that holds each kernel and each compiled part of one device against the CPU.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "plugins/verify/program.h"

namespace keyrail::verify {

struct Counts {
  std::atomic<int64_t> kernels = 0;
  std::atomic<int64_t> parts = 0;
  std::mutex mutex;
  std::map<std::string, int64_t> unchecked;  // By name, under the mutex.
};

struct Verifier {
  void Watch(const KrActivity& activity) const;

  const KrDevice* device;
  std::string folder;  // For SaveCall.
  Value on_fault;      // None, or a function for `python::call`.
  std::shared_ptr<Counts> counts;

 private:
  [[noreturn]] void Report(const KrActivity& activity, const Program& program,
                           const Tensors& inputs, const std::string& difference) const;
};

}  // namespace keyrail::verify
