// One instance of the estimate key: tallies the calls that pass through it to fake mode.
#pragma once

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "plugins/estimate/memory.h"
#include "plugins/estimate/work.h"

namespace keyrail::estimate {

// Set once, when the plugin loads.
inline const KrKey* estimate_key = nullptr;

// What a graph has said of the calls that this thread makes next. See libs/contracts/estimate.h.
struct CallPlan {
  const KrObject* mode = nullptr;
  bool is_planned = false;
  bool is_whole = false;
  double unmoved_bytes = 0;
};

class Estimator {
 public:
  static constexpr char kTypeName[] = "estimator";

  // Every tensor is taken to be on `device`. Make it inside the fake mode that it will use.
  explicit Estimator(const KrDevice* device);

  // Counts a fake as an argument, and gives one like it on the device.
  Tensor AddArgument(KrTensor* fake);
  void Handle(const KrCall& call, const KrValue* args, KrValue* results);
  // What the service estimate::totals gives.
  Value Totals();

  // Null where a graph's plan would not count.
  const KrDevice* DeviceForPlan();
  Memory& memory() { return memory_; }

 private:
  // The work of one call that the program made, and of all that it decomposed into.
  struct Tally {
    std::vector<Work> launches;
    bool is_hypothetical = false;  // The device will not decompose it: only the FLOPs count.
    bool bounded = false;
    bool guessed = false;
  };
  struct Row {
    int64_t calls = 0;
    std::map<Work, int64_t> launches;  // Equal ones are kept once, with their number.
    bool bounded = false;
    bool guessed = false;
  };

  KrObject* self() { return ObjectOf(this); }
  void Infer(const KrCall& call, const KrValue* args, KrValue* results, Tally& tally);
  void AddWork(const Call& call, const CallPlan& plan, Tally& tally);
  bool TryDecomposition(const Call& call, Tally& tally);
  bool DeviceDecomposes(const KrOp* op);

  // The call whose decomposition this thread is running.
  static Tally*& Enclosing();

  const KrDevice* device_;
  Object fake_mode_;
  Memory memory_;
  std::mutex mutex_;
  std::map<const KrOp*, Row> rows_;
  std::map<const KrOp*, bool> decomposes_;
};

}  // namespace keyrail::estimate
