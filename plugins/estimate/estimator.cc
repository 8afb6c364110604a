#include "plugins/estimate/estimator.h"

#include <string_view>
#include "libs/contracts/keys.h"
#include "libs/overrides/overrides.h"
#include "libs/per_thread/per_thread.h"

namespace keyrail::estimate {
namespace {

// A rule that knows no bound on a size gives about the largest that there can be.
constexpr int64_t kNoBound = int64_t{1} << 60;

KrError* UpperBound(KrObject* /*owner*/, KrSize /*min*/, KrSize max, KrSize* out) {
  return Protect([&] {
    *out = Size(max).Specialize();
    if (*out >= kNoBound) {
      Fail(KR_ERROR_DATA_DEPENDENT,
           "cannot be estimated: the size of its result depends on data, and has no upper bound");
    }
  });
}

// Supplies data-dependent sizes to rules. They are numbers, so its other functions go unused.
constexpr KrSymTable kUpperBoundTable = {.size = sizeof(KrSymTable), .fresh = UpperBound};
constexpr KrSym kUpperBounds = {&kUpperBoundTable, nullptr};

// Whether fake mode knew the sizes, as it does if the operands are small literals.
bool TryExactSizes(const KrCall& call, const KrValue* args, KrValue* results) {
  Results made(call.num_results);
  if (KrError* error = api->call(call.op, args, call.num_args, made.data())) {
    if (error->code != KR_ERROR_DATA_DEPENDENT) Throw(error);
    api->error_free(error);
    return false;
  }
  bool exact = true;
  ForEachTensor(made.span(), [&](const KrTensor* tensor) {
    exact = exact && (tensor->flags & KR_TENSOR_SYMBOLIC) == 0;
  });
  for (int i = 0; exact && i < call.num_results; ++i) results[i] = made.Take(i).Release();
  return exact;
}

double NewBytes(const Call& call) {
  double bytes = 0;
  for (int i = 0; i < call.op->schema->num_results; ++i) {
    if (call.op->schema->results[i].alias >= 0) continue;
    ForEachTensor(call.results[i], [&](const KrTensor* tensor) {
      bytes += static_cast<double>(Size(tensor->storage->nbytes).Specialize());
    });
  }
  return bytes;
}

Value Number(double number) { return Value::Adopt(kr_float(number)); }
Value Fields(std::initializer_list<Value> fields) {
  return Value::List(fields.size(), [&](size_t i) { return fields.begin()[i]; });
}
template <typename Map, typename Make>
Value ListOfEntries(const Map& map, Make&& make) {
  auto next = map.begin();
  return Value::List(map.size(), [&](size_t) {
    const auto& [key, value] = *next++;
    return make(key, value);
  });
}

}  // namespace

Estimator::Tally*& Estimator::Enclosing() { return PerThread<Tally*>(); }

Estimator::Estimator(const KrDevice* device)
    : device_(device), fake_mode_(Object::Share(keys::kFake.top())), memory_(self(), device) {
  if (!fake_mode_) Fail(KR_ERROR_RUNTIME, "an estimate has to be made inside a fake mode");
}

Tensor Estimator::AddArgument(KrTensor* fake) {
  if (HasData(fake)) Fail(KR_ERROR_VALUE, "an estimate's argument has to be fake");
  memory_.Meet(fake, Memory::Use::kArgument);
  return memory_.OnDevice(fake);
}

const KrDevice* Estimator::DeviceForPlan() {
  const bool counts = keys::kFake.top() == fake_mode_.get() && Enclosing() == nullptr &&
                      !PerThread<CallPlan>().is_planned;
  return counts ? device_ : nullptr;
}

void Estimator::Handle(const KrCall& call, const KrValue* args, KrValue* results) {
  // What the function itself runs in a fake mode or a fake trace is no work for a device.
  if (keys::kFake.top() != fake_mode_.get()) return Continue(call, args, results);

  const auto place = [&](KrTensor* tensor) {
    // Such as the data of a literal, which is not an operand.
    if (HasData(tensor)) return Tensor::Share(tensor);
    memory_.Meet(tensor, Memory::Use::kCaptured);
    return HasTag(call.op, KR_OP_IN_PLACE_VIEW) ? Tensor::Share(tensor) : memory_.OnDevice(tensor);
  };
  Arguments placed;
  for (int i = 0; i < call.num_args; ++i) {
    const bool names_device =
        call.op->schema->args[i].type == KR_TYPE_DEVICE && HasTag(call.op, KR_OP_DEVICE_ARGUMENT);
    placed.Append(names_device ? Value::Adopt(kr_device(device_)) : MapTensors(args[i], place));
  }

  Tally own;
  Tally& tally = Enclosing() != nullptr ? *Enclosing() : own;
  const bool has_plan = &tally == &own && PerThread<CallPlan>().mode == self();
  const CallPlan plan = has_plan ? PerThread<CallPlan>() : CallPlan();
  Infer(call, placed.data(), results, tally);
  AddWork({call.op, placed.data(), results}, plan, tally);
  const Memory::Use use = tally.is_hypothetical ? Memory::Use::kUncounted
                          : plan.is_planned     ? Memory::Use::kPlanned
                                                : Memory::Use::kMade;
  ForEachTensor(std::span(results, call.num_results), [&](const KrTensor* result) {
    if (!HasData(result)) memory_.Meet(result, use);
  });
  if (&tally != &own) return;
  if (own.launches.size() == 1) {
    own.launches[0].bytes = std::max(own.launches[0].bytes - plan.unmoved_bytes, 0.0);
  }

  const std::lock_guard lock(mutex_);
  Row& row = rows_[call.op];
  ++row.calls;
  for (const Work& work : own.launches) ++row.launches[work];
  row.bounded |= own.bounded;
  row.guessed |= own.guessed;
}

void Estimator::Infer(const KrCall& call, const KrValue* args, KrValue* results, Tally& tally) {
  if (!HasTag(call.op, KR_OP_DYNAMIC_SHAPE)) return Continue(call, args, results);
  if (TryExactSizes(call, args, results)) return;
  Results largest(call.num_results);
  Check(api->infer(call.op, args, &kUpperBounds, largest.data()));
  for (int i = 0; i < call.num_results; ++i) {
    const bool is_new = call.op->schema->results[i].alias < 0;
    results[i] =
        MapTensors(largest[i], [&](KrTensor* like) {
          return is_new ? EmptyFake(device_, DTypeOf(like), ShapeOf(like)) : Tensor::Share(like);
        }).Release();
  }
  tally.bounded = true;
}

void Estimator::AddWork(const Call& call, const CallPlan& plan, Tally& tally) {
  const std::optional<Work> stated = StatedWork(call);
  const bool decomposes = !tally.is_hypothetical && !plan.is_whole && DeviceDecomposes(call.op);
  Tally parts = {.is_hypothetical = !decomposes};
  // A decomposition makes the results that the plan has counted already.
  const double made_twice = decomposes && plan.is_planned ? NewBytes(call) : 0;
  memory_.Hold(-made_twice);
  const bool has_parts = (decomposes || !stated) && TryDecomposition(call, parts);
  memory_.Hold(made_twice);
  if (has_parts) {
    tally.bounded |= parts.bounded;
    tally.guessed |= parts.guessed;
    if (decomposes) {
      tally.launches.insert(tally.launches.end(), parts.launches.begin(), parts.launches.end());
      return;
    }
    Work fused = {.bytes = PlainBytes(call)};
    for (const Work& part : parts.launches) {
      fused.flops += part.flops;
      fused.matrix_flops += part.matrix_flops;
      if (part.matrix_flops > 0) fused.matrix_dtype = part.matrix_dtype;
    }
    tally.launches.push_back(fused);
  } else if (stated) {
    tally.launches.push_back(*stated);
  } else {
    tally.launches.push_back({.flops = LargestCount(call), .bytes = PlainBytes(call)});
    tally.guessed = true;
  }
}

// False if there is none, or if it needs data.
bool Estimator::TryDecomposition(const Call& call, Tally& tally) {
  // The call has already been made, and must not change known values a second time.
  Arguments args;
  for (int i = 0; i < call.op->schema->num_args; ++i) {
    args.Append(MapTensors(call.args[i], [&](KrTensor* tensor) {
      if (!IsWritten(call.op->schema->args[i])) return Tensor::Share(tensor);
      Tensor scratch = EmptyFake(device_, DTypeOf(tensor), ShapeOf(tensor));
      memory_.Meet(scratch.get(), Memory::Use::kUncounted);
      return scratch;
    }));
  }
  Results unused(call.op->schema->num_results);
  const ModeScope again(estimate_key, self());
  Tally* const outer = std::exchange(Enclosing(), &tally);
  KrError* error = api->decompose(call.op, args.data(), unused.data());
  Enclosing() = outer;
  if (error == nullptr) return true;
  if (error->code != KR_ERROR_NOT_IMPLEMENTED && error->code != KR_ERROR_DATA_DEPENDENT) {
    Throw(error);
  }
  api->error_free(error);
  return false;
}

// A device whose plugin is not loaded is taken to have a kernel for everything.
bool Estimator::DeviceDecomposes(const KrOp* op) {
  if (op->schema->form == KR_FORM_PURE) return false;
  if (op->schema->form != KR_FORM_PLAIN) op = op->schema->origin;
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = decomposes_.try_emplace(op, false);
  if (!added || api->device_def(device_->type) == nullptr) return entry->second;
  const bool has_kernel =
      HasKernel(op, KR_ROLE_DEVICE, device_->type) || FindOverrides(op, nullptr).generic > 0;
  return entry->second = HasKernel(op, KR_ROLE_DECOMPOSITION) && !has_kernel;
}

Value Estimator::Totals() {
  const auto describe_launch = [](const Work& work, int64_t count) {
    const KrValue dtype =
        work.matrix_dtype != KR_DTYPE_NONE ? kr_dtype(work.matrix_dtype) : kr_none();
    return Fields({Value::Adopt(kr_int(count)), Number(work.flops), Number(work.matrix_flops),
                   Value::Adopt(dtype), Number(work.bytes)});
  };
  const MemoryTotals memory = memory_.totals();
  const std::lock_guard lock(mutex_);
  return Fields({Number(memory.arguments), Number(memory.captured), Number(memory.peak),
                 ListOfEntries(rows_, [&](const KrOp* op, const Row& row) {
                   return Fields({Value::Adopt(kr_op(op)), Value::Adopt(kr_int(row.calls)),
                                  Value::Adopt(kr_bool(row.bounded)),
                                  Value::Adopt(kr_bool(row.guessed)),
                                  ListOfEntries(row.launches, describe_launch)});
                 })});
}

}  // namespace keyrail::estimate
