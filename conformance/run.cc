#include "conformance/run.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "conformance/contract.h"
#include "conformance/graphs/check.h"
#include "conformance/operators.h"
#include "conformance/watcher.h"

namespace keyrail::conformance {
namespace {

// A step of a graph may compile many kernels.
constexpr double kGraphPatience = 5;
// One flaw usually spoils many graphs, and each failure costs a search and a new worker.
constexpr int kMostWrongGraphs = 3;

std::vector<Clause> AllClauses() {
  std::vector<Clause> all(MemoryClauses().begin(), MemoryClauses().end());
  all.insert(all.end(), StreamClauses().begin(), StreamClauses().end());
  return all;
}

Clause ClauseOf(const Task& task) {
  const std::vector<Clause> all = AllClauses();
  return *std::ranges::find_if(all, [&](const Clause& clause) { return clause.name == task.name; });
}

void Choose(const std::vector<std::string>& names, const std::vector<std::string>& patterns,
            bool all, Task::Kind kind, std::vector<Task>& tasks) {
  const auto matches = [](const std::string& pattern, const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(names, [&](auto& name) { return matches(pattern, name); })) continue;
    throw std::invalid_argument(
        kind == Task::kOperator
            ? Concat("no operator matches '", pattern, "'; for a derived form, use --form")
            : Concat("no check of the contract matches '", pattern, "'"));
  }
  for (const std::string& name : names) {
    if (all ||
        std::ranges::any_of(patterns, [&](auto& pattern) { return matches(pattern, name); })) {
      tasks.push_back({name, kind});
    }
  }
}

// One line on a terminal, rewritten. Elsewhere, a line at each tenth of the way.
class Progress {
 public:
  Progress(const Target& target, const Ledger& ledger) : target_(target), ledger_(ledger) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (on_terminal_) std::fputs("\r\033[K", stderr);
  }

  void Show() {
    const size_t done = ledger_.position.task;
    const size_t total = ledger_.tasks.size() - 1;
    const size_t stage = on_terminal_ ? done + 1 : done / std::max<size_t>(total / 10, 10);
    if (done >= total || stage == std::exchange(shown_, stage)) return;
    const auto wrong = std::ranges::count_if(ledger_.tallies.first(done),
                                             [](const Tally& t) { return t.calls[kWrong] > 0; });
    const std::string line = Concat(target_.label, ": ", done, " of ", total, " checked, ", wrong,
                                    " wrong; now ", ledger_.tasks[done].name);
    std::fprintf(stderr, on_terminal_ ? "\r\033[K%.79s" : "%s\n", line.c_str());
  }

 private:
  const Target& target_;
  const Ledger& ledger_;
  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  size_t shown_ = 0;
};

// Returns whether the task went wrong. A failed basic check leaves only the exit.
bool FinishTask(const Ledger& ledger) {
  Position& position = ledger.position;
  const Task& task = ledger.tasks[position.task];
  const bool wrong = ledger.tally().calls[kWrong] > 0;
  const bool fatal =
      wrong && task.kind == Task::kContract && task.name != kExitTask && ClauseOf(task).is_basic;
  position.busy = false;
  for (++position.task; fatal && position.task + 1 < ledger.tasks.size(); ++position.task) {
    ledger.tally().why_skipped.Set(Concat("they depend on ", task.name, ", which is wrong"));
  }
  return wrong;
}

bool IsAtGraph(const Ledger& ledger) {
  return ledger.tasks[ledger.position.task].kind == Task::kGraph;
}

void SkipGraphs(const Ledger& ledger, const std::string& why) {
  for (; IsAtGraph(ledger); ++ledger.position.task) ledger.tally().why_skipped.Set(why);
}

// Skips the graphs that are next, if they would tell nothing more.
void SkipFutileGraphs(const Ledger& ledger) {
  if (!IsAtGraph(ledger)) return;
  std::string why;
  int wrong = 0;
  for (size_t i = 0; i < ledger.position.task; ++i) {
    if (ledger.tallies[i].calls[kWrong] == 0) continue;
    if (ledger.tasks[i].kind == Task::kGraph) {
      if (++wrong == kMostWrongGraphs) why = Concat(wrong, " graphs were wrong already");
    } else if (const std::string kernel = ledger.tallies[i].set_aside.get(); !kernel.empty()) {
      why = Concat("parts are compared with kernels, and that for ", kernel, " is wrong");
    }
  }
  if (!why.empty()) SkipGraphs(ledger, why);
}

void RunTask(const KrDevice* device, const Options& options, const Ledger& ledger) {
  const Task& task = ledger.tasks[ledger.position.task];
  if (task.kind == Task::kOperator) return CheckOperator(device, options, ledger);
  if (task.kind == Task::kGraph) return CheckGraph(device, options, ledger);
  const char* why_not = ClauseOf(task).check(device);
  ++ledger.tally().calls[why_not != nullptr ? kSkipped : kPassed];
  if (why_not != nullptr) ledger.tally().why_skipped.Set(why_not);
}

// Runs tasks until only the exit is left, and begins that, or until the graphs start, which need
// their plugins loaded in another way. Returns false if it stopped early, at a task that went wrong
// and may have damaged the process.
bool Work(const Options& options, const Survey& survey, const Target& target,
          const Ledger& ledger) {
  const bool for_graphs = IsAtGraph(ledger);
  if (for_graphs) {
    for (const std::string& file : survey.plugins) Check(api->plugin_load(file.c_str(), nullptr));
  } else {
    LoadWatched(survey.plugins, target.type);
  }
  const KrDevice* device = GetDevice(target.label.c_str());
  // Not the default stream, so that it shows if a kernel ignores the one that it is given.
  Ref<KrStream> stream;
  Check(api->stream_new(device, stream.Out()));
  Check(api->stream_set_current(stream.get()));
  while (true) {
    ledger.Step();
    if (IsAtGraph(ledger) && !for_graphs) return true;
    ledger.position.busy = true;
    if (ledger.position.task + 1 == ledger.tasks.size()) return true;
    if (KrError* error = Protect([&] { RunTask(device, options, ledger); })) {
      ledger.Fail(Error(error).Text());
    }
    if (FinishTask(ledger) && !options.in_process) return false;
  }
}

}  // namespace

std::vector<Task> ChooseTasks(const Options& options, const Target& target) {
  std::vector<std::string> clauses;
  for (const Clause& clause : AllClauses()) clauses.emplace_back(clause.name);
  std::vector<Task> tasks;
  Choose(clauses, options.contracts, !options.selects(), Task::kContract, tasks);
  Choose(target.operators, options.operators, !options.selects(), Task::kOperator, tasks);
  if (options.asks_for_graphs() && !target.why_no_graphs.empty()) {
    throw std::runtime_error("it cannot check graphs, since " + target.why_no_graphs);
  }
  if ((options.asks_for_graphs() || !options.selects()) && target.why_no_graphs.empty()) {
    for (int i = 0; i < (options.graph ? 1 : options.graphs_to_run()); ++i) {
      const int number = options.graph.value_or(i);
      tasks.push_back({Concat("graph ", number), Task::kGraph, number});
    }
  }
  tasks.push_back({kExitTask, Task::kContract});
  return tasks;
}

void RunTasks(const Options& options, const Survey& survey, const Target& target,
              const Ledger& ledger) {
  Position& position = ledger.position;
  const size_t last = ledger.tasks.size() - 1;
  if (options.in_process) {
    Work(options, survey, target, ledger);
    SkipGraphs(ledger, "--in-process checks either graphs or the rest: add --graph '*'");
    return ledger.tally().why_skipped.Set("there is no worker");
  }
  const auto work = [&] {
    if (Work(options, survey, target, ledger)) std::exit(0);
    std::fflush(nullptr);
    _exit(0);
  };
  Progress progress(target, ledger);
  const auto seconds = [&] {
    return options.seconds_allowed() * (IsAtGraph(ledger) ? kGraphPatience : 1);
  };
  std::string death_before_graphs;
  while (position.task <= last) {
    SkipFutileGraphs(ledger);
    const size_t first = position.task;
    std::string death = RunWorker(work, {position.steps, seconds, [&] { progress.Show(); }});
    if (!position.busy && position.task > first) {
      if (!death.empty()) death_before_graphs = death;
      continue;
    }
    if (position.task == last && position.busy && death.empty()) death = death_before_graphs;
    if (!position.busy) throw std::runtime_error(Concat("starting ", target.label, " ", death));
    if (position.task == last && death.empty()) {
      ++ledger.tally().calls[kPassed];
    } else {
      const std::string stage = position.stage.get();
      ledger.Fail(Concat(stage, stage.empty() ? "it " : " it ", death.empty() ? "exited" : death));
      ledger.tally().set_aside = position.suspect;
    }
    FinishTask(ledger);
  }
}

}  // namespace keyrail::conformance
