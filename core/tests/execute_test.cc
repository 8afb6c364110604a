#include <random>
#include <set>

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

void LikeFirstArgument(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = NewResult(call, DTypeOf(args[0].as.tensor), ShapeOf(args[0].as.tensor));
}

Tensor Part(const Tensor& x, int64_t start, int64_t stop) {
  return Op("slice")(x, Borrow({Range(start, stop)}));
}

TEST(Arguments, AreCheckedAgainstTheSchema) {
  const Tensor x = Sequence({2});
  EXPECT_EQ(ErrorOf(KR_ERROR_TYPE, [&] { Op("matmul")(x, 2); }),
            "matmul: argument 'x2' must be Tensor, not 2");
  EXPECT_EQ(ErrorOf(KR_ERROR_TYPE, [&] { Op("matmul")(x); }), "matmul: argument 'x2' is missing");
  EXPECT_EQ(ErrorOf(KR_ERROR_TYPE, [&] { Op("abs")(x, x); }),
            "abs: takes at most 1 arguments, not 2");
  EXPECT_EQ(ErrorOf(KR_ERROR_TYPE, [&] { Op("sum")(x, Borrow({kr_float(0)})); }),
            "sum: argument 'axis' must be int[]?, not [0.0]");
  ErrorOf(KR_ERROR_TYPE, [&] { Op("cast")(x, kr_dtype(99)); });
}

TEST(Errors, NameTheOperatorThatWasCalledAndThePluginThatFailed) {
  const Tensor x = Sequence({2});
  const KrValue size = kr_int(3);
  const KrValue args[] = {Borrow(x), kr_list(&size, 1)};
  KrValue result;
  KrError* error = api->call(Op("reshape").get(), args, 2, &result);
  ASSERT_NE(error, nullptr);
  EXPECT_STREQ(error->op, "reshape");
  EXPECT_STREQ(error->plugin, "ops");
  api->error_free(error);
}

TEST(Errors, EndlessRecursionIsOne) {
  Registrar().Define("test::forever() -> ()");
  RegisterBody(KR_ROLE_DECOMPOSITION, "test::forever", nullptr, Continue);
  ErrorOf(KR_ERROR_RECURSION, [] { Op("test::forever").Invoke(); });
}

TEST(Kernels, NeverGetAnUnsignedIndexThatWrapped) {
  std::vector<double> seen;
  const KrRegistration undo =
      RegisterBody(KR_ROLE_DEVICE, "gather", "cpu", [&](KrCall&, const KrValue* args, KrValue*) {
        EXPECT_EQ(DTypeOf(args[1].as.tensor), KR_DTYPE_INT64);
        seen = Elements(Tensor::Share(args[1].as.tensor));
      });
  const Tensor indices = Sequence({2}, KR_DTYPE_UINT64);
  Op("gather")(Sequence({4}), indices, 0);
  EXPECT_THAT(seen, ElementsAre(1, 2));
  DataOf<uint64_t>(indices.get())[1] = UINT64_MAX;
  EXPECT_EQ(ErrorOf(KR_ERROR_INDEX, [&] { Op("gather")(Sequence({4}), indices, 0); }),
            "gather: index 18446744073709551615 is out of range");
  api->unregister(undo);
}

TEST(Writes, ActAsIfTheSourceHadBeenCopied) {
  const Tensor x = Sequence({4});
  Op("add_")(Part(x, 1, 4), Part(x, 0, 3));
  EXPECT_THAT(Elements(x), ElementsAre(1, 3, 5, 7));
  Op("copy_")(x, Op("flip")(x));
  EXPECT_THAT(Elements(x), ElementsAre(7, 5, 3, 1));
  const Tensor square = Sequence({2, 2});
  Op("matmul.out")(square, square, square);
  EXPECT_THAT(Elements(square), ElementsAre(7, 10, 15, 22));
}

TEST(Writes, ToTwoTensorsThatShareElementsAreRefused) {
  Registrar().Define("test::both_(Tensor(a!) a, Tensor(b!) b) -> ()");
  RegisterBody(KR_ROLE_DEVICE, "test::both_", "cpu", [](KrCall&, const KrValue*, KrValue*) {});
  const Tensor x = Sequence({4});
  Op("test::both_").Invoke(Part(x, 0, 2), Part(x, 2, 4));
  EXPECT_EQ(
      ErrorOf(KR_ERROR_VALUE, [&] { Op("test::both_").Invoke(Part(x, 0, 3), Part(x, 2, 4)); }),
      "test::both_: 'b' overlaps another tensor that is written");

  // Exactly those that share a byte, whatever their strides and dtypes.
  const Tensor memory = Sequence({64});
  std::mt19937 random(0);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  int refusals = 0;
  for (int round = 0; round < 500; ++round) {
    std::set<int64_t> bytes;
    size_t count = 0;
    const auto draw = [&] {
      const KrDType dtype = KR_DTYPE_INT8 + static_cast<KrDType>(below(3));
      const int64_t size = ItemSize(dtype);
      const int64_t inner = below(2) == 0 ? 1 + below(3) : -1 - below(3);
      const int64_t outer = 7 + below(6);
      const int64_t offset = 24 / size + below(8);
      for (int64_t i = 0; i < 6 * size; ++i, ++count) {
        bytes.insert((offset + i / size / 3 * outer + i / size % 3 * inner) * size + i % size);
      }
      const SizeVector shape = {2, 3}, strides = {outer, inner};
      return NewView(memory.get(), MakeLayout(dtype, shape, strides, offset));
    };
    const Tensor a = draw(), b = draw();
    const auto write = [&] { Op("test::both_").Invoke(a, b); };
    if (bytes.size() == count) {
      write();
    } else {
      ErrorOf(KR_ERROR_VALUE, write);
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 50);
  EXPECT_LT(refusals, 450);
}

TEST(Writes, BumpTheVersionOnceAndOnlyIfTheyHappen) {
  const Tensor x = Sequence({4});
  Op("add_")(Part(x, 1, 4), Part(x, 0, 3));
  Op("fill_")(x, 1);
  Op("unsqueeze_")(x, 0);
  ErrorOf(KR_ERROR_VALUE, [&] { Op("add_")(x, Sequence({3})); });
  EXPECT_EQ(x->storage->version, 2);
}

TEST(DerivedForms, CastAndBroadcastAsNumPyDoes) {
  const Tensor wide = Sequence({2, 2}, KR_DTYPE_FLOAT64);
  EXPECT_EQ(Op("add.out")(wide, Sequence({2}, KR_DTYPE_INT8), 1).get(), wide.get());
  EXPECT_THAT(Elements(wide), ElementsAre(2, 3, 2, 3));
  const Tensor whole = Sequence({2}, KR_DTYPE_INT32);
  EXPECT_EQ(ErrorOf(KR_ERROR_TYPE, [&] { Op("multiply.out")(whole, whole, 0.75); }),
            "multiply: cannot write a float64 result to a tensor of dtype int32");
  EXPECT_THAT(Elements(whole), ElementsAre(1, 2));
}

TEST(DerivedForms, StrangersWriteGetsAPureForm) {
  Registrar().Define("test::tick(Tensor(a!) counter, Tensor by) -> Tensor");
  RegisterBody(KR_ROLE_RULE, "test::tick", nullptr, LikeFirstArgument);
  RegisterBody(KR_ROLE_DECOMPOSITION, "test::tick", nullptr,
               [](KrCall&, const KrValue* args, KrValue* results) {
                 results[0] = kr_tensor(Op("negative")(Op("add_")(args[0], args[1])).Release());
               });
  const Tensor counter = Sequence({2});
  const KrValue args[] = {Borrow(counter), Borrow(counter)};
  Results results(2);
  Check(api->call(Op("test::tick.pure").get(), args, 2, results.data()));
  EXPECT_THAT(Elements(results.Take(0).TakeTensor()), ElementsAre(-2, -4));
  EXPECT_THAT(Elements(results.Take(1).TakeTensor()), ElementsAre(2, 4));
  EXPECT_THAT(Elements(counter), ElementsAre(1, 2));
}

TEST(DerivedForms, PureViewIsARowMajorCopy) {
  const Tensor x = Sequence({2, 3});
  const Tensor copy = Op("transpose.pure")(x);
  EXPECT_NE(copy->storage, x->storage);
  EXPECT_THAT(Numbers(StridesOf(copy.get())), ElementsAre(2, 1));
  EXPECT_THAT(Elements(copy), ElementsAre(1, 4, 2, 5, 3, 6));
}

TEST(DerivedForms, CompositeWithNoRuleHasThemToo) {
  Registrar().Define("test::twice(Tensor x) -> Tensor", nullptr, 0, KR_DERIVE_IN_PLACE);
  RegisterBody(KR_ROLE_DECOMPOSITION, "test::twice", nullptr,
               [](KrCall&, const KrValue* args, KrValue* results) {
                 results[0] = kr_tensor(Op("add")(args[0], args[0]).Release());
               });
  const Tensor x = Sequence({2});
  Op("test::twice_")(x);
  EXPECT_THAT(Elements(x), ElementsAre(2, 4));
}

TEST(Decompositions, AreMadeToMatchTheRule) {
  Registrar().Define("test::same(Tensor x, int how) -> Tensor");
  RegisterBody(KR_ROLE_RULE, "test::same", nullptr, LikeFirstArgument);
  RegisterBody(KR_ROLE_DECOMPOSITION, "test::same", nullptr,
               [](KrCall&, const KrValue* args, KrValue* results) {
                 const Value ways[] = {Value::Copy(args[0]),
                                       Op("restride")(args[0], Borrow({kr_int(1), kr_int(2)})),
                                       Op("transpose")(args[0])};
                 results[0] = Value(ways[args[1].as.i]).Release();
               });
  const Tensor x = Sequence({2, 3});
  for (const int how : {0, 1}) {
    const Tensor result = Op("test::same")(x, how);
    EXPECT_NE(result->storage, x->storage);
    EXPECT_THAT(Numbers(StridesOf(result.get())), ElementsAre(3, 1));
    EXPECT_EQ(Elements(result), Elements(x));
  }
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { Op("test::same")(x, 2); }),
              HasSubstr("gave float32[3, 2] where the shape rule says float32[2, 3]"));
}

TEST(DynamicShapes, KernelSizesTheResultAndInferenceCannot) {
  Registrar().Define("test::head(Tensor x) -> Tensor", nullptr, KR_OP_DYNAMIC_SHAPE);
  RegisterBody(KR_ROLE_RULE, "test::head", nullptr,
               [](KrCall& call, const KrValue* args, KrValue* results) {
                 KrSize size = 0;
                 Check(api->unknown_size(&call, 0, args[0].as.tensor->numel, &size));
                 results[0] = NewResult(call, KR_DTYPE_FLOAT32, SizeVector{size});
               });
  RegisterBody(KR_ROLE_DEVICE, "test::head", "cpu",
               [](KrCall&, const KrValue* args, KrValue* results) {
                 const float* data = DataOf<float>(args[0].as.tensor);
                 const auto count = static_cast<int64_t>(data[1]);
                 Check(api->result_allocate(results[0].as.tensor, &count));
                 std::copy_n(data, count, DataOf<float>(results[0].as.tensor));
               });
  const Value x = Sequence({5});
  EXPECT_THAT(Elements(Op("test::head")(x)), ElementsAre(1, 2));
  Value result;
  ErrorOf(KR_ERROR_DATA_DEPENDENT,
          [&] { Check(api->infer(Op("test::head").get(), &*x, nullptr, result.Out())); });
}

TEST(Yielding, HappensOnceAndOnlyBeforeLongWork) {
  const auto yields = [](int64_t size) {
    const Value x = Sequence({size, size});
    int count = 0;
    Value result;
    Check(api->call_yielding(
        Op("tril").get(), &*x, 1, result.Out(), [](void* n) { ++*static_cast<int*>(n); }, &count));
    return count;
  };
  EXPECT_EQ(yields(8), 0);
  EXPECT_EQ(yields(400), 1);
}

TEST(Writes, EmptyPartOfAJoinNeedsNoPlace) {
  const Tensor out = Op("flip")(Op("negative")(Sequence({1})));
  Op("concat.out")(out, Borrow({Borrow(Sequence({1})), Borrow(Sequence({0}))}));
  EXPECT_THAT(Elements(out), ElementsAre(1));
}

TEST(Arguments, StepThatIsNeverTakenCannotOverflow) {
  Tensor x = Sequence({3});
  EXPECT_THAT(Elements(Op("unfold")(x, 0, 2, INT64_MAX)), ElementsAre(1, 2));
  for (int i = 0; i < 8; ++i) x = Op("slice")(x, Borrow({Range(0, 3, 1 << 19)}));
  EXPECT_THAT(Elements(x), ElementsAre(1));
}

TEST(Arguments, NumbersAreCloseOnlyAsFloats) {
  EXPECT_EQ(Op("allclose").Invoke(INT64_MAX, INT64_MIN)->as.i, 0);
  EXPECT_EQ(Op("allclose").Invoke(true, true)->as.i, 1);
}

// An asynchronous device with no memory, whose handles are serial numbers.
class Tickets : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    KrDeviceDef def{};
    def.name = "tickets";
    def.dl_type = kDLVulkan;
    def.allocate = [](const KrDevice*, uint64_t, void** handle) -> KrError* {
      static uintptr_t next = 0;
      *handle = reinterpret_cast<void*>(++next);
      return nullptr;
    };
    const auto succeed = [](auto...) -> KrError* { return nullptr; };
    const auto nothing = [](auto...) {};
    def.free = nothing;
    def.copy = succeed;
    def.stream_create = succeed;
    def.stream_destroy = nothing;
    def.stream_wait = succeed;
    def.event_record = succeed;
    def.event_done = [](const KrDevice*, void*) -> int32_t { return 1; };
    def.event_synchronize = [](const KrDevice*, void*) {
      return api->error_new(KR_ERROR_DEVICE, "a kernel failed", nullptr);
    };
    def.event_destroy = nothing;
    Registrar().Device(def);
  }

  static Tensor Bytes(int64_t count) {
    return NewTensor(GetDevice("tickets"), MakeLayout(KR_DTYPE_UINT8, SizeVector{count}));
  }
};

TEST_F(Tickets, HandlesAreNotTakenForAddresses) {
  const Tensor first = Bytes(8);
  const Tensor second = Bytes(8);
  EXPECT_EQ(api->tensor_overlap(Part(first, 1, 8).get(), Part(second, 0, 7).get()),
            KR_OVERLAP_NONE);
  Tensor imported;
  ErrorOf(KR_ERROR_BUFFER,
          [&] { Check(api->dlpack_import(&first->dl, 0, nullptr, nullptr, imported.Out())); });
}

TEST_F(Tickets, FailureThatTheAllocatorMetIsRaisedByTheNextRead) {
  // The cache outgrows its limit, so the allocator waits for the stream to give a block back.
  for (int64_t megabytes = 40; megabytes < 80; megabytes += 4) Bytes(megabytes << 20);
  const Tensor larger = Bytes(80 << 20);
  EXPECT_EQ(ErrorOf(KR_ERROR_DEVICE, [&] { Op("item").Invoke(Part(larger, 0, 1)); }),
            "item: a kernel failed");
}

}  // namespace
}  // namespace keyrail::test
