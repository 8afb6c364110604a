#include "core/watch/watched_kernels.h"

#include "core/watch/watchers.h"

namespace keyrail::core {
namespace {

KrError* RunStandIn(KrCall* call, const KrValue* args, KrValue* results) {
  const Kernel& kernel = *static_cast<const Kernel*>(call->data);
  call->data = kernel.data;
  if (!IsWatched()) return kernel.kernel(call, args, results);
  return Protect([&] {
    RunWatched({.kind = KR_ACTIVITY_KERNEL,
                .name = call->op->name,
                .device = call->device,
                .stream = StreamToShow(call->device),
                .call = call,
                .args = args,
                .results = results,
                .plugin = kernel.plugin},
               [&] { Check(kernel.kernel(call, args, results)); });
  });
}

// It borrows the kernel, which lasts as long as any table that has it.
std::unique_ptr<Kernel> StandInFor(const Kernel& kernel) {
  KrKernelDef def = kernel;
  def.target = kernel.target_name.c_str();
  def.kernel = RunStandIn;
  def.data = const_cast<Kernel*>(&kernel);
  def.destroy = nullptr;
  auto stand_in = std::make_unique<Kernel>(def);
  stand_in->plugin = kernel.plugin;
  stand_in->serial = kernel.serial;
  return stand_in;
}

}  // namespace

void WatchKernels(DispatchTable& table) {
  for (std::vector<const Kernel*>& kernels : table.device_kernels) {
    for (const Kernel*& kernel : kernels) {
      if (!kernel->target_name.empty()) {
        kernel = table.stand_ins.emplace_back(StandInFor(*kernel)).get();
      }
    }
  }
}

}  // namespace keyrail::core
