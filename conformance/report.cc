#include "conformance/report.h"

#include <algorithm>
#include <map>

#include "conformance/run.h"
#include "keyrail/sdk/error.h"

namespace keyrail::conformance {
namespace {

Verdict VerdictOf(const Tally& tally) {
  for (const Verdict verdict : {kWrong, kNoSamples, kPassed, kNative, kFallback, kDecomposed,
                                kNoKernel, kSkipped, kRejected}) {
    if (tally.calls[verdict] > 0) return verdict;
  }
  return kSkipped;
}

std::vector<std::string> FlagsToRepeat(const Options& options, const Task& task,
                                       const Failure& failure) {
  const bool is_operator = task.kind == Task::kOperator;
  if (task.kind == Task::kGraph) {
    return {"--graph", Concat(task.graph), "--seed", Concat(options.seed)};
  }
  if (is_operator && failure.sample >= 0) {
    return {"--op",   task.name,           "--sample", std::to_string(failure.sample),
            "--form", NameOf(failure.form)};
  }
  if (task.name != kExitTask || is_operator) {
    return {is_operator ? "--op" : "--contract", task.name};
  }
  std::vector<std::string> flags;
  for (const std::string& name : options.operators) flags.insert(flags.end(), {"--op", name});
  for (const std::string& name : options.contracts) flags.insert(flags.end(), {"--contract", name});
  if (options.selects_graphs) {
    flags.insert(flags.end(), {"--graph", options.graph ? Concat(*options.graph) : "*"});
  }
  if (options.num_graphs) flags.insert(flags.end(), {"--graphs", Concat(*options.num_graphs)});
  if (options.seed != 0) flags.insert(flags.end(), {"--seed", Concat(options.seed)});
  if (options.quick) flags.emplace_back("--quick");
  return flags;
}

std::vector<Suggestion> Suggest(const Ledger& ledger) {
  std::map<std::string, Suggestion> by_name;
  for (const RoundTrips& trips : ledger.AllRoundTrips()) {
    Suggestion& suggestion = by_name[trips.op];
    suggestion.op = trips.op;
    suggestion.round_trips += trips.count;
    suggestion.callers.push_back(ledger.tasks[trips.task].name);
  }
  for (size_t i = 0; i < ledger.tasks.size(); ++i) {
    const auto found = by_name.find(ledger.tasks[i].name);
    if (found != by_name.end()) found->second.has_kernel = ledger.tallies[i].calls[kNative] > 0;
    // The fallbacks of a kernel that was set aside are the kit's doing.
    by_name.erase(ledger.tallies[i].set_aside.get());
  }
  std::vector<Suggestion> all;
  for (auto& [name, suggestion] : by_name) {
    std::ranges::sort(suggestion.callers);
    all.push_back(std::move(suggestion));
  }
  std::ranges::stable_sort(all, std::greater(), &Suggestion::round_trips);
  return all;
}

void CountGraph(const Finding& finding, GraphTotal& total) {
  const bool skipped = finding.verdict == kSkipped;
  ++(skipped ? total.skipped : total.ran);
  total.with_parts += finding.tally->parts > 0 ? 1 : 0;
  total.parts += finding.tally->parts;
  if (skipped) total.why_skipped = finding.tally->why_skipped.get();
}

}  // namespace

Report MakeReport(const Options& options, const Target& target, const Ledger& ledger,
                  double seconds) {
  Report report = {target.label, seconds};
  if (!options.selects()) report.graph_total.why_skipped = target.why_no_graphs;
  const std::vector<Failure> failures = ledger.Failures();
  for (size_t i = 0; i < ledger.tasks.size(); ++i) {
    const Task& task = ledger.tasks[i];
    const Tally& tally = ledger.tallies[i];
    Finding finding = {task.name, VerdictOf(tally), &tally};
    for (const Failure& failure : failures) {
      if (failure.task != i) continue;
      finding.failures.emplace_back(
          failure, CommandFor(options, target.label, FlagsToRepeat(options, task, failure)));
    }
    report.ok &= finding.verdict != kWrong;
    if (task.kind == Task::kGraph) CountGraph(finding, report.graph_total);
    if (task.kind == Task::kOperator) {
      ++report.totals[finding.verdict].operators;
      for (const Verdict verdict : kOperatorVerdicts) {
        report.totals[verdict].calls += verdict != kNoSamples ? tally.calls[verdict] : 0;
        report.totals[verdict].calls_through_cpu += tally.calls_through_cpu[verdict];
      }
    }
    (task.kind == Task::kOperator ? report.operators
     : task.kind == Task::kGraph  ? report.graphs
                                  : report.contract)
        .push_back(std::move(finding));
  }
  std::ranges::sort(report.operators, {}, &Finding::name);
  report.suggestions = Suggest(ledger);
  return report;
}

}  // namespace keyrail::conformance
