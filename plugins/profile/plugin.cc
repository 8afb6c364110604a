// The services behind `kr.profile`.
#include "keyrail/sdk/plugin.h"

#include <pthread.h>

#include <atomic>
#include <memory>

#include "plugins/profile/chrome_trace.h"
#include "plugins/profile/recorder.h"
#include "plugins/profile/table.h"

namespace keyrail::profile {
namespace {

constinit std::atomic<int64_t> forks = 0;  // Between the first process and this one.

struct Profile {
  static constexpr char kTypeName[] = "profile";

  Profile() = default;
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile() { api->unregister(watcher); }

  const std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  KrRegistration watcher = 0;
};

struct Watcher {
  // A forked child records nothing: it might never stop, and another thread may have had the lock.
  KrError* Watch(const KrActivity& activity) const {
    return forks == forks_at_start ? recorder->Watch(activity) : activity.perform(&activity);
  }

  std::shared_ptr<Recorder> recorder;
  int64_t forks_at_start = forks;
};

void Start(KrCall& /*call*/, const KrValue* /*args*/, KrValue* results) {
  Object object = MakeObject<Profile>();
  auto& profile = Unwrap<Profile>(object.get());
  const KrWatcherDef def = {
      .size = sizeof(def),
      .flags = KR_WATCHER_INNERMOST,
      .watch = [](void* data,
                  const KrActivity* work) { return static_cast<Watcher*>(data)->Watch(*work); },
      .data = new Watcher{profile.recorder},
      .destroy = [](void* data) { delete static_cast<Watcher*>(data); }};
  Check(api->watcher_add(nullptr, &def, &profile.watcher));
  results[0] = kr_object(object.Release());
}

void Stop(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  api->unregister(Unwrap<Profile>(args[0].as.object).watcher);
}

Timeline TimelineOf(const KrValue& profile) {
  return Unwrap<Profile>(profile.as.object).recorder->Read();
}

void Rows(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const std::vector<Row> rows = RowsOf(TimelineOf(args[0]));
  const auto fields = [&](size_t i) {
    const Row& row = rows[i];
    return Value::Copy(Borrow({Borrow(NameOf(row.kind)), StringValue(row.name), Borrow(row.device),
                               kr_int(row.calls), kr_float(row.seconds), kr_uint(row.nbytes)}));
  };
  results[0] = Value::List(rows.size(), fields).Release();
}

void Table(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = Value::Copy(StringValue(FormatTable(RowsOf(TimelineOf(args[0]))))).Release();
}

void Trace(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const std::string json = ChromeTrace(TimelineOf(args[0]));
  if (json.size() >= UINT32_MAX) {
    Fail(KR_ERROR_OVERFLOW, "the trace would take ", json.size(),
         " bytes, and the limit is 4 GB; profile a shorter stretch of the program");
  }
  results[0] = Value::Copy(StringValue(json)).Release();
}

void Register(const Registrar& registrar) {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  registrar.Service("profile::start() -> Object", kKernel<Start>,
                    "Records the work of every device and thread, until stop or until the result "
                    "is released.");
  registrar.Service("profile::stop(Object profile) -> ()", kKernel<Stop>,
                    "Ends the recording. It does not wait for any device.");
  registrar.Service("profile::rows(Object profile) -> Any", kKernel<Rows>,
                    "[kind, name, device, calls, seconds, bytes] for each row of the table.");
  registrar.Service("profile::table(Object profile) -> str", kKernel<Table>,
                    "The totals as text, the longest first.");
  registrar.Service("profile::trace(Object profile) -> str", kKernel<Trace>,
                    "The timeline, as the JSON of Chrome's trace events.");
}

}  // namespace
}  // namespace keyrail::profile

KEYRAIL_PLUGIN("profile", registrar) { keyrail::profile::Register(registrar); }
