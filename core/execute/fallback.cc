#include "core/execute/fallback.h"

#include <algorithm>
#include <map>

#include "core/device/device.h"
#include "core/execute/execute.h"
#include "core/execute/staging.h"
#include "core/tensor/tensor.h"
#include "core/watch/watchers.h"
#include "keyrail/sdk/call.h"

namespace keyrail::core {
namespace {

// Host copies of the bytes that a call's tensors cover, one for each storage, so that tensors that
// alias on the device alias on the host too.
class Mirrors {
 public:
  explicit Mirrors(std::span<const KrValue> args) {
    ForEachTensor(args, [&](const KrTensor* tensor) {
      if (IsHost(tensor->device) || tensor->numel == 0) return;
      const ByteSpan span = SpanOf(*tensor);
      ByteSpan& all =
          mirrors_.try_emplace(tensor->storage, tensor->storage, span).first->second.span;
      all = {std::min(all.begin, span.begin / kAlignment * kAlignment),
             std::max(all.end, span.end)};
    });
    for (auto& [storage, mirror] : mirrors_) {
      const int64_t nbytes = mirror.span.end - mirror.span.begin;
      mirror.copy = NewStorage(HostDevice(), nbytes);
      CopyBytes(mirror.copy.get(), 0, storage, mirror.span.begin, nbytes);
    }
  }

  Tensor OnHost(KrTensor* tensor) const {
    if (IsHost(tensor->device)) return Tensor::Share(tensor);
    if (tensor->numel == 0) {
      return MakeTensor(HostDevice(), MakeLayout(DTypeOf(tensor), ShapeOf(tensor)));
    }
    const Mirror& mirror = mirrors_.at(tensor->storage);
    KrLayout layout = tensor->layout;
    layout.offset -= mirror.span.begin / tensor->itemsize;
    return MakeView(mirror.copy.get(), layout);
  }

  // Only the view's own bytes: those in its gaps may be another thread's.
  void WriteBack(const KrTensor* tensor) const {
    if (IsHost(tensor->device) || tensor->numel == 0) return;
    std::vector<std::pair<int64_t, int64_t>> axes;  // Stride in bytes and size, finest first.
    for (int i = 0; i < RankOf(tensor); ++i) {
      if (tensor->dl.shape[i] == 1) continue;
      axes.emplace_back(std::abs(tensor->dl.strides[i]) * tensor->itemsize, tensor->dl.shape[i]);
    }
    std::ranges::sort(axes);
    std::span<const std::pair<int64_t, int64_t>> outer = axes;
    int64_t run = tensor->itemsize;
    for (; !outer.empty() && outer[0].first == run; outer = outer.subspan(1))
      run *= outer[0].second;
    WriteRuns(tensor->storage, outer, SpanOf(*tensor).begin, run);
  }

 private:
  static constexpr int64_t kAlignment = 16;  // Of the widest dtype.

  struct Mirror {
    Mirror(KrStorage* storage, ByteSpan first) : original(Storage::Share(storage)), span(first) {}
    Storage original;  // A signal handler may take it from its tensor during a wait.
    ByteSpan span;
    Storage copy;
  };

  void WriteRuns(KrStorage* storage, std::span<const std::pair<int64_t, int64_t>> axes,
                 int64_t offset, int64_t run) const {
    if (axes.empty()) {
      const Mirror& mirror = mirrors_.at(storage);
      CopyBytes(storage, offset, mirror.copy.get(), offset - mirror.span.begin, run);
      return;
    }
    const auto [stride, size] = axes.back();
    for (int64_t i = 0; i < size; ++i) {
      WriteRuns(storage, axes.first(axes.size() - 1), offset + i * stride, run);
    }
  }

  std::map<KrStorage*, Mirror> mirrors_;
};

Value Upload(const KrTensor* tensor, const KrDevice* device) {
  const Storage storage = NewStorage(device, tensor->storage->nbytes);
  CopyBytes(storage.get(), 0, tensor->storage, 0, storage->nbytes);
  return MakeView(storage.get(), tensor->layout);
}

// The strided copies that any device can do with its own copy of bytes.
bool CopyAsBytes(const KrTensor* to, const KrValue& source) {
  Tensor from = Tensor::Share(TensorOf(source));
  if (!from && to->numel == 1) from = RowMajorCopy(source, HostDevice(), DTypeOf(to), {});
  if (!from || !AreRowMajorAlike(to, from.get())) return false;
  CopyBytes(to->storage, to->dl.byte_offset, from->storage, from->dl.byte_offset,
            to->numel * to->itemsize);
  return true;
}

void RunOnHost(const DispatchTable& table, const HostCall& call, const KrValue* args,
               KrValue* results) {
  const Schema& schema = *table.schema;
  const Mirrors mirrors(ArgsOf(call, args));
  Arguments on_host;
  for (int i = 0; i < call.num_args; ++i) {
    on_host.Append(i == schema.device_arg ? Value::Adopt(kr_device(HostDevice()))
                                          : MapTensors(args[i], [&](KrTensor* t) -> Value {
                                              return mirrors.OnHost(t);
                                            }));
  }
  Results made(call.num_results);
  HostCall host_call(table, HostDevice(), call.dtypes);
  ExecuteOn(table, host_call, on_host.data(), made.data());

  for (int i = 0; i < call.num_results; ++i) {
    const int alias = schema.results[i].alias;
    const bool stays = (schema.tags & KR_OP_READS_DATA) != 0;
    Value result = alias >= 0 ? Value::Copy(args[alias])
                   : stays
                       ? made.Take(i)
                       : MapTensors(made[i], [&](KrTensor* t) { return Upload(t, call.device); });
    ReleaseValue(results[i]);
    results[i] = result.Release();
  }
  {
    const RegistryLock lock;  // Counting can fail, so it comes before the writes.
    ++Impl(call.device).fallback_counts[call.op->name];
  }
  for (int i = 0; i < call.num_args; ++i) {
    if (((schema.mutated_args >> i) & 1) == 0) continue;
    ForEachTensor(args[i], [&](const KrTensor* tensor) { mirrors.WriteBack(tensor); });
  }
}

}  // namespace

void FallBack(const DispatchTable& table, const HostCall& call, const KrValue* args,
              KrValue* results, const Refusal& refusal) {
  const Schema& schema = *table.schema;
  if (IsHost(call.device) || HostDevice() == nullptr) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, refusal.Text(call, args, results));
  }
  if ((schema.tags & KR_OP_HOST_COPY) != 0 && CopyAsBytes(args[0].as.tensor, args[1])) return;
  if (!ThisThread().context.fallback_allowed) {
    Fail(KR_ERROR_DEVICE, refusal.Text(call, args, results), " (falling back to ",
         HostDevice()->label, " is switched off)");
  }

  const auto describe = [&] {
    return KrActivity{.kind = KR_ACTIVITY_FALLBACK,
                      .name = call.op->name,
                      .device = call.device,
                      .stream = StreamToShow(call.device),
                      .call = &call,
                      .args = args};
  };
  Watch(describe, [&] { RunOnHost(table, call, args, results); });
}

void AnnounceFallback(const KrDevice* device, const KrOp* op) {
  if (!ThisThread().context.fallback_allowed) {
    Fail(KR_ERROR_DEVICE, op->name, " would run outside Keyrail, and not on ", device->label,
         " (falling back is switched off)");
  }
  const auto describe = [&] {
    return KrActivity{.kind = KR_ACTIVITY_FALLBACK, .name = op->name, .device = device};
  };
  Watch(describe, [&] {
    const RegistryLock lock;
    ++Impl(device).fallback_counts[op->name];
  });
}

Value FallbackCounts(const KrDevice* device, bool reset) {
  const RegistryLock lock;
  auto& counts = Impl(device).fallback_counts;
  auto next = counts.begin();
  Value list = Value::List(counts.size(), [&](size_t) {
    const auto& [name, count] = *next++;
    const KrValue pair[] = {kr_op(InternOp(name)), kr_int(count)};
    return Value::Copy(ListValue(pair));
  });
  if (reset) counts.clear();
  return list;
}

}  // namespace keyrail::core
