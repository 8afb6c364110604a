// Streams, the allocator and the fallback on a device with real threads. CI runs this under TSan,
// so it brings a host device of its own instead of loading the CPU plugin.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include "core/testing/host.h"
#include "keyrail/sdk/format.h"

namespace keyrail::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using Stream = Ref<KrStream>;
using Event = Ref<KrEvent>;

constinit const Op kIncrement("relay::increment_"), kStall("relay::stall"),
    kResume("relay::resume"), kFail("relay::fail"), kHold("relay::hold");

const KrDevice* Relay() { return GetDevice("relay"); }

template <typename T = float>
Tensor Filled(int64_t count, T value) {
  const SizeVector shape{count};
  const KrLayout layout = MakeLayout(sizeof(T) == 4 ? KR_DTYPE_FLOAT32 : KR_DTYPE_FLOAT64, shape);
  const Tensor host = NewTensor(api->device_host(), layout);
  std::fill_n(DataOf<T>(host.get()), count, value);
  Tensor tensor = NewTensor(Relay(), layout);
  Check(api->storage_copy(tensor->storage, 0, host->storage, 0, count * sizeof(T)));
  return tensor;
}

template <typename T = float>
std::vector<T> Read(const Tensor& tensor) {
  const Tensor host = NewTensor(api->device_host(), tensor->layout);
  Check(api->storage_copy(host->storage, 0, tensor->storage, 0, tensor->numel * sizeof(T)));
  return {DataOf<T>(host.get()), DataOf<T>(host.get()) + tensor->numel};
}

Stream EnterNewStream() {
  Stream stream;
  Check(api->stream_new(Relay(), stream.Out()));
  Check(api->stream_set_current(stream.get()));
  return stream;
}

Event Record(const Stream& stream, bool timed = false) {
  Event event;
  Check((timed ? api->event_record_timed : api->event_record)(stream.get(), event.Out()));
  return event;
}

void Synchronize() { Check(api->device_synchronize(Relay())); }

KrMemoryStats Memory() {
  KrMemoryStats stats{.size = sizeof(stats)};
  Check(api->memory_stats(Relay(), &stats));
  return stats;
}

int64_t OpenStreams() {
  Value stats;
  Check(api->device_def("relay")->stats(Relay(), stats.Out()));
  return stats->as.items[1].as.items[1].as.i;
}

void OnThreads(const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) threads.emplace_back(body, i);
}

class Streams : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    if (api->device_host() != nullptr) return;
    KrDeviceDef host{.name = "host", .flags = KR_DEVICE_HOST, .dl_type = kDLCPU};
    host.allocate = [](const KrDevice*, uint64_t nbytes, void** handle) {
      return Protect([&] { *handle = new std::byte[nbytes]; });
    };
    host.free = [](const KrDevice*, void* handle, uint64_t) {
      delete[] static_cast<std::byte*>(handle);
    };
    host.copy = [](const KrLocation*, const KrLocation*, uint64_t, void*) {
      return api->error_new(KR_ERROR_NOT_IMPLEMENTED, "relay does the copying", nullptr);
    };
    Registrar().Device(host);
    RegisterBody(KR_ROLE_DEVICE, "relay::increment_", "host",
                 [](KrCall&, const KrValue* args, KrValue*) {
                   const KrTensor* x = args[0].as.tensor;
                   std::for_each_n(DataOf<double>(x), x->numel, [](double& item) { ++item; });
                 });
  }

  void TearDown() override {
    kResume.Invoke();
    Check(api->context_restore(nullptr));
    Check(api->memory_empty_cache(Relay()));
    EXPECT_EQ(Memory().allocated_bytes, 0);
    EXPECT_EQ(Memory().reserved_bytes, 0);
  }
};

TEST_F(Streams, ThreadsShareTheDefaultStream) {
  OnThreads([](int thread) {
    for (int i = 0; i < 300; ++i) {
      const Tensor x = Filled<float>(16, static_cast<float>(thread));
      kIncrement.Invoke(x);
      if (i % 10 != 0) continue;
      ASSERT_THAT(Read(x), Each(thread + 1));
    }
  });
}

// Each tensor is dropped with a write still queued, so early reuse would spoil another's values.
TEST_F(Streams, ThreadsMakeAndDropStreamsWhileOthersWaitAndEmptyTheCache) {
  OnThreads([](int thread) {
    std::mt19937 random(thread);
    for (int i = 0; i < 400; ++i) {
      if (random() % 16 == 0) EnterNewStream();
      if (random() % 64 == 0) Check(api->memory_empty_cache(Relay()));
      const Tensor x = Filled<float>(static_cast<int64_t>(16 + random() % 64), 1);
      if (random() % 4 == 0) {
        ASSERT_THAT(Read(x), Each(1));
      }
      kIncrement.Invoke(x);
    }
  });
}

TEST_F(Streams, ManyStreamsReadOneTensorAndAnyMayDropItLast) {
  for (int round = 0; round < 30; ++round) {
    std::vector shares(4, Filled<float>(256, 7));
    Synchronize();
    OnThreads([&](int thread) {
      EnterNewStream();
      const Tensor copy = Filled<float>(256, 0);
      Check(api->storage_copy(copy->storage, 0, shares[thread]->storage, 0, 1024));
      shares[thread] = nullptr;
      Filled<float>(256, -1);
      ASSERT_THAT(Read(copy), Each(7));
    });
  }
}

TEST_F(Streams, ThreadsFallBackAtOnceAndEveryTripIsCounted) {
  OnThreads([](int) {
    EnterNewStream();
    const Tensor x = Filled<double>(8, 0);
    for (int i = 0; i < 50; ++i) kIncrement.Invoke(x);
    ASSERT_THAT(Read<double>(x), Each(50));
  });
  Value counts;
  Check(api->fallback_counts(Relay(), 1, counts.Out()));
  EXPECT_EQ(FormatValue(*counts), "[[relay::increment_, 200]]");
}

TEST_F(Streams, TheDevicesDTypesAreItsKernelsDefault) {
  api->fallback_allow(0);
  EXPECT_THAT(ErrorOf(KR_ERROR_DEVICE, [] { kIncrement.Invoke(Filled<double>(1, 0)); }),
              HasSubstr("relay has no float64; use float32"));
}

TEST_F(Streams, AFullDeviceTakesBackWhatOtherStreamsHaveFreed) {
  std::atomic<int> served = 0;
  OnThreads([&](int) {
    EnterNewStream();
    for (int i = 0; i < 40; ++i) {
      KrError* error = Protect([&] {
        const Tensor x = Filled<float>(40'000 + 20'000 * (i % 3), 1);
        kIncrement.Invoke(x);
        ++served;
      });
      if (error == nullptr) continue;
      ASSERT_EQ(Error(error).code(), KR_ERROR_MEMORY);
    }
  });
  EXPECT_GT(served, 100);  // Far more than fit at once.
  EXPECT_THAT(Read(Filled<float>(250'000, 3)), Each(3));
}

TEST_F(Streams, ADroppedStreamEndsAndItsMemoryServesOthersOnceItsWorkIsDone) {
  const Tensor outlives_it = Filled<float>(1, 0);
  Synchronize();
  const int64_t before = OpenStreams();
  EnterNewStream();
  kStall.Invoke();
  kIncrement.Invoke(outlives_it);
  const void* handle = Filled<float>(100, 1)->storage->data;
  Check(api->context_restore(nullptr));
  EXPECT_EQ(OpenStreams(), before);

  const Tensor early = Filled<float>(100, 2);
  EXPECT_NE(early->storage->data, handle);
  kResume.Invoke();
  Synchronize();
  EXPECT_THAT(Read(outlives_it), Each(1));
  EXPECT_EQ(Filled<float>(100, 3)->storage->data, handle);
}

TEST_F(Streams, AFailureWaitsForTheProgramEvenIfItsStreamIsGoneOrTheHostMetItFirst) {
  EnterNewStream();
  kFail.Invoke();
  Check(api->context_restore(nullptr));
  Filled<float>(150'000, 0);
  const Tensor after_emptying_the_cache = Filled<float>(250'000, 0);
  EXPECT_EQ(ErrorOf(KR_ERROR_DEVICE, Synchronize), "relay was told to fail");
  Synchronize();
}

TEST_F(Streams, ImportedMemoryIsReleasedOnceAfterItsQueuedWork) {
  struct Lent {
    float value = 0;
    float seen_at_release = 0;
    std::atomic<int> releases = 0;
  } lent;
  const DLTensor source = {&lent.value, {kDLROCM, 0}, 0, ToDLDataType(KR_DTYPE_FLOAT32)};
  const auto release = [](void* context) {
    auto* self = static_cast<Lent*>(context);
    self->seen_at_release = self->value;
    ++self->releases;
  };
  Tensor x;
  Check(api->dlpack_import(&source, 0, release, &lent, x.Out()));
  kStall.Invoke();
  kHold.Invoke(x);  // The last reference dies on the stream's own thread.
  kIncrement.Invoke(x);
  x = nullptr;
  EXPECT_EQ(lent.releases, 0);
  kResume.Invoke();
  while (lent.releases == 0) Synchronize();
  EXPECT_EQ(lent.releases, 1);
  EXPECT_EQ(lent.seen_at_release, 1);
}

TEST_F(Streams, TimedEventsNoteWhenTheStreamReachedThem) {
  const Stream stream = EnterNewStream();
  const Event start = Record(stream, true);
  Check(api->event_synchronize(start.get()));
  kStall.Invoke();
  const Event end = Record(stream, true);
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  kResume.Invoke();
  double seconds = 0;
  Check(api->event_elapsed(start.get(), end.get(), &seconds));
  EXPECT_GE(seconds, 0.005);
  ErrorOf(KR_ERROR_VALUE,
          [&] { Check(api->event_elapsed(start.get(), Record(stream).get(), &seconds)); });
}

TEST_F(Streams, AChildThatIsForkedAmidOtherThreadsWorkRaises) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "ASan's own allocator may be locked at the fork";
#endif
  Tensor shared = Filled<float>(4, 0);
  Synchronize();
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      EnterNewStream();
      Read(Filled<float>(4, 0));
    }
  });
  kStall.Invoke();
  kIncrement.Invoke(shared);
  for (int i = 0; i < 10; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      const auto raises = [](const auto& use) {
        const KrError* error = Protect(use);
        return error != nullptr && error->code == KR_ERROR_DEVICE;
      };
      const bool all = raises(Synchronize) && raises([&] { kIncrement.Invoke(shared); });
      shared = nullptr;
      _exit(all ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace keyrail::test
