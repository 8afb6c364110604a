// The services behind `kr.verify`.
#include "keyrail/sdk/plugin.h"

#include <dlfcn.h>

#include <filesystem>

#include "plugins/verify/verifier.h"

namespace keyrail::verify {
namespace {

struct Verification {
  static constexpr char kTypeName[] = "verification";

  Verification() = default;
  Verification(const Verification&) = delete;
  Verification& operator=(const Verification&) = delete;
  ~Verification() { api->unregister(watcher); }

  const std::shared_ptr<Counts> counts = std::make_shared<Counts>();
  KrRegistration watcher = 0;
};

// The operators' tolerances come with their samples, which most programs never need.
void LoadTolerances() {
  if (api->op_find("samples::invariants") != nullptr) return;
  Dl_info core{};
  const bool found = dladdr(reinterpret_cast<void*>(api->call), &core) != 0;
  const std::filesystem::path library = found ? core.dli_fname : "";
  Check(api->plugin_load((library.parent_path() / "samples.so").c_str(), nullptr));
}

void Start(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  api->yield();
  Check(api->device_check(args[0].as.device));
  if (api->device_host() == nullptr) Fail(KR_ERROR_DEVICE, "there is no CPU to compare with");
  LoadTolerances();
  Object object = MakeObject<Verification>();
  auto& verification = Unwrap<Verification>(object.get());
  const KrWatcherDef def = {
      .size = sizeof(def),
      .watch =
          [](void* data, const KrActivity* activity) {
            return Protect([&] { static_cast<const Verifier*>(data)->Watch(*activity); });
          },
      .data = new Verifier{args[0].as.device, std::string(StringOf(args[1])), Value::Copy(args[2]),
                           verification.counts},
      .destroy = [](void* data) { delete static_cast<Verifier*>(data); }};
  Check(api->watcher_add(nullptr, &def, &verification.watcher));
  results[0] = kr_object(object.Release());
}

void Stop(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  api->unregister(Unwrap<Verification>(args[0].as.object).watcher);
}

void Count(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  Counts& counts = *Unwrap<Verification>(args[0].as.object).counts;
  results[0] = kr_int(counts.kernels);
  results[1] = kr_int(counts.parts);
  const std::lock_guard lock(counts.mutex);
  auto next = counts.unchecked.begin();
  results[2] = Value::List(counts.unchecked.size(), [&](size_t) {
                 const auto& [name, count] = *next++;
                 return Value::Copy(Borrow({StringValue(name), kr_int(count)}));
               }).Release();
}

}  // namespace
}  // namespace keyrail::verify

KEYRAIL_PLUGIN("verify", registrar) {
  using namespace keyrail;
  using namespace keyrail::verify;
  registrar.Service(
      R"(verify::start(Device device, str folder="", Object? on_fault=None) -> Object)",
      kKernel<Start>,
      "Holds the device's kernels and compiled parts against the CPU, on every thread, until stop "
      "or until the result is released. A call that disagrees is saved under folder, and fails.");
  registrar.Service("verify::stop(Object verification) -> ()", kKernel<Stop>, "Ends the checks.");
  registrar.Service(
      "verify::counts(Object verification) -> (int kernels, int parts, Any unchecked)",
      kKernel<Count>,
      "How many calls were checked, and [name, calls] for those that could not be.");
}
