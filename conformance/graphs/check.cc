#include "conformance/graphs/check.h"

#include <algorithm>

#include "conformance/bytes.h"
#include "conformance/graphs/answers.h"
#include "conformance/graphs/motifs.h"
#include "conformance/graphs/parts.h"
#include "conformance/operators.h"

namespace keyrail::conformance {
namespace {

// A compiler may pack a weight only once it has found it unchanged for a while.
constexpr const char* kRuns[] = {"in the first run", "in the second run", "in the third run",
                                 "after the weights were changed by copy_",
                                 "after the weights were replaced, or changed by storage_copy"};
constexpr int kRunsWithoutWeights = 2;
constexpr int kChangedByOperator = 3;
constexpr int kReplaced = 4;
constexpr size_t kEveryPart = SIZE_MAX;

Value ListOf(const Tensors& tensors) {
  return Value::List(tensors.size(), [&](size_t i) { return tensors[i]; });
}

// A program, traced anew on the device, and run with at most some of the parts that it takes.
class GraphTrial {
 public:
  GraphTrial(const Program& program, bool optimized, size_t parts_allowed, const KrDevice* device,
             const Ledger& ledger)
      : program_(program),
        optimized_(optimized),
        parts_allowed_(parts_allowed),
        device_(device),
        ledger_(ledger),
        on_host_(program.inputs.size()),
        on_device_(program.inputs.size()) {
    DrawInputs(0);
    Trace();
    if (!Compile()) return;
    const bool has_weights = std::ranges::any_of(
        program.inputs, [](const auto& input) { return input.role != Program::kActivation; });
    for (int run = 0; run < (has_weights ? std::ssize(kRuns) : kRunsWithoutWeights); ++run) {
      if (run > 0) DrawInputs(run);
      fault_ = CompareRuns();
      if (fault_.empty()) continue;
      fault_ = Concat(kRuns[run], ", ", fault_);
      break;
    }
  }

  const std::string& fault() const { return fault_; }
  // Those that the last run used.
  const std::vector<std::string>& parts() const { return parts_; }

  // Names the whole graph as the place of whatever goes wrong next.
  void Announce(const char* stage) const {
    ledger_.Step();
    std::string operators;
    for (const Program::Call& call : program_.calls) {
      operators += Concat(operators.empty() ? "" : ", ", call.op->name);
    }
    ledger_.position.call.Set(Concat(Name(), " of ", operators));
    ledger_.position.stage.Set(stage);
  }

 private:
  const char* Name() const { return optimized_ ? "the optimized graph" : "the plain graph"; }

  void DrawInputs(int run) {
    for (size_t i = 0; i < on_host_.size(); ++i) {
      const Program::Role role = program_.inputs[i].role;
      if (role != Program::kActivation && run > 0 && run < kChangedByOperator) continue;
      on_host_[i] = DrawInput(program_.inputs[i], std::size(kRuns) * i + run);
      if (role == Program::kActivation) continue;
      if (run == kChangedByOperator) {
        "copy_"_op(WholeStorageOf(on_device_[i]), WholeStorageOf(on_host_[i]));
      } else if (run == kReplaced && role == Program::kCapturedWeight) {
        const Storage bytes = Storage::Share(on_host_[i]->storage);
        Copy(Storage::Share(on_device_[i]->storage), 0, bytes, 0, bytes->nbytes);
      } else {
        on_device_[i] = CopyOn(device_, on_host_[i]);
      }
    }
  }

  // A run may write to its activations, so each gets its own.
  Tensors FreshInputs() const {
    Tensors inputs = on_device_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i]) inputs[i] = CopyOn(device_, on_host_[i]);
    }
    return inputs;
  }

  Value ArgumentsAmong(const Tensors& inputs) const {
    Tensors passed;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (program_.inputs[i].role != Program::kCapturedWeight) passed.push_back(inputs[i]);
    }
    return ListOf(passed);
  }

  void Trace() {
    Announce("while the graph was traced");
    const Tensors inputs = FreshInputs();
    const Value trace = "proxy::new_trace"_op.Invoke(kr_list(nullptr, 0));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Program::Role role = program_.inputs[i].role;
      if (role == Program::kCapturedWeight) continue;
      "proxy::add_input"_op.Invoke(trace, inputs[i], inputs[i], "x",
                                   role == Program::kDeclaredWeight);
    }
    {
      const ModeScope tracing(GetKey("proxy"), trace->as.object);
      "proxy::set_outputs"_op.Invoke(trace, ListOf(Replay(program_, inputs)));
    }
    graph_ = "proxy::finish"_op.Invoke(trace);
    if (!optimized_) return;
    graph_ = "proxy::optimize"_op.Invoke(graph_, /*freeze=*/false, /*recognize=*/true,
                                         /*cacheable=*/true);
  }

  // Whether there are parts to run.
  bool Compile() {
    const Value arguments = ArgumentsAmong(FreshInputs());
    Announce("in the compiler");
    Value parts;
    if (KrError* error = Protect([&] { parts = "proxy::parts"_op.Invoke(graph_, arguments); })) {
      fault_ = Error(error).what();
    }
    return std::ranges::any_of(ItemsOf(*parts), [&](const KrValue& part) {
      return part.as.items[1].as.device == device_;
    });
  }

  Tensors RunGraph(bool compiled) const {
    const Tensors inputs = FreshInputs();
    "proxy::allow_compile"_op.Invoke(compiled);
    const Value results = "proxy::run"_op.Invoke(graph_, ArgumentsAmong(inputs));
    Tensors outputs;
    ForEachTensor(*results, [&](KrTensor* x) { outputs.push_back(Tensor::Share(x)); });
    Check(api->device_synchronize(device_));
    return AnswersOf(outputs, inputs);
  }

  std::string CompareRuns() {
    Announce("while the nodes ran one by one");
    Value fallbacks;
    Check(api->fallback_counts(device_, 1, fallbacks.Out()));
    const Tensors expected = RunGraph(false);
    Check(api->fallback_counts(device_, 1, fallbacks.Out()));

    Announce("");
    const PartWatcher watcher(device_, Name(), parts_allowed_, ledger_.position);
    Tensors actual;
    KrError* error = Protect([&] { actual = RunGraph(true); });
    parts_ = watcher.ran();
    if (error != nullptr) return "it fails: " + Error(error).Text();
    if (std::string overrun = watcher.FindOverrun(); !overrun.empty()) return overrun;

    Announce("on the CPU");
    const bool may_round = optimized_ || std::ranges::any_of(watcher.operators(), [&](auto* op) {
                             return HasBitsOfCpu(op, *fallbacks);
                           });
    return CompareAnswers(program_, on_host_, may_round, expected, actual);
  }

  // Whether the CPU rounded the operator's result, which no part can be asked to imitate.
  bool HasBitsOfCpu(const KrOp* form, const KrValue& fallbacks) const {
    const KrOp* op = form->schema->origin != nullptr ? form->schema->origin : form;
    Value tolerance;
    Check(api->attribute_get(op, "tolerance", tolerance.Out()));
    if (tolerance->tag == KR_NONE) return false;
    const bool has_kernel = HasKernel(op, KR_ROLE_DEVICE, device_->type);
    return std::ranges::any_of(ItemsOf(fallbacks), [&](const KrValue& pair) {
      return !has_kernel || pair.as.items[0].as.op == op;
    });
  }

  const Program& program_;
  const bool optimized_;
  const size_t parts_allowed_;
  const KrDevice* const device_;
  const Ledger& ledger_;
  Tensors on_host_;
  Tensors on_device_;  // Only the weights.
  Value graph_;
  std::string fault_;
  std::vector<std::string> parts_;
};

// Lets one more part run each time, until the graph goes wrong.
void BlameFirstWrongPart(const Program& program, bool optimized, const GraphTrial& whole,
                         const KrDevice* device, const Ledger& ledger) {
  for (size_t allowed = 0; !whole.parts().empty() && allowed <= whole.parts().size(); ++allowed) {
    const GraphTrial trial(program, optimized, allowed, device, ledger);
    if (trial.fault().empty()) continue;
    trial.Announce("");
    if (!trial.parts().empty()) ledger.position.call.Set(trial.parts().back());
    return ledger.Fail(trial.fault());
  }
  whole.Announce("");
  ledger.Fail(whole.fault());
}

}  // namespace

void CheckGraph(const KrDevice* device, const Options& options, const Ledger& ledger) {
  ledger.position.stage.Set("while the graph was drawn on the CPU");
  const Program program = RandomProgram(options.seed, ledger.tasks[ledger.position.task].graph);
  Tally& tally = ledger.tally();
  try {
    for (const bool optimized : {false, true}) {
      const GraphTrial trial(program, optimized, kEveryPart, device, ledger);
      tally.parts += std::ssize(trial.parts());
      if (!trial.fault().empty()) {
        return BlameFirstWrongPart(program, optimized, trial, device, ledger);
      }
    }
    ++tally.calls[kPassed];
  } catch (const Error& error) {
    if (error.code() != KR_ERROR_MEMORY) throw;
    ++tally.calls[kSkipped];
    tally.why_skipped.Set("the device has too little memory for them");
  }
}

}  // namespace keyrail::conformance
