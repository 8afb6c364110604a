#include <random>
#include <set>

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Tensor View(const Tensor& base, const SizeVector& shape, const SizeVector& strides,
            int64_t offset) {
  return NewView(base.get(), MakeLayout(DTypeOf(base.get()), shape, strides, offset));
}

KrMemoryStats Stats() {
  KrMemoryStats stats{};
  stats.size = sizeof(stats);
  Check(api->memory_stats(api->device_host(), &stats));
  return stats;
}

Tensor Bytes(int64_t count) {
  return NewTensor(api->device_host(), MakeLayout(KR_DTYPE_UINT8, SizeVector{count}));
}

TEST(Tensor, RefusesSizesThatOverflowOrCannotBeMet) {
  const auto make = [](const SizeVector& shape) {
    NewTensor(api->device_host(), MakeLayout(KR_DTYPE_FLOAT64, shape));
  };
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { make({1LL << 40, 1LL << 40}); }),
              HasSubstr("overflows"));
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { make({1LL << 60}); }), HasSubstr("overflows"));
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { make({0, 1LL << 40, 1LL << 40}); }),
              HasSubstr("overflows"));
  EXPECT_EQ(ErrorOf(KR_ERROR_VALUE, [&] { make({2, -1}); }), "shape (2, -1) has a negative size");
  EXPECT_THAT(ErrorOf(KR_ERROR_MEMORY, [&] { make({1LL << 55}); }),
              HasSubstr("cannot allocate 288230376151711744 bytes on cpu"));
}

TEST(Tensor, ViewsStayInsideTheirStorage) {
  const Tensor base = Sequence({6});
  EXPECT_THAT(Elements(View(base, {3}, {-2}, 5)), ElementsAre(6, 4, 2));
  EXPECT_EQ(View(base, {0}, {1}, 6)->numel, 0);
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { View(base, {3}, {-2}, 3); }), HasSubstr("outside"));
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { View(base, {3}, {2}, 2); }), HasSubstr("outside"));
  ErrorOf(KR_ERROR_VALUE, [&] { View(base, {5}, {1LL << 62}, 0); });
}

TEST(Tensor, SetViewKeepsIdentityAcrossRanks) {
  const Tensor base = Sequence({2});
  const Tensor tensor = Sequence({3});
  for (const int rank : {9, 12, 1, 8, 2}) {
    SizeVector shape = SizeVector::Filled(rank, 1);
    shape[rank - 1] = 2;
    const KrLayout layout = MakeLayout(KR_DTYPE_FLOAT32, shape);
    Check(api->tensor_set_view(tensor.get(), base->storage, &layout, 0));
    EXPECT_EQ(tensor->dl.shape[rank - 1], 2);
    EXPECT_THAT(Elements(tensor), ElementsAre(1, 2));
  }
}

TEST(Tensor, OverlapTellsSameFromPartial) {
  const Tensor base = Sequence({8});
  const auto overlap = [](const Tensor& a, const Tensor& b) {
    return api->tensor_overlap(a.get(), b.get());
  };
  EXPECT_EQ(overlap(View(base, {4}, {1}, 0), View(base, {4}, {1}, 4)), KR_OVERLAP_NONE);
  EXPECT_EQ(overlap(View(base, {4}, {1}, 1), View(base, {4}, {1}, 1)), KR_OVERLAP_SAME);
  EXPECT_EQ(overlap(View(base, {4}, {1}, 1), View(base, {4}, {-1}, 4)), KR_OVERLAP_PARTIAL);
  EXPECT_EQ(overlap(base, Sequence({8})), KR_OVERLAP_NONE);
}

TEST(Tensor, WriteIsRefusedExactlyWhenElementsRepeat) {
  const Tensor base = Sequence({400});
  std::mt19937 random(7);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    SizeVector shape;
    SizeVector strides;
    std::vector<int64_t> places = {0};
    for (int axis = 0; axis < 3; ++axis) {
      const auto size = static_cast<int64_t>(1 + random() % 4);
      const auto stride = static_cast<int64_t>(random() % 25) - 12;
      shape.push_back(size);
      strides.push_back(stride);
      for (size_t i = 0, known = places.size(); i < known; ++i) {
        for (int64_t step = 1; step < size; ++step) places.push_back(places[i] + step * stride);
      }
    }
    const bool repeats = std::set(places.begin(), places.end()).size() < places.size();
    KrError* error = Protect([&] { Op("fill_")(View(base, shape, strides, 200), 0); });
    ASSERT_EQ(error != nullptr, repeats) << Concat(Sizes(shape), " ", Sizes(strides));
    api->error_free(error);
    refused += repeats ? 1 : 0;
  }
  EXPECT_GT(refused, 300);
}

TEST(Storage, GrowsUnderItsViewsUnlessPinned) {
  const Tensor base = Sequence({3});
  api->storage_pin(base->storage, 1);
  ErrorOf(KR_ERROR_BUFFER, [&] { Check(api->storage_grow(base->storage, 4096)); });
  api->storage_pin(base->storage, -1);
  Check(api->storage_grow(base->storage, 4096));
  Op("fill_")(View(base, {1021}, {1}, 3), 9);
  EXPECT_THAT(Elements(Op("add")(base, 1)), ElementsAre(2, 3, 4));
  EXPECT_EQ(base->dl.data, base->storage->data);
}

TEST(Storage, WithoutDataIsRefusedUntilItGetsSome) {
  const Tensor tensor =
      NewTensor(api->device_host(), MakeLayout(KR_DTYPE_INT8, SizeVector{2}), KR_STORAGE_NO_DATA);
  EXPECT_EQ(ErrorOf(KR_ERROR_DATA_DEPENDENT, [&] { Op("negative")(tensor); }),
            "negative: argument 'x' of shape (2,) has no data");
  Check(api->storage_allocate(tensor->storage));
  EXPECT_THAT(Elements(Op("fill_")(tensor, 5)), ElementsAre(5, 5));
}

TEST(Allocator, ReusesBlocksAndCountsBytes) {
  Check(api->memory_empty_cache(api->device_host()));
  api->memory_reset_peak(api->device_host());
  const KrMemoryStats before = Stats();
  const void* address = Bytes(100'000)->storage->data;
  const Tensor again = Bytes(99'000);
  const KrMemoryStats after = Stats();
  EXPECT_EQ(again->storage->data, address);
  EXPECT_EQ(after.allocated_bytes - before.allocated_bytes, 99'000);
  EXPECT_EQ(after.peak_bytes - before.peak_bytes, 100'000);
  EXPECT_EQ(after.allocations - before.allocations, 2);
  EXPECT_EQ(after.device_allocations - before.device_allocations, 1);
}

TEST(Allocator, BlocksFitWithLittleWaste) {
  for (int64_t size = 1; size < 3'000'000; size = size * 9 / 8 + 1) {
    Check(api->memory_empty_cache(api->device_host()));
    const uint64_t before = Stats().reserved_bytes;
    const Tensor tensor = Bytes(size);
    const auto block = static_cast<int64_t>(Stats().reserved_bytes - before);
    EXPECT_GE(block, size);
    EXPECT_LT(block, size + size / 16 + 64);
  }
}

TEST(Allocator, GrowingSizesDoNotPileUp) {
  constexpr int64_t kLargest = 64 << 20;
  for (int64_t size = 1 << 20; size <= kLargest; size += 1 << 20) Bytes(size);
  EXPECT_LT(Stats().reserved_bytes, 2 * kLargest);
}

}  // namespace
}  // namespace keyrail::test
