// What one device's run has found so far. It is shared with the workers, and survives their
// crashes.
#pragma once

#include <string>
#include <vector>

#include "conformance/options.h"
#include "conformance/process.h"

namespace keyrail::conformance {

// What became of a call, or of a task as a whole.
enum Verdict : int {
  kNative,
  kDecomposed,
  kFallback,
  kNoKernel,  // A view, an empty result, or a plain copy of bytes.
  kRejected,  // Invalid, and refused as the CPU refuses it.
  kWrong,
  kSkipped,
  kNoSamples,
  kPassed,  // Of a check of the contract, or of a graph.
  kNumVerdicts,
};

struct Task {
  enum Kind { kContract, kOperator, kGraph };

  std::string name;
  Kind kind;
  int graph = 0;  // Its number.
};

struct Tally {
  int64_t calls[kNumVerdicts];
  int64_t calls_through_cpu[kNumVerdicts];
  int64_t parts;  // Those that ran, in both forms of a graph.
  SharedText why_skipped;
  // A kernel that has been found wrong. Later tasks do without it, and are not blamed for it.
  SharedText set_aside;
};

// Where the worker is.
struct Position {
  std::atomic<uint64_t> steps;
  std::atomic<size_t> task;
  bool busy;   // It has begun that task, and not finished it.
  int sample;  // Or -1.
  Form form;
  SharedText call;
  SharedText stage;    // "in the kernel for add"
  SharedText kernels;  // Those of the device that this call has run.
  SharedText suspect;  // The one to blame for a crash now.
};

struct Failure {
  size_t task;
  int sample;
  Form form;
  std::string call;
  std::string kernels;
  std::string message;
};

// How often the calls of one task made `op` go through the CPU.
struct RoundTrips {
  size_t task;
  std::string op;
  int64_t count;
};

class Ledger {
 public:
  explicit Ledger(std::vector<Task> all);

  // These three are of the current task.
  Tally& tally() const { return tallies[position.task]; }
  void Fail(const std::string& message) const;
  void AddRoundTrips(const std::string& op, int64_t count) const;

  // Forgets the last call, and tells the watchdog.
  void Step(int sample = -1, Form form = Form::kPlain) const;

  std::vector<Failure> Failures() const;
  std::vector<RoundTrips> AllRoundTrips() const;

  const std::vector<Task> tasks;
  const std::span<Tally> tallies;
  Position& position;

 private:
  Journal failures_;
  Journal round_trips_;
};

}  // namespace keyrail::conformance
