#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(Selection);

TEST_P(Selection, MasksPickInRowMajorOrder) {
  for (int round = 0; round < 40; ++round) {
    const Shape shape = AnyShape(1, 3, 40'000);
    const int64_t rarity = OneOf<int64_t>({0, 1, 99});
    const Array flags = Tabulate(shape, [&](int64_t) { return Pick(0, rarity) == 0 ? 1 : 0; });
    const Tensor mask = Scattered(KR_DTYPE_BOOL, flags);
    const Tensor x = Random(AnyDType(), shape);
    const Array all = Read(x);
    Array picked;
    Array columns;
    for (int64_t i = 0; i < CountOf(shape); ++i) {
      if (flags.values[i] == Number(0)) continue;
      picked.values.push_back(all.values[i]);
      columns.values.emplace_back(i % shape.back());
    }
    picked.shape = columns.shape = Shape{std::ssize(picked.values)};

    EXPECT_TRUE(Matches(OnAnyThreads([&] { return Op("masked_select")(x, mask); }), picked));
    const Value found = Op("nonzero").Invoke(mask);
    EXPECT_TRUE(Matches(Tensor::Share(ItemsOf(*found).back().as.tensor), columns));
    EXPECT_TRUE(Matches(OnAnyThreads([&] { return Op("index")(x, found); }), picked));
  }
}

TEST_P(Selection, WritesGoInOrderAndReadsFindThem) {
  for (int round = 0; round < 40; ++round) {
    const KrDType dtype = AnyDType();
    const int64_t size = Pick(1, 50);
    const int64_t width = OneOf<int64_t>({1, 3, 33});
    const int64_t count = Pick(1, 600);
    const Array rows = Tabulate({count}, [&](int64_t) { return Pick(-size, size - 1); });
    const auto place = [&](int64_t i) {
      return (static_cast<int64_t>(rows.values[i / width].real()) + size) % size * width +
             i % width;
    };
    const Tensor indices = Scattered(KR_DTYPE_INT16, rows);
    const Tensor x = Random(dtype, {size, width});
    const Tensor values = Random(dtype, Narrowed({count, width}));
    const Array written = Read(values, {count, width});
    Array expected = Read(x);
    for (int64_t i = 0; i < count * width; ++i) expected.values[place(i)] = written.values[i];

    Op("index_put_")(x, Borrow({Borrow(indices)}), values);
    EXPECT_TRUE(Matches(x, expected));
    EXPECT_TRUE(
        Matches(Op("index")(x, Borrow({Borrow(indices)})),
                Tabulate({count, width}, [&](int64_t i) { return expected.values[place(i)]; })));
  }
}

TEST_P(Selection, TheLastWriteWinsWhenThreadsShareALargeTarget) {
  constexpr int64_t kSize = 140'000;
  const Array places = Tabulate({kSize}, [&](int64_t) { return Pick(0, kSize / 7 - 1) * 7; });
  const Array order = Tabulate({kSize}, [](int64_t i) { return i; });
  const Array zeros = Tabulate({kSize}, [](int64_t) { return 0; });
  Array expected = zeros;
  for (int64_t i = 0; i < kSize; ++i) {
    expected.values[static_cast<int64_t>(places.values[i].real())] = order.values[i];
  }
  const Tensor indices = Dense(KR_DTYPE_INT64, places);
  const Tensor values = Dense(KR_DTYPE_FLOAT64, order);
  const Tensor x = OnAnyThreads([&] {
    const Tensor backwards = Op("flip")(Dense(KR_DTYPE_FLOAT64, zeros));
    Op("index_put_")(backwards, Borrow({Borrow(indices)}), values);
    return Op("copy")(backwards);
  });
  EXPECT_TRUE(Matches(x, expected));
}

}  // namespace
}  // namespace keyrail::cpu
