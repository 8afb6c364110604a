#include "conformance/operators.h"

#include <algorithm>
#include <map>
#include <set>

#include "conformance/bytes.h"
#include "conformance/compare.h"
#include "conformance/watcher.h"
#include "keyrail/sdk/format.h"

namespace keyrail::conformance {
namespace {

constexpr int64_t kLargeElements = 20'000;
// Without a kernel of the device, all but the plain form of a call is the host's work.
constexpr int kHostWorkEvery = 8;

int64_t ElementsIn(const KrValue& value) {
  int64_t elements = 0;
  ForEachTensor(value, [&](const KrTensor* tensor) { elements += tensor->numel; });
  return elements;
}

// A list, or none if the operator lacks the attribute.
Value SamplesOf(const KrOp* op, const char* attribute, const Ledger& ledger) {
  Value service;
  Value samples;
  Check(api->attribute_get(op, attribute, service.Out()));
  if (service->tag != KR_OP) return samples;
  ledger.Step();
  ledger.position.stage.Set("while making its samples");
  const KrValue subject = kr_op(op);
  Check(api->call(service->as.op, &subject, 1, samples.Out()));
  return samples;
}

class OperatorCheck {
 public:
  OperatorCheck(const KrOp* op, const KrDevice* device, const Options& options,
                const Ledger& ledger)
      : op_(op), device_(device), options_(options), ledger_(ledger), tolerance_(ToleranceOf(op)) {
    for (const KrOp* form : {op, op->schema->in_place, op->schema->out}) {
      native_ |= form != nullptr && HasKernel(form, KR_ROLE_DEVICE, device->type);
    }
    for (const Tally& tally : ledger.tallies) set_aside_.insert(tally.set_aside.get());
  }

  // Whether any kernel of the device could see a call, whole or in pieces.
  bool may_reach_kernels() const { return native_ || decomposes_; }

  // A sample in a model's shapes is there for the kernels, so one form of it is enough.
  void CheckSample(int index, const KrValue& sample, bool is_of_model) {
    const std::span<const KrValue> parts = ItemsOf(sample);
    if (parts.size() < 2 || parts[0].tag != KR_LIST) {
      Fail(KR_ERROR_PLUGIN, "sample ", index,
           " is not [args, error, mentions]: ", FormatValue(sample));
    }
    const bool chosen = options_.sample.has_value();
    const bool large = ElementsIn(parts[0]) > kLargeElements;
    const bool thorough = native_ || chosen || (index % kHostWorkEvery == 0 && !large);
    if (options_.quick && !chosen && (large || !thorough)) return;

    const Trial plain = PlainTrial(op_, parts[0]);
    const Outcome expected = RunOnHost(plain, index, Form::kPlain);
    if (parts[1].tag == KR_INT && parts[1].as.i != expected.error) {
      return ledger_.Fail(Concat("the CPU itself does not fail with ",
                                 ErrorName(static_cast<KrErrorCode>(parts[1].as.i))));
    }
    const auto wanted = [&](Form form) { return options_.form.value_or(form) == form; };
    if (wanted(Form::kPlain)) CheckTrial(plain, expected);
    if (expected.error != 0 || !((thorough && !is_of_model) || options_.form)) return;
    for (const Form form :
         {Form::kInPlace, Form::kOut, Form::kStridedOut, Form::kAligned, Form::kHostOperand}) {
      if (!wanted(form) || (form == Form::kAligned && !native_)) continue;
      if (const std::optional<Trial> trial = Derive(plain, expected, form)) {
        CheckTrial(*trial, RunOnHost(*trial, index, form));
      }
    }
  }

  void Finish() const {
    for (const auto& [name, count] : round_trips_) ledger_.AddRoundTrips(name, count);
  }

 private:
  Outcome RunOnHost(const Trial& trial, int index, Form form) const {
    ledger_.Step(index, form);
    ledger_.position.call.Set(Describe(trial));
    ledger_.position.stage.Set("on the CPU");
    return Run(trial, api->device_host());
  }

  void CheckTrial(const Trial& trial, const Outcome& expected) {
    if (expected.error == KR_ERROR_NOT_IMPLEMENTED) return Skip("the CPU cannot run it");
    Outcome actual;
    bool ran_own = false;
    std::string fault;
    KrError* error = Protect([&] {
      const Watcher watcher(op_, set_aside_, ledger_.position);
      actual = Run(trial, device_);
      ran_own = watcher.ran_subject();
      fault = watcher.FindOverrun();
    });
    if (error != nullptr) {
      const Error failure(error);
      actual.error = failure.code();
      fault = Concat("moving its tensors failed: ", failure.what());
    }
    Value trips;
    Check(api->fallback_counts(device_, 1, trips.Out()));
    if (actual.error == KR_ERROR_MEMORY && expected.error != actual.error && IsFull(expected)) {
      return Skip("the device has too little memory for it");
    }

    const Verdict verdict = expected.error != 0 ? kRejected
                            : ran_own           ? kNative
                                                : WayWithoutKernel(expected, *trips);
    if (fault.empty()) {
      fault = Compare(trial, tolerance_, device_, verdict == kDecomposed, expected, actual);
    }
    if (!fault.empty()) {
      if (ran_own) ledger_.tally().set_aside.Set(op_->name);
      return ledger_.Fail(fault);
    }
    ++ledger_.tally().calls[verdict];
    if (trips->count > 0) ++ledger_.tally().calls_through_cpu[verdict];
    if (verdict == kRejected || !HasDTypesOf(expected)) return;
    for (const KrValue& pair : ItemsOf(*trips)) {
      round_trips_[pair.as.items[0].as.op->name] += pair.as.items[1].as.i;
    }
  }

  Verdict WayWithoutKernel(const Outcome& expected, const KrValue& trips) const {
    for (const KrValue& pair : ItemsOf(trips)) {
      if (pair.as.items[0].as.op == op_) return kFallback;
    }
    const bool is_empty =
        !TensorsIn(*expected.results).empty() && ElementsIn(*expected.results) == 0;
    const bool is_view = HasTag(op_, KR_OP_VIEW | KR_OP_IN_PLACE_VIEW);
    return is_empty || is_view || !decomposes_ ? kNoKernel : kDecomposed;
  }

  // No kernel would spare a call that is in a dtype in which the device cannot compute.
  bool HasDTypesOf(const Outcome& outcome) const {
    const uint64_t dtypes = api->device_def(device_->type)->dtypes;
    bool has_all = true;
    const auto note = [&](const KrTensor* x) {
      has_all &= (dtypes & KR_DTYPE_BIT(DTypeOf(x))) != 0;
    };
    ForEachTensor(*outcome.args, note);
    ForEachTensor(*outcome.results, note);
    return has_all;
  }

  // A device that has room for many times the call's tensors has no excuse.
  bool IsFull(const Outcome& outcome) const {
    const int64_t ample = (ElementsIn(*outcome.args) + ElementsIn(*outcome.results)) * 1024;
    return !TryAllocating(device_, ample);
  }

  void Skip(const char* reason) const {
    ++ledger_.tally().calls[kSkipped];
    ledger_.tally().why_skipped.Set(reason);
  }

  const KrOp* const op_;
  const KrDevice* const device_;
  const Options& options_;
  const Ledger& ledger_;
  const Tolerance tolerance_;
  const bool decomposes_ =
      HasKernel(op_, KR_ROLE_DECOMPOSITION, "") || HasKernel(op_, KR_ROLE_DEVICE, "");
  bool native_ = false;
  std::set<std::string> set_aside_;
  std::map<std::string, int64_t> round_trips_;
};

}  // namespace

bool HasKernel(const KrOp* op, KrRole role, std::string_view target) {
  Value kernels;
  Check(api->op_kernels(op, kernels.Out()));
  return std::ranges::any_of(ItemsOf(*kernels), [&](const KrValue& kernel) {
    const KrValue& its_target = kernel.as.items[1];
    return kernel.as.items[0].as.i == role &&
           (its_target.tag == KR_STRING ? StringOf(its_target) : "") == target;
  });
}

void CheckOperator(const KrDevice* device, const Options& options, const Ledger& ledger) {
  const KrOp* op = Op(ledger.tasks[ledger.position.task].name.c_str()).get();
  OperatorCheck check(op, device, options, ledger);
  int index = 0;
  const auto check_each = [&](const char* attribute, bool are_of_models) {
    const Value samples = SamplesOf(op, attribute, ledger);
    for (const KrValue& sample : ItemsOf(*samples)) {
      if (options.sample.value_or(index) == index) check.CheckSample(index, sample, are_of_models);
      ++index;
    }
  };
  check_each("samples", false);
  if (options.sample || check.may_reach_kernels()) check_each("model_samples", true);
  if (index == 0) ++ledger.tally().calls[kNoSamples];
  check.Finish();
}

}  // namespace keyrail::conformance
