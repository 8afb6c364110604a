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

TEST_P(Selection, TheLastWriteWinsInALargeTarget) {
  constexpr int64_t kSize = 140'000;
  const Array places =
      Tabulate({kSize}, [&](int64_t) { return Pick(-kSize / 7, kSize / 7 - 1) * 7; });
  const Array order = Tabulate({kSize}, [](int64_t i) { return i; });
  const Array zeros = Tabulate({kSize}, [](int64_t) { return 0; });
  Array expected = zeros;
  for (int64_t i = 0; i < kSize; ++i) {
    expected.values[(static_cast<int64_t>(places.values[i].real()) + kSize) % kSize] =
        order.values[i];
  }
  const Tensor indices = Dense(KR_DTYPE_INT64, places);
  const Tensor values = Dense(KR_DTYPE_FLOAT64, order);
  for (const bool is_vector : {true, false}) {  // Threads share any other.
    const Tensor x = OnAnyThreads([&] {
      const Tensor backwards = Op("flip")(Dense(KR_DTYPE_FLOAT64, zeros));
      const Tensor target = is_vector ? backwards : Op("unsqueeze")(backwards, 0);
      Op("index_put_")(target, Borrow({Borrow(indices)}), values, is_vector ? 0 : 1);
      return Op("copy")(backwards);
    });
    EXPECT_TRUE(Matches(x, expected));
  }
}

TEST_P(Selection, BagsAddTheRowsThatAreNotPadding) {
  for (int round = 0; round < 30; ++round) {
    const KrDType dtype = OneOf<KrDType>({KR_DTYPE_FLOAT32, KR_DTYPE_FLOAT64});
    const int64_t bags = Pick(1, 40);
    const int64_t length = OneOf<int64_t>({1, 30, 64, 65});
    const int64_t width = OneOf<int64_t>({1, 24, 64, 245});
    const int64_t padding = Pick(0, 1) == 0 ? -1 : Pick(0, 49);
    const bool weighted = Pick(0, 1) == 0;
    Array picks = Tabulate({bags, length}, [&](int64_t) { return Pick(0, 49); });
    const Array factors =
        Tabulate(picks.shape, [&](int64_t) { return weighted ? Pick(-3, 3) : 1; });
    const Array rows = Tabulate({50, width}, [&](int64_t) { return Pick(-9, 9); });
    const Array expected = Tabulate({bags, width}, [&](int64_t i) {
      Number total = 0;
      for (int64_t k = i / width * length; k < (i / width + 1) * length; ++k) {
        const auto row = static_cast<int64_t>(picks.values[k].real());
        if (row != padding) total += factors.values[k] * rows.values[row * width + i % width];
      }
      return total;
    });
    const Tensor table = round % 4 == 0 ? Scattered(dtype, rows) : Dense(dtype, rows);
    const Tensor weights = Scattered(dtype, factors);
    const auto sum = [&] {
      return Op("embedding_bag")(Dense(KR_DTYPE_INT64, picks), table, kr_none(), "sum",
                                 weighted ? Borrow(weights) : kr_none(), false,
                                 padding < 0 ? kr_none() : kr_int(padding));
    };
    EXPECT_TRUE(Matches(OnAnyThreads(sum), expected));

    picks.values.back() = OneOf<int64_t>({-1, 50, int64_t{1} << 62});
    EXPECT_THROW(sum(), Error);
  }
}

}  // namespace
}  // namespace keyrail::cpu
