#include "keyrail/watch.h"

#include <memory>

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// A lambda that watches while this lives.
class Watching {
 public:
  using Body = std::function<KrError*(const KrActivity&)>;

  explicit Watching(Body body, uint64_t flags = 0) {
    const KrWatcherDef def = {
        sizeof(def), flags,
        [](void* data, const KrActivity* work) { return (*static_cast<Body*>(data))(*work); },
        new Body(std::move(body)), [](void* data) { delete static_cast<Body*>(data); }};
    Check(api->watcher_add(nullptr, &def, &undo_));
  }
  Watching(const Watching&) = delete;
  Watching& operator=(const Watching&) = delete;
  ~Watching() { api->unregister(undo_); }

 private:
  KrRegistration undo_ = 0;
};

Watching::Body Noting(std::vector<std::string>& log, const char* who) {
  return [&log, who](const KrActivity& work) {
    log.push_back(Concat(who, " ", work.name));
    return work.perform(&work);
  };
}

TEST(WatchTest, WatchersNestAndLeaveTheRegistrysVersion) {
  const Tensor x = Sequence({2});
  "negative"_op(x);
  const uint64_t version = api->registry_version();
  std::vector<std::string> log;
  {
    const Watching first(Noting(log, "timer"), KR_WATCHER_INNERMOST);
    const Watching second(Noting(log, "checker"));
    EXPECT_THAT(Elements("negative"_op(x)), ElementsAre(-1, -2));
    log.resize(2);
  }
  "negative"_op(x);
  EXPECT_THAT(log, ElementsAre("checker negative", "timer negative"));
  EXPECT_EQ(api->is_watched(), 0);
  EXPECT_EQ(api->registry_version(), version);
}

TEST(WatchTest, NobodySeesAWatchersOwnWork) {
  const Tensor x = Sequence({2});
  std::vector<std::string> log;
  const Watching busy([&](const KrActivity& work) {
    EXPECT_EQ(api->is_watched(), 0);
    "exp"_op(x);
    return work.perform(&work);
  });
  const Watching other(Noting(log, "saw"));
  "negative"_op(x);
  EXPECT_THAT(log, ElementsAre("saw negative"));
}

TEST(WatchTest, WorkHappensExactlyOnceOrTheCallFails) {
  const auto call = [x = Sequence({2})] { "negative"_op(x); };
  {
    const Watching lazy([](const KrActivity&) { return nullptr; });
    EXPECT_THAT(ErrorOf(KR_ERROR_PLUGIN, call), HasSubstr("work that was not done"));
  }
  const Watching eager([](const KrActivity& work) {
    api->error_free(work.perform(&work));
    return work.perform(&work);
  });
  EXPECT_THAT(ErrorOf(KR_ERROR_PLUGIN, call), HasSubstr("twice"));
}

TEST(WatchTest, AWatcherOutlivesTheCallInWhichItIsRemoved) {
  const auto alive = std::make_shared<int>();
  std::unique_ptr<Watching> watching;
  watching = std::make_unique<Watching>([&watching, alive](const KrActivity& work) {
    watching.reset();
    EXPECT_EQ(alive.use_count(), 2);
    return work.perform(&work);
  });
  int runs = 0;
  const KrActivity own = {.size = sizeof(own),
                          .kind = 99,
                          .name = "mine",
                          .device = api->device_host(),
                          .perform = [](const KrActivity* self) -> KrError* {
                            ++*static_cast<int*>(self->data);
                            return nullptr;
                          },
                          .data = &runs};
  Check(api->activity_run(&own));
  EXPECT_EQ(alive.use_count(), 1);
  Check(api->activity_run(&own));
  EXPECT_EQ(runs, 2);
}

TEST(WatchTest, WhatIsIncompleteIsRefused) {
  bool destroyed = false;
  const KrWatcherDef def = {sizeof(def), 0, nullptr, &destroyed,
                            [](void* data) { *static_cast<bool*>(data) = true; }};
  EXPECT_THAT(ErrorOf(KR_ERROR_PLUGIN, [&] { Check(api->watcher_add(nullptr, &def, nullptr)); }),
              HasSubstr("`watch`"));
  EXPECT_TRUE(destroyed);
  const KrActivity empty = {.size = sizeof(empty)};
  EXPECT_THAT(ErrorOf(KR_ERROR_PLUGIN, [&] { Check(api->activity_run(&empty)); }),
              HasSubstr("`perform`"));
}

}  // namespace
}  // namespace keyrail::test
