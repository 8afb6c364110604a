// The findings for one device, and the two ways to print them.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "conformance/ledger.h"
#include "conformance/survey.h"

namespace keyrail::conformance {

inline constexpr const char* kVerdictNames[kNumVerdicts] = {"native",    "decomposed", "fallback",
                                                            "no kernel", "rejected",   "wrong",
                                                            "skipped",   "no samples", "passed"};
// Those that an operator, or a call of one, can get.
inline constexpr Verdict kOperatorVerdicts[] = {kNative,   kDecomposed, kFallback, kNoKernel,
                                                kRejected, kWrong,      kSkipped,  kNoSamples};

struct Finding {
  std::string name;
  Verdict verdict;
  const Tally* tally;
  std::vector<std::pair<Failure, std::string>> failures;  // Each with the command that repeats it.
};

struct Suggestion {
  std::string op;
  int64_t round_trips = 0;
  std::vector<std::string> callers;
  bool has_kernel = false;  // One that takes only some of the calls.
};

struct Total {
  int64_t operators = 0;
  int64_t calls = 0;
  int64_t calls_through_cpu = 0;
};

// What became of the random graphs.
struct GraphTotal {
  int64_t ran = 0;
  int64_t with_parts = 0;
  int64_t parts = 0;
  int64_t skipped = 0;
  std::string why_skipped;  // Also if there were none to run.
};

struct Report {
  std::string device;
  double seconds;
  std::vector<Finding> contract;
  std::vector<Finding> operators;  // By name.
  std::vector<Finding> graphs;
  GraphTotal graph_total;
  std::array<Total, kNumVerdicts> totals;
  std::vector<Suggestion> suggestions;  // The best first.
  bool ok = true;
};

// It borrows from the ledger.
Report MakeReport(const Options& options, const Target& target, const Ledger& ledger,
                  double seconds);

// Shows at most `failures_each` of one operator's failures.
std::string FormatText(const Report& report, size_t failures_each);
std::string FormatJson(const Report& report);

}  // namespace keyrail::conformance
