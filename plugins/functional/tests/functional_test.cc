#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "keyrail/sdk/plugin.h"

namespace keyrail {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constinit const Op kNewMode("functional::new_mode"), kFinish("functional::finish");
constinit const Op kAccumulate("test::accumulate"), kEvens("test::evens"), kBumpAll("test::bump");
constinit const Op kTwiceOut("test::twice.out");

Tensor Range(int64_t count) { return "arange"_op(count); }

Tensor Strided(const Tensor& x, int64_t size, int64_t stride, int64_t offset) {
  return "as_strided"_op(x, Borrow({kr_int(size)}), Borrow({kr_int(stride)}), offset);
}

template <typename T = int64_t>
std::vector<T> Values(const Tensor& tensor) {
  const Tensor copy = "read_data"_op(tensor);
  const T* data = DataOf<T>(copy.get());
  const size_t count = copy->numel * copy->itemsize / sizeof(T);
  return {data, data + count};
}

// ---- A stranger's operators

// Adds x to total, and returns twice x.
void Accumulate(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = "add"_op.Invoke(args[0], args[0]).Release();
  "add_"_op(args[1], args[0]);
}

void AccumulateRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = NewResult(call, DTypeOf(args[0].as.tensor), ShapeOf(args[0].as.tensor));
}

void Bump(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  ForEachTensor(args[0], [](KrTensor* tensor) { "add_"_op(tensor, 1); });
}

// It has no rule, so nothing is known of its result until it has run.
void Twice(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = "add"_op.Invoke(args[0], args[0]).Release();
}

void NoResults(KrCall& /*call*/, const KrValue* /*args*/, KrValue* /*results*/) {}

void EvensRule(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const SizeVector shape = {(ShapeOf(x)[0] + 1) / 2};
  const SizeVector strides = {StridesOf(x)[0] * 2};
  results[0] =
      Value(NewView(x, MakeLayout(DTypeOf(x), shape, strides, x->layout.offset))).Release();
}

// ---- A mode below that notes what it sees

struct Spy {
  static constexpr char kTypeName[] = "spy";
  std::vector<std::string> seen;
};

void Note(KrCall& call, const KrValue* args, KrValue* results) {
  if (std::strcmp(call.op->name, "note_offset") != 0) {
    Unwrap<Spy>(call.instance).seen.emplace_back(call.op->name);
  }
  Continue(call, args, results);
}

std::vector<std::string> Watch(const std::function<void()>& body) {
  const Object spy = MakeObject<Spy>();
  const ModeScope scope(GetKey("spy"), spy.get());
  body();
  return Unwrap<Spy>(spy.get()).seen;
}

void Functionally(bool remove_views, const std::function<void()>& body) {
  const Value mode = kNewMode.Invoke(remove_views);
  {
    const ModeScope scope(GetKey("functional"), mode->as.object);
    body();
  }
  kFinish.Invoke(mode);
}

// The parameter says whether views are removed too.
class Functional : public ::testing::TestWithParam<bool> {
 public:
  static void SetUpTestSuite() {
    if (api != nullptr) return;
    api = keyrail_get_api(KR_ABI_VERSION);
    Check(api->plugin_load_default());
    const Registrar registrar;
    registrar.Mode("spy", nullptr, "functional", kKernel<Note>);
    registrar.Define("test::accumulate(Tensor x, Tensor(a!) total) -> Tensor");
    registrar.Register(KR_ROLE_RULE, "test::accumulate", nullptr, kKernel<AccumulateRule>);
    registrar.Register(KR_ROLE_DECOMPOSITION, "test::accumulate", nullptr, kKernel<Accumulate>);
    registrar.Define("test::bump(Tensor(a!)[] all) -> ()");
    registrar.Register(KR_ROLE_RULE, "test::bump", nullptr, kKernel<NoResults>);
    registrar.Register(KR_ROLE_DECOMPOSITION, "test::bump", nullptr, kKernel<Bump>);
    registrar.Define("test::twice(Tensor x) -> Tensor", nullptr, 0, KR_DERIVE_OUT);
    registrar.DeviceKernel("test::twice", "cpu", 1, kKernel<Twice>, KR_KERNEL_MAKES_RESULTS);
    registrar.Define("test::evens(Tensor(a) x) -> Tensor(a)");
    registrar.Register(KR_ROLE_RULE, "test::evens", nullptr, kKernel<EvensRule>);
  }

  void Run(const std::function<void()>& body) { Functionally(GetParam(), body); }
  std::string View(const char* name) { return GetParam() ? Concat(name, ".pure") : name; }
};

TEST_P(Functional, WritesReachTheInputOnlyAtTheEnd) {
  const Tensor x = Range(4);
  const std::vector<std::string> seen = Watch([&] {
    Run([&] {
      "add_"_op(Strided(x, 2, 1, 1), 10);
      EXPECT_EQ(DataOf<int64_t>(x.get())[1], 1);
    });
  });
  EXPECT_THAT(seen, ElementsAre(View("slice"), "add", "slice_scatter", "copy_"));
  EXPECT_THAT(Values(x), ElementsAre(0, 11, 12, 3));
}

TEST_P(Functional, AStrangersWriteGoesThroughItsPureForm) {
  const Tensor x = Range(2);
  const Tensor total = Range(2);
  Tensor twice;
  EXPECT_THAT(Watch([&] { Run([&] { twice = kAccumulate(x, total); }); }),
              ElementsAre("test::accumulate.pure", "copy_"));
  EXPECT_THAT(Values(twice), ElementsAre(0, 2));
  EXPECT_THAT(Values(total), ElementsAre(0, 2));
}

TEST_P(Functional, AStrangerWritesAListOfViews) {
  const Tensor x = Range(5);
  Run([&] { kBumpAll.Invoke(Borrow({Borrow(Strided(x, 2, 1, 0)), Borrow(Strided(x, 2, 1, 3))})); });
  EXPECT_THAT(Values(x), ElementsAre(1, 2, 2, 4, 5));
}

TEST_P(Functional, RefusesOneWriteToTensorsThatOverlap) {
  const Tensor x = Range(4);
  const auto bump_twice = [&] { kBumpAll.Invoke(Borrow({Borrow(x), Borrow(x)})); };
  const auto bump_crossing = [&] {
    kBumpAll.Invoke(Borrow({Borrow(Strided(x, 2, 2, 0)), Borrow(Strided(x, 2, 1, 1))}));
  };
  Run([&] {
    EXPECT_THAT(bump_twice, ThrowsMessage<Error>(HasSubstr("overlaps another tensor")));
    EXPECT_THAT(bump_crossing, ThrowsMessage<Error>(HasSubstr("overlaps another tensor")));
  });
  EXPECT_THAT(Values(x), ElementsAre(0, 1, 2, 3));
}

TEST_P(Functional, OneOperatorWritesTensorsThatInterleave) {
  const Tensor x = Range(7);
  Run([&] { kBumpAll.Invoke(Borrow({Borrow(Strided(x, 3, 3, 0)), Borrow(Strided(x, 2, 4, 1))})); });
  EXPECT_THAT(Values(x), ElementsAre(1, 2, 2, 4, 4, 6, 7));
}

TEST_P(Functional, AnOperatorWithNoRuleIsCheckedAfterItRuns) {
  const Tensor x = Range(4);
  const auto too_short = [&] { kTwiceOut(x, Range(1)); };
  EXPECT_THAT(too_short, ThrowsMessage<Error>(HasSubstr("cannot write")));
  Run([&] {
    kTwiceOut(Strided(x, 2, 1, 0), Strided(x, 2, 1, 2));
    EXPECT_THAT(too_short, ThrowsMessage<Error>(HasSubstr("cannot write")));
  });
  EXPECT_THAT(Values(x), ElementsAre(4, 6, 2, 3));
}

TEST_P(Functional, AStrangersViewNeedsNoInverse) {
  const Tensor x = Range(5);
  EXPECT_THAT(Watch([&] { Run([&] { "copy_"_op(kEvens(x), 9); }); }),
              ElementsAre("slice_scatter", "copy_"));
  EXPECT_THAT(Values(x), ElementsAre(9, 1, 9, 3, 9));
}

TEST_P(Functional, EachWriteCountsOnceAsInEager) {
  const Tensor x = Range(4);
  Tensor y;
  const auto program = [&] {
    const uint64_t before = x->storage->version;
    y = "copy"_op(x);
    const uint64_t y_before = y->storage->version;
    for (const Tensor& tensor : {x, y}) {
      "add_"_op(tensor, 1);
      "copy_"_op(Strided(tensor, 2, 2, 0), 0);
    }
    EXPECT_EQ(x->storage->version, before + 2);
    EXPECT_EQ(y->storage->version, y_before + 2);
  };
  program();
  const uint64_t before = x->storage->version;
  uint64_t y_inside = 0;
  Run([&] {
    Run(program);
    y_inside = y->storage->version;
  });
  EXPECT_EQ(x->storage->version, before + 2);
  EXPECT_EQ(y->storage->version, y_inside);
}

TEST_P(Functional, RefusesToShareMemory) {
  const Tensor x = Range(2);
  Run([&] {
    EXPECT_THAT([&] { "share_data"_op.Invoke(x); },
                ThrowsMessage<Error>(HasSubstr("cannot share")));
  });
}

TEST_P(Functional, AnAliasThatNoOperatorMadeIsNotStale) {
  Tensor result;
  Tensor alias;
  Run([&] {
    result = Range(3);
    alias = NewView(result.get(), result->layout);
    "add_"_op(alias, 1);
  });
  "add_"_op(result, 1);
  EXPECT_THAT(Values(alias), ElementsAre(2, 3, 4));
}

TEST_P(Functional, AWriteReachesIntoTheGapsOfAResult) {
  Tensor spread;
  Run([&] {
    spread = "restride"_op(Range(3), Borrow({kr_int(2)}));
    "copy_"_op(Strided(spread, 2, 2, 1), 7);
  });
  EXPECT_THAT(Values(Strided(spread, 5, 1, 0)), ElementsAre(0, 7, 1, 7, 2));
}

TEST_P(Functional, KeepsNoDeadValues) {
  const auto allocated = [] {
    KrMemoryStats stats{};
    stats.size = sizeof(stats);
    Check(api->memory_stats(api->device_host(), &stats));
    return stats.allocated_bytes;
  };
  constexpr int64_t kCount = 1000;
  const uint64_t before = allocated();
  Run([&] {
    const Tensor x = Range(kCount);
    std::vector<Tensor> views;
    for (int i = 0; i < 100; ++i) {
      "add_"_op(views.emplace_back(Strided(x, 10, 1, 10 * i)), 1);
      "add"_op(Strided(x, kCount - 1, 1, 1), 1);
      "add"_op(views.emplace_back(Strided(x, 5, 1, 0)), 1);
    }
    EXPECT_LT(allocated() - before, 2 * kCount * sizeof(int64_t));
  });
  EXPECT_EQ(allocated(), before);
}

TEST_P(Functional, ThreadsShareOneInstance) {
  const Tensor x = Range(2);
  Run([&] {
    Object context;
    Check(api->context_capture(context.Out()));
    const auto work = [&](int index) {
      Check(api->context_restore(context.get()));
      for (int i = 0; i < 100; ++i) "add_"_op(Strided(x, 1, 1, index), 1);
      Check(api->context_restore(nullptr));
    };
    const std::jthread first(work, 0), second(work, 1);
  });
  EXPECT_THAT(Values(x), ElementsAre(100, 101));
}

TEST_P(Functional, FinishesOnceAndOnlyAfterThePop) {
  const Value mode = kNewMode.Invoke(GetParam());
  {
    const ModeScope scope(GetKey("functional"), mode->as.object);
    EXPECT_THAT([&] { kFinish.Invoke(mode); }, ThrowsMessage<Error>(HasSubstr("pop the mode")));
  }
  kFinish.Invoke(mode);
  EXPECT_THAT([&] { kFinish.Invoke(mode); }, ThrowsMessage<Error>(HasSubstr("has returned")));
}

// Takes views of any layout and dtype on one buffer, and writes through them.
class RandomProgram {
 public:
  static constexpr int64_t kBytes = 128;

  explicit RandomProgram(int seed) : random_(seed), tensors_{Range(kBytes / 8)} {
    for (int i = 0; i < 3; ++i) tensors_.push_back(AnyView(tensors_[0], AnyShape()));
  }

  void Run() {
    for (int step = 0; step < 12; ++step) {
      try {
        Step(Tensor(AnyTensor()));
      } catch (const Error& error) {
        errors_.push_back(step * 100 + error.code());
      }
    }
  }

  std::vector<std::vector<uint8_t>> Outcome() const {
    std::vector<std::vector<uint8_t>> outcome = {{errors_.begin(), errors_.end()}};
    for (const Tensor& tensor : tensors_) {
      outcome.push_back(Values<uint8_t>(tensor));
      std::vector<uint8_t>& shares = outcome.emplace_back();
      for (const Tensor& other : tensors_) shares.push_back(other->storage == tensor->storage);
    }
    return outcome;
  }

 private:
  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  const Tensor& AnyTensor() { return tensors_[Below(std::ssize(tensors_))]; }

  SizeVector AnyShape() {
    SizeVector shape;
    for (int64_t rank = Below(4); rank > 0; --rank) shape.push_back(1 + Below(3));
    return shape;
  }

  Tensor AnyView(const Tensor& base, Sizes shape) {
    const KrDType dtype = KR_DTYPE_INT8 + Below(4);
    const Tensor typed = "view_dtype"_op(Strided(base, 0, 1, 0), kr_dtype(dtype));
    return Scatter("as_strided"_op, typed, shape);
  }

  // Calls a form of as_strided with a random layout that fits.
  Tensor Scatter(const Op& op, const Tensor& base, Sizes shape) {
    while (true) {
      SizeVector strides;
      int64_t low = 0;
      int64_t high = 0;
      for (const Size size : shape) {
        const int64_t stride = Below(10) - 3;
        (stride < 0 ? low : high) += stride * (size.raw() - 1);
        strides.push_back(stride);
      }
      const int64_t room = kBytes / base->itemsize - (high - low);
      if (room > 0) return op(base, SizeList(shape), SizeList(strides), Below(room) - low);
    }
  }

  void Step(const Tensor& x) {
    const SizeVector shape(ShapeOf(x.get()));
    const int64_t kind = Below(6);
    if (kind == 0) tensors_.push_back(AnyView(x, AnyShape()));
    if (kind == 1) tensors_.push_back(Range(kBytes / 8));
    if (kind == 2) "add_"_op(x, AnyView(AnyTensor(), shape));
    if (kind == 3) "copy_"_op(x, AnyView(AnyTensor(), shape));
    if (kind == 4) "copy_"_op(x, Below(100));
    if (kind == 5) Scatter("as_strided_"_op, x, AnyShape());
  }

  std::mt19937 random_;
  std::vector<Tensor> tensors_;
  std::vector<int> errors_;
};

TEST_P(Functional, RandomProgramsGiveEagersAnswer) {
  for (int seed = 0; seed < 300; ++seed) {
    RandomProgram eager(seed), plain(seed), watched(seed), nested(seed);
    eager.Run();
    Run([&] { plain.Run(); });
    Watch([&] { Run([&] { watched.Run(); }); });
    Functionally(seed % 2 == 0, [&] { Run([&] { nested.Run(); }); });
    ASSERT_EQ(plain.Outcome(), eager.Outcome()) << seed;
    ASSERT_EQ(watched.Outcome(), eager.Outcome()) << seed;
    ASSERT_EQ(nested.Outcome(), eager.Outcome()) << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(BothForms, Functional, ::testing::Bool());

}  // namespace
}  // namespace keyrail
