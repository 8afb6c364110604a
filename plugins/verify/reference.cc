#include "plugins/verify/reference.h"

#include <algorithm>
#include <unordered_map>

#include "keyrail/sdk/element.h"

namespace keyrail::verify {

Answer RunOnCpu(const Program& program, const Tensors& inputs, Variation variation) {
  const Tensors own = program.HasTag(KR_OP_MUTATES) ? Snapshot(inputs, program.reach()) : inputs;
  std::unordered_map<const KrStorage*, Leeway> leeways;
  Shaker shaker(variation.seed);
  const bool shakes_results = variation.seed != 0 && program.steps().size() > 1;

  const auto call = [&](const Step& step, Arguments& args, Results& results) {
    Check(api->interrupt_check());
    if (variation.seed != 0 && MayCancel(step)) shaker.ShakeOperands(step, args);
    Program::CallPlainly(step, args, results);
    if (HasTag(step.op, KR_OP_VIEW)) return;
    const auto note = [&](const KrTensor* made) {
      for (int64_t i = 0; step.tolerance.unspecified && i < made->numel; ++i) {
        StoreElement(kr_float(variation.unspecified), DTypeOf(made), ElementAt(made, i));
      }
      const Leeway leeway = LeewayOf(step, args.span(), made, program.may_round());
      leeways[made->storage] = leeway;
      if (shakes_results) shaker.ShakeResult(made, leeway);
    };
    // A call on numbers alone goes to the default device.
    const auto on_host = [](KrTensor* made) -> Value {
      const Tensor tensor = Tensor::Share(made);
      return IsHost(made->device) ? tensor : Snapshot({tensor})[0];
    };
    for (int i = 0; i < results.size(); ++i) {
      if (step.op->schema->results[i].alias >= 0) continue;
      results.Set(i, MapTensors(results[i], on_host));
      ForEachTensor(results[i], note);
    }
    ForEachWrittenTensor(*step.op->schema, args.data(), note);
  };

  Answer answer = {program.Run(own, call)};
  answer.tensors.insert(answer.tensors.end(), own.begin(), own.end());
  for (const Tensor& tensor : answer.tensors) {
    answer.leeways.push_back(tensor ? leeways[tensor->storage] : Leeway());
  }
  return answer;
}

bool ShakingMatters(const Program& program) {
  const std::vector<Step>& steps = program.steps();
  if (steps.size() == 1) return MayCancel(steps[0]);
  return program.may_round() ||
         std::ranges::any_of(steps, [](const Step& step) { return step.tolerance.ulps > 0; });
}

Answer InvariantsOf(const Program& program, const Tensors& inputs,
                    std::span<const Tensor> outputs) {
  Answer answer;
  // In place of the call, since only there are its arguments at hand.
  program.Run(inputs, [&](const Step& step, Arguments& args, Results& results) {
    const Value given = Value::List(outputs.size(), [&](size_t i) { return outputs[i]; });
    const KrValue question[] = {kr_op(step.op), ListValue(args.span()), *given};
    Value invariants;
    Check(api->call(step.tolerance.invariants, question, 3, invariants.Out()));
    ForEachTensor(*invariants, [&](KrTensor* invariant) {
      answer.tensors.push_back(Tensor::Share(invariant));
      answer.leeways.push_back(LeewayOfInvariant(step, invariant));
    });
    for (int i = 0; i < results.size(); ++i) {
      if (step.results[i].tag == KR_LIST) results.Set(i, given);
    }
  });
  return answer;
}

}  // namespace keyrail::verify
