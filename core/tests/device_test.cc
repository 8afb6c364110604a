#include <sys/wait.h>
#include <unistd.h>

#include "core/testing/host.h"
#include "keyrail/sdk/format.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Stream = Ref<KrStream>;
using Event = Ref<KrEvent>;

class Toy : public testing::Test {
 protected:
  void SetUp() override { Fallbacks(); }
  void TearDown() override {
    Check(api->context_restore(nullptr));
    Check(api->memory_empty_cache(toy_));
  }

  Tensor OnToy(const SizeVector& shape, KrDType dtype = KR_DTYPE_FLOAT32) const {
    return Op("transfer")(Sequence(shape, dtype), toy_);
  }
  Tensor Bytes(int64_t count) const {
    return NewTensor(toy_, MakeLayout(KR_DTYPE_UINT8, SizeVector{count}));
  }
  std::string Fallbacks() const {
    Value counts;
    Check(api->fallback_counts(toy_, 1, counts.Out()));
    return FormatValue(*counts);
  }
  Stream EnterNewStream() const {
    Stream stream;
    Check(api->stream_new(toy_, stream.Out()));
    Check(api->stream_set_current(stream.get()));
    return stream;
  }
  static Event Record(const Stream& stream) {
    Event event;
    Check(api->event_record(stream.get(), event.Out()));
    return event;
  }

  const KrDevice* const toy_ = GetDevice("toy");
};

TEST_F(Toy, DevicesAreATableByName) {
  Value devices;
  Check(api->device_list(devices.Out()));
  EXPECT_EQ(FormatValue(*devices), "['cpu', 'toy:0', 'toy:1']");
  EXPECT_EQ(GetDevice("toy:0"), toy_);
  const auto reason = [](const char* label) {
    return ErrorOf(KR_ERROR_DEVICE,
                   [&] { Op("ones")(Borrow({kr_int(1)}), kr_none(), GetDevice(label)); });
  };
  EXPECT_EQ(reason("toy:2"), "ones: there is no toy:2: toy has 2 devices");
  EXPECT_EQ(reason("cuda"), "ones: no loaded plugin provides the device 'cuda' (loaded: cpu, toy)");
  for (const char* bad : {"", "Toy", "toy:", "toy:-1", "toy:1x", "fake"}) {
    ErrorOf(KR_ERROR_VALUE, [&] { GetDevice(bad); });
  }
}

TEST_F(Toy, CopiesBetweenAnyDevices) {
  const Tensor far = Op("transfer")(Op("transpose")(OnToy({2, 2})), GetDevice("toy:1"));
  EXPECT_THAT(Elements(far), ElementsAre(1, 3, 2, 4));
  EXPECT_EQ(ErrorOf(KR_ERROR_VALUE, [&] { Op("add")(far, Sequence({2})); }),
            "add: the tensors are on different devices, toy:1 and cpu; move one with .to()");
  ErrorOf(KR_ERROR_VALUE, [&] { Op("add_")(Sequence({}), OnToy({})); });
}

TEST_F(Toy, ItsKernelRunsWithNoFallback) {
  api->fallback_allow(0);
  const Tensor x = OnToy({3});
  EXPECT_THAT(Elements(Op("add_")(x, x)), ElementsAre(2, 4, 6));
  EXPECT_EQ(ErrorOf(KR_ERROR_DEVICE, [&] { Op("add")(x, OnToy({3}, KR_DTYPE_FLOAT64)); }),
            "add: toy has no kernel for float64 (falling back to cpu is switched off)");
  EXPECT_THAT(
      ErrorOf(KR_ERROR_DEVICE, [&] { Op("add")(OnToy({1, 1, 1, 1}), OnToy({1, 1, 1, 1})); }),
      HasSubstr("toy stops at three dimensions"));
}

TEST_F(Toy, HostAdaptsOperandsToItsKernel) {
  const Tensor x = OnToy({2, 2});
  EXPECT_THAT(Elements(Op("add")(x, 10)), ElementsAre(11, 12, 13, 14));
  EXPECT_THAT(Elements(Op("add")(Sequence({}), x)), ElementsAre(2, 3, 4, 5));
  EXPECT_THAT(Elements(Op("add")(x, OnToy({2}, KR_DTYPE_INT8))), ElementsAre(2, 4, 4, 6));
  const Tensor sum = Op("add")(Op("transpose")(x), 1);
  EXPECT_THAT(Numbers(StridesOf(sum.get())), ElementsAre(1, 2));
  EXPECT_THAT(Elements(sum), ElementsAre(2, 4, 3, 5));
  EXPECT_THAT(Fallbacks(), testing::Not(HasSubstr("add")));
}

TEST_F(Toy, EverythingElseDecomposesOrFallsBack) {
  const Tensor x = OnToy({2, 2});
  EXPECT_THAT(Elements(Op("matmul")(x, x)), ElementsAre(7, 10, 15, 22));
  EXPECT_THAT(Elements(Op("arange")(2, kr_none(), 1, kr_none(), toy_)), ElementsAre(0, 1));
  EXPECT_EQ(Op("item").Invoke(Op("sum")(x))->as.f, 10);
  EXPECT_EQ(Fallbacks(), "[[arange, 1], [matmul, 1], [sum, 1]]");
  EXPECT_THAT(
      Elements(Op("softmax")(x)),
      testing::Pointwise(testing::DoubleNear(1e-6), Elements(Op("softmax")(Sequence({2, 2})))));
}

TEST_F(Toy, FallbackWritesBackThroughViews) {
  const Tensor x = OnToy({3, 4});
  const Tensor view = Op("slice")(x, Borrow({Range(2, 0, -1), Range(0, 4, 2)}));
  Op("multiply_")(view, -1);
  EXPECT_THAT(Elements(x), ElementsAre(1, 2, 3, 4, -5, 6, -7, 8, -9, 10, -11, 12));
}

TEST_F(Toy, StreamsWaitForEventsAndReportLateFailures) {
  const Tensor zeros = Op("zeros")(Borrow({kr_int(2)}), kr_dtype(KR_DTYPE_FLOAT32), toy_);
  Check(api->device_synchronize(toy_));
  const Stream producer = EnterNewStream();
  const Tensor sum = Op("add")(OnToy({2}), OnToy({2}));
  const Event ready = Record(producer);
  EXPECT_EQ(api->event_done(ready.get()), 0);
  Check(api->stream_wait(EnterNewStream().get(), ready.get()));
  EXPECT_THAT(Elements(sum), ElementsAre(2, 4));
  EXPECT_EQ(api->event_done(ready.get()), 1);

  Op("divide")(sum, zeros);
  EXPECT_EQ(ErrorOf(KR_ERROR_DEVICE, [&] { Check(api->device_synchronize(toy_)); }),
            "toy divided by zero");
  Check(api->device_synchronize(toy_));
}

TEST_F(Toy, MemoryIsNotReusedWhileAnotherStreamNeedsIt) {
  const Stream owner = EnterNewStream();
  Tensor input = OnToy({2});
  Check(api->device_synchronize(toy_));
  const Stream reader = EnterNewStream();
  const Tensor sum = Op("add")(input, input);
  const void* handle = input->storage->data;
  input = nullptr;

  Check(api->stream_set_current(owner.get()));
  const Tensor next = Bytes(8);
  EXPECT_NE(next->storage->data, handle);
  Check(api->device_synchronize(toy_));
  EXPECT_THAT(Elements(sum), ElementsAre(2, 4));
  EXPECT_EQ(Bytes(8)->storage->data, handle);
}

TEST_F(Toy, OneStreamReusesItsOwnMemoryAtOnce) {
  const void* handle = OnToy({2})->storage->data;
  EXPECT_EQ(Bytes(8)->storage->data, handle);
  EnterNewStream();
  EXPECT_NE(Bytes(8)->storage->data, handle);
}

TEST_F(Toy, OutOfMemoryEmptiesTheCacheFirstAndIsSurvived) {
  Bytes(400'000);
  const Tensor large = Bytes(800'000);
  EXPECT_THAT(
      ErrorOf(KR_ERROR_MEMORY, [&] { Bytes(400'000); }),
      HasSubstr("cannot allocate 400000 bytes on toy:0, where 800000 are in use: toy is full"));
  EXPECT_THAT(Elements(OnToy({2})), ElementsAre(1, 2));
}

TEST_F(Toy, ForkedChildKeepsTheHostAndLosesTheStreams) {
  const Tensor x = OnToy({2});
  const pid_t child = fork();
  if (child == 0) {
    const KrError* error = Protect([&] { Op("add")(x, x); });
    const bool host_works = Elements(Op("negative")(Sequence({1})))[0] == -1;
    _exit(error != nullptr && error->code == KR_ERROR_DEVICE && host_works ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace keyrail::test
