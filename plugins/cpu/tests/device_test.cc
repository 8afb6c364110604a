// Memory, indexing and services.
#include <unistd.h>

#include <filesystem>

#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(Device);

TEST_P(Device, GathersAlongAnyAxis) {
  for (int trial = 0; trial < 90; ++trial) {
    const Tensor x = Random(AnyDType(), AnyShape(1, 4, trial % 10 == 0 ? 20000 : 1000));
    const Array values = Read(x);
    const int64_t axis = Pick(0, RankOf(x.get()) - 1);
    const int64_t size = values.shape[axis];
    const Array picks = Tabulate(AnyShape(0, 2, 8), [&](int64_t) { return Pick(-size, size - 1); });
    Shape shape = values.shape;
    shape.insert(shape.erase(shape.begin() + axis), picks.shape.begin(), picks.shape.end());
    const int64_t inner = CountOf({values.shape.begin() + axis + 1, values.shape.end()});
    const int64_t count = CountOf(picks.shape);
    const Array expected = Tabulate(shape, [&](int64_t i) {
      const int64_t pick =
          (static_cast<int64_t>(picks.values[i / inner % count].real()) + size) % size;
      return values.values[(i / inner / count * size + pick) * inner + i % inner];
    });
    const Tensor indices = Scattered(trial % 2 == 0 ? KR_DTYPE_INT64 : KR_DTYPE_INT16, picks);
    EXPECT_TRUE(Matches(Op("gather")(x, indices, axis), expected));
  }
}

TEST_P(Device, NamesTheFirstIndexOutOfRange) {
  const Tensor x = Random(KR_DTYPE_FLOAT32, {5});
  const Tensor many = Op("arange")(-5, 100000);
  EXPECT_TRUE(Fails(KR_ERROR_INDEX, "index 5 ", [&] { Op("gather")(x, many, 0); }));
  const Tensor lowest = Dense(KR_DTYPE_INT64, {{1}, {INT64_MIN}});
  EXPECT_TRUE(Fails(KR_ERROR_INDEX, "-9223372036854775808", [&] { Op("gather")(x, lowest, 0); }));
  const Tensor highest = Dense(KR_DTYPE_UINT64, {{1}, {UINT64_MAX}});
  EXPECT_TRUE(Fails(KR_ERROR_INDEX, "18446744073709551615", [&] { Op("gather")(x, highest, 0); }));
}

TEST_P(Device, CountsRangesWithoutDrift) {
  EXPECT_TRUE(Matches(Op("arange")(60000), Tabulate({60000}, [](int64_t i) { return i; })));
  EXPECT_TRUE(
      Matches(Op("arange")(INT64_MAX, INT64_MAX - 4, -2), {{2}, {INT64_MAX, INT64_MAX - 2}}));
  EXPECT_TRUE(Matches(Op("arange")(1.0, 100.95, 0.1, kr_dtype(KR_DTYPE_FLOAT32)),
                      Tabulate({1000}, [](int64_t i) { return 1 + i * 0.1; })));
}

TEST_P(Device, AlignsAndCopiesBlocksOfEverySize) {
  for (const int64_t count : {1, 1000, 300001}) {
    const Tensor from = Op("arange")(count);
    const Tensor to = Op("zeros_like")(from);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(to->storage->data) % 64, 0U);
    Check(api->storage_copy(to->storage, 0, from->storage, 0, count * 8));
    EXPECT_TRUE(Matches(Op("all")(Op("equal")(to, from)), {{}, {1}}));
  }
  Check(api->memory_empty_cache(api->device_host()));
}

TEST_P(Device, ReportsAnAllocationThatCannotBeMet) {
  EXPECT_TRUE(
      Fails(KR_ERROR_MEMORY, "bytes", [] { Op("empty")(Borrow({kr_int(int64_t{1} << 58)})); }));
}

#ifndef __SANITIZE_THREAD__  // It has a thread of its own.
TEST_P(Device, KeepsOpenBlasFromStartingThreads) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // The child is a fresh process.
  const auto count_threads = [&] {
    Op("cpu::set_num_threads").Invoke(1);
    const Tensor x = Random(KR_DTYPE_COMPLEX64, {200, 200});
    Op("matmul")(x, x);
    _exit(std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task")));
  };
  setenv("OPENBLAS_NUM_THREADS", "2", 1);
  EXPECT_EXIT(count_threads(), testing::ExitedWithCode(1), "");
}
#endif

TEST_P(Device, OffersServices) {
  Op("cpu::set_num_threads").Invoke(5);
  EXPECT_TRUE(Fails(KR_ERROR_VALUE, "not -1", [] { Op("cpu::set_num_threads").Invoke(-1); }));
  EXPECT_EQ(Op("cpu::get_num_threads").Invoke()->as.i, 5);
  EXPECT_TRUE(Fails(KR_ERROR_VALUE, GetParam(), [] { Op("cpu::set_target").Invoke("Z80"); }));
}

}  // namespace
}  // namespace keyrail::cpu
