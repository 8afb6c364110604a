// Eight threads use everything at once. Its worth is in running under ThreadSanitizer.
#include <gtest/gtest.h>

#include <barrier>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "keyrail/sdk/plugin.h"
#include "tests/hardening/workloads.h"

namespace keyrail::test {
namespace {

constexpr int kThreads = 8;

// Each thread runs all of the tasks, from a starting point of its own.
void RunTogether(const std::vector<std::function<void(int)>>& tasks, int rounds) {
  std::barrier start(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (int lane = 0; lane < kThreads; ++lane) {
    threads[lane] = std::jthread([&, lane] {
      start.arrive_and_wait();
      for (size_t step = 0; step < rounds * tasks.size(); ++step) {
        const size_t task = (step + lane * tasks.size() / kThreads) % tasks.size();
        ASSERT_NO_THROW(tasks[task](lane)) << "task " << task;
        std::this_thread::yield();
      }
    });
  }
}

std::vector<std::function<void(int)>> EveryWorkload() {
  std::vector<std::function<void(int)>> tasks;
  for (const Workload& workload : Workloads()) tasks.emplace_back(workload.run);
  return tasks;
}

KrError* PassOn(KrCall* call, const KrValue* args, KrValue* results) {
  return api->call(call->op, args, call->num_args, results);
}

// It comes first, so that the threads also race to start drivers and to fill caches.
TEST(ThreadsTest, PluginsAndKeysArriveWhileOthersDispatch) {
  auto tasks = EveryWorkload();
  std::mutex toy;  // It serves one thread at a time.
  tasks.emplace_back([&](int /*lane*/) {
    Check(api->plugin_load("core/testing/toy.so", nullptr));
    const std::scoped_lock lock(toy);
    RequireSum(Model(Example(GetDevice("toy"))), kModelSum);
  });
  tasks.emplace_back([](int lane) {
    const std::string name = Concat("lane", lane);
    const uint64_t mask = Registrar().Mode(name.c_str(), "fake", "autograd", PassOn)->mask;
    api->keys_include(mask, 0);
    RequireSum(Model(Example()), kModelSum);
    api->keys_include(0, mask);
  });
  RunTogether(tasks, 1);
}

TEST(ThreadsTest, ShareTensorsGraphsAndModes) {
  constexpr int kRounds = 12;
  const KrDevice* mtia = GetDevice("mtia");
  const Tensor x = Example();
  const Tensor on_device = Example(mtia);
  const Tensor weight = Example();
  Op("autograd::set_requires_grad").Invoke(weight, true);
  const Tensor rows = Op("zeros")(Borrow({kr_int(kThreads), kr_int(5)}));
  const Value graph = TraceModel(x, Tracing::kFake);
  const Value symbolic_graph = TraceModel(x, Tracing::kSymbolic);
  const Value device_graph = TraceModel(on_device, Tracing::kFake);
  const Value fake_mode = Op("fake::new_mode").Invoke();
  const Tensor symbolic = Op("fake::symbolic")(fake_mode, Example(), "x");
  const Value autocast = Op("autocast::new_mode").Invoke(kr_dtype(KR_DTYPE_FLOAT16));

  auto tasks = EveryWorkload();
  const auto add = [&](std::function<void(int)> task) {
    tasks.insert(tasks.begin() + 2 * (tasks.size() - Workloads().size()), std::move(task));
  };
  add([&](int /*lane*/) { RequireSum(Replay(graph, x), kModelSum); });
  add([&](int lane) {
    const int width = 3 + lane * 1000;  // The CPU compiles it for the larger ones.
    const Tensor zeros =
        Op("zeros")(Borrow({kr_int(2), kr_int(width)}), kr_dtype(KR_DTYPE_FLOAT32));
    RequireSum(Replay(symbolic_graph, zeros), 36 * width);
  });
  add([&](int /*lane*/) {
    const StreamScope own(mtia);
    RequireSum(Replay(device_graph, on_device), kModelSum);
  });
  add([&](int /*lane*/) { RequireSum(Replay(TraceModel(x, Tracing::kReal), x), kModelSum); });
  add([&](int /*lane*/) {
    const FakeScope fake(fake_mode);
    EXPECT_EQ(Model(x)->numel, 4);
    EXPECT_EQ(Size(Model(symbolic)->numel).Hint(), 4);
  });
  add([&](int /*lane*/) {
    const ModeScope casting(GetKey("autocast"), autocast->as.object);
    Op("autograd::backward").Invoke(Borrow({Borrow(Op("sum")(Model(weight)))}));
  });
  add([&](int /*lane*/) {
    const Value mode = Op("functional::new_mode").Invoke();
    Tensor y;
    {
      const ModeScope functional(GetKey("functional"), mode->as.object);
      y = Model(x);
    }
    Op("functional::finish").Invoke(mode);
    RequireSum(y, kModelSum);
  });
  add([&](int lane) { Op("add_")(Op("slice")(rows, Borrow({kr_int(lane)})), 1); });
  add([&](int lane) { Check(api->memory_empty_cache(lane % 2 == 0 ? mtia : api->device_host())); });
  RunTogether(tasks, kRounds);

  RequireSum(rows, kThreads * kRounds * 5);
  RequireSum(Op("autograd::get_grad")(weight), kThreads * kRounds * 480);
}

}  // namespace
}  // namespace keyrail::test
