// Fails each allocation of the sample program in turn: the host's, and those behind the devices'.
//
// This process only loads the plugins. Everything runs in its children, so that each starts with
// nothing cached and no driver started, and on new threads, so that each run is a thread's first.
#include <execinfo.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <functional>
#include <thread>

#include "absl/crc/crc32c.h"
#include "core/testing/host.h"
#include "keyrail/sdk/plugin.h"
#include "tests/hardening/heap.h"
#include "tests/hardening/workloads.h"

namespace keyrail::test {
namespace {

using namespace std::chrono_literals;

// What a child leaves for its parent, even if it crashes.
struct Progress {
  int64_t allocation;
  int64_t errors;
  int64_t live_blocks;
  bool reached_end;
  Backtrace where;
};

Progress& progress = *static_cast<Progress*>(
    mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

[[noreturn]] void Die(const char* why, const char* detail = "") {
  EndShortage();
  std::fprintf(stderr, "%s%s\n", why, detail);
  _exit(1);
}

testing::AssertionResult InChild(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(240);
    [&]() noexcept { body(); }();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  if (status == 0) return testing::AssertionSuccess();
  backtrace_symbols_fd(progress.where.frames, progress.where.size, STDERR_FILENO);
  return testing::AssertionFailure()
         << "status " << status << " at allocation " << progress.allocation;
}

void OnNewThread(const std::function<void()>& body) { std::thread(body).join(); }

// Takes any failure that queued work has left, and has the devices give back all of their memory.
void EmptyDevices() {
  for (const KrDevice* device : {GetDevice("mtia"), api->device_host()}) {
    while (KrError* error = api->memory_empty_cache(device)) {
      if (error->code != KR_ERROR_MEMORY) Die("a wait gave another error: ", error->message);
      api->error_free(error);
    }
    KrMemoryStats stats = {sizeof(stats)};
    Check(api->memory_stats(device, &stats));
    if (stats.reserved_bytes != 0) Die("memory leaked on ", device->label);
  }
}

void RunUnhindered(const Workload& workload) {
  OnNewThread([&] {
    EmptyDevices();
    workload.run(0);
    EmptyDevices();
  });
}

// The thread of a stream takes a moment to end.
void NoteLiveBlocks(const Workload& workload) {
  RunUnhindered(workload);
  RunUnhindered(workload);
  std::this_thread::sleep_for(30ms);
  progress.live_blocks = LiveHeap().blocks;
}

// Runs the workload with a shortage at `progress.allocation`, and then without.
void Survive(const Workload& workload, Shortage shortage) {
  OnNewThread([&] {
    StartShortage(progress.allocation, shortage, progress.where);
    try {
      workload.run(0);
    } catch (const Error& error) {
      if (error.code() != KR_ERROR_MEMORY) Die("it gave another error: ", error.what());
      ++progress.errors;
    } catch (const std::exception& error) {
      Die("it gave a wrong result, or an exception crossed the ABI: ", error.what());
    }
    if (api->keys_active() != 0 || api->keys_exclude(0, 0) != 0) Die("a mode stayed behind");
  });
  progress.reached_end = !EndShortage();
  RunUnhindered(workload);
  for (int waits = 0; LiveHeap().blocks > progress.live_blocks; ++waits) {
    if (waits == 10'000) Die("host memory leaked");
    std::this_thread::sleep_for(waits < 1000 ? 100us : 500us);
  }
}

void SweepFirstRuns(const Workload& workload) {
  // Abseil would lose a block, once, if it failed to make the tables for graph files' checksums.
  absl::ComputeCrc32c(std::string(1024, 0));
  progress = {};
  ASSERT_TRUE(InChild([&] { NoteLiveBlocks(workload); }));
  for (; !progress.reached_end; ++progress.allocation) {
    ASSERT_TRUE(InChild([&] { Survive(workload, Shortage::kOnce); }));
  }
  EXPECT_GT(progress.errors, 0);
  std::printf("%s: %ld allocations in its first run\n", workload.name, progress.allocation - 1);
}

class AllocationTest : public testing::TestWithParam<Workload> {};

TEST_P(AllocationTest, EachOfTheFirstRunFails) { SweepFirstRuns(GetParam()); }

TEST_P(AllocationTest, EachOfALaterRunFails) {
  for (const Shortage shortage : {Shortage::kOnce, Shortage::kLasting}) {
    progress = {};
    ASSERT_TRUE(InChild([&] {
      NoteLiveBlocks(GetParam());
      for (; !progress.reached_end; ++progress.allocation) Survive(GetParam(), shortage);
    })) << (shortage == Shortage::kOnce ? "alone" : "with all that follow it");
    EXPECT_GT(progress.errors, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(, AllocationTest,
                         testing::ValuesIn(Workloads().begin(), Workloads().end()),
                         [](const auto& info) { return info.param.name; });

// The loader records any failure as a refusal.
void Load(const char* path) {
  if (KrError* error = api->plugin_load(path, nullptr)) {
    if (error->code != KR_ERROR_PLUGIN) Throw(error);
    api->error_free(error);
    Throw(api->error_new(KR_ERROR_MEMORY, "the plugin was refused", nullptr));
  }
}

TEST(PluginAllocationTest, APluginLoadsAfterAnyFailedAttempt) {
  const Workload load = {"Plugins", [](int /*lane*/) {
                           Load("core/testing/counting_mode.so");
                           Load("core/testing/toy.so");
                           const Value counter = Op("counting::new").Invoke();
                           const ModeScope counting(GetKey("counting"), counter->as.object);
                           Example(GetDevice("toy"));
                         }};
  // What a refused plugin had made stays, since the ABI calls it immortal.
  progress = {.live_blocks = INT64_MAX};
  for (; !progress.reached_end; ++progress.allocation) {
    ASSERT_TRUE(InChild([&] { Survive(load, Shortage::kOnce); }));
  }
  EXPECT_GT(progress.errors, 0);
}

TEST(InfallibleEntriesTest, NeedNoMemoryOnAThreadsFirstUse) {
  EXPECT_TRUE(InChild([] {
    const KrKey* key = GetKey("autocast");
    const Object owner = NewToken();
    Tensor chain = Sequence({1});
    const WeakRef last(chain.get());
    for (int i = 0; i < 100'000; ++i) {
      const Tensor link = NewView(chain.get(), chain->layout);
      SetAttachment(link.get(), owner.get(), Borrow(chain));
      chain = link;
    }
    WeakRef dead(NewToken().get());
    const KrRegistration defined = Registrar().Define("hardening::unused(Tensor x) -> Tensor");
    api->error_free(api->call(api->op_find("hardening::unused"), nullptr, 0, Value().Out()));

    OnNewThread([&] {
      StartShortage(0, Shortage::kLasting, progress.where);
      api->yield();
      api->keys_include(key->mask, 0);
      api->keys_exclude(1, 0);
      api->fallback_allow(0);
      chain = nullptr;
      dead = {};
      api->unregister(defined);
      const bool answers = api->mode_top(key) == nullptr && api->interrupt_check() == nullptr &&
                           api->op_find("hardening::unused") == nullptr && last.expired();
      if (EndShortage() || !answers) Die("one of them allocated, or did not do its work");

      Sequence({1});  // The settings carry over into the state that this gives the thread.
      if (api->keys_include(0, 0) != key->mask || api->keys_exclude(0, 0) != 1 ||
          api->fallback_allow(1) != 0) {
        Die("a setting was lost");
      }
    });
  }));
}

}  // namespace
}  // namespace keyrail::test
