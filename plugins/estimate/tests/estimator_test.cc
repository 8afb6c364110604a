// Estimates with no Python, of operators that the plugin has never heard of.
#include "core/testing/host.h"

namespace keyrail {
namespace {

using test::ErrorOf;
using test::RegisterBody;
using ::testing::HasSubstr;

struct Row {
  double flops = 0;
  double matrix_flops = 0;
  double bytes = 0;
  bool guessed = false;
  double peak = 0;
};

// Of one call of `op` on a float32 matrix of 4 by 4.
Row EstimateOne(const char* op, const char* device = "absent") {
  const Value fake = Op("fake::new_mode").Invoke(true);
  const ModeScope twins(GetKey("fake_twins"), fake->as.object);
  const ModeScope fakes(GetKey("fake"), fake->as.object);
  const Value mode = Op("estimate::new_mode").Invoke(GetDevice(device));
  const Tensor x = Op("estimate::add_argument")(
      mode, "zeros"_op(Borrow({kr_int(4), kr_int(4)}), kr_dtype(KR_DTYPE_FLOAT32)));
  {
    const ModeScope estimating(GetKey("estimate"), mode->as.object);
    Op(op).Invoke(x);
  }
  const Value totals = Op("estimate::totals").Invoke(mode);
  const std::span<const KrValue> rows = ItemsOf(totals->as.items[3]);
  EXPECT_EQ(rows.size(), 1);
  Row row = {.guessed = rows[0].as.items[3].as.i != 0, .peak = totals->as.items[2].as.f};
  for (const KrValue& launch : ItemsOf(rows[0].as.items[4])) {
    const auto count = static_cast<double>(launch.as.items[0].as.i);
    row.flops += count * launch.as.items[1].as.f;
    row.matrix_flops += count * launch.as.items[2].as.f;
    row.bytes += count * launch.as.items[4].as.f;
  }
  return row;
}

void DefineLikeItsArgument(const char* name, uint64_t tags = 0) {
  Registrar().Define(Concat(name, "(Tensor x) -> Tensor").c_str(), nullptr, tags,
                     KR_DERIVE_IN_PLACE);
  RegisterBody(KR_ROLE_RULE, name, nullptr, [](KrCall& call, const KrValue* args, KrValue* out) {
    out[0] = NewResult(call, DTypeOf(args[0].as.tensor), ShapeOf(args[0].as.tensor));
  });
}

TEST(Stranger, PointwiseOperatorCountsOneForEachElement) {
  DefineLikeItsArgument("s::pointwise", KR_OP_POINTWISE);
  for (const char* form : {"s::pointwise", "s::pointwise_"}) {
    const Row row = EstimateOne(form);
    EXPECT_EQ(row.flops, 16);
    EXPECT_EQ(row.bytes, 128);
    EXPECT_FALSE(row.guessed);
  }
}

TEST(Stranger, DecompositionIsFusedUnlessTheDeviceLacksAKernel) {
  DefineLikeItsArgument("s::square_plus");
  RegisterBody(KR_ROLE_DECOMPOSITION, "s::square_plus", nullptr,
               [](KrCall&, const KrValue* args, KrValue* out) {
                 out[0] = "add"_op.Invoke("matmul"_op(args[0], args[0]), 1.0).Release();
               });
  const Row fused = EstimateOne("s::square_plus");
  EXPECT_EQ(fused.matrix_flops, 128);
  EXPECT_EQ(fused.flops, 16);
  EXPECT_EQ(fused.bytes, 128);
  EXPECT_EQ(fused.peak, 64);

  const Row apart = EstimateOne("s::square_plus", "cpu");
  EXPECT_EQ(apart.matrix_flops, 128);
  EXPECT_EQ(apart.bytes, 256);
  EXPECT_EQ(apart.peak, 128);
}

TEST(Stranger, MutatingOperatorGoesThroughItsDecomposition) {
  Registrar().Define("s::bump_(Tensor(a!) x) -> ()");
  RegisterBody(KR_ROLE_RULE, "s::bump_", nullptr, [](KrCall&, const KrValue*, KrValue*) {});
  RegisterBody(KR_ROLE_DECOMPOSITION, "s::bump_", nullptr,
               [](KrCall&, const KrValue* args, KrValue*) { "add_"_op(args[0], 1.0); });
  const Row row = EstimateOne("s::bump_");
  EXPECT_EQ(row.flops, 16);
  EXPECT_EQ(row.bytes, 128);
  EXPECT_EQ(row.peak, 0);
}

TEST(Stranger, AttributeReplacesTheGuess) {
  DefineLikeItsArgument("s::opaque");
  EXPECT_TRUE(EstimateOne("s::opaque").guessed);

  Registrar().Attribute("s::opaque", "cost", kr_int(10));
  EXPECT_EQ(EstimateOne("s::opaque").flops, 160);
  EXPECT_FALSE(EstimateOne("s::opaque").guessed);

  Registrar().Service("s::cost(Op op, Any args, Any results) -> (float, float, float?)",
                      [](KrCall*, const KrValue* args, KrValue* out) -> KrError* {
                        out[0] = kr_float(3);
                        out[1] =
                            kr_float(static_cast<double>(args[2].as.items[0].as.tensor->numel));
                        out[2] = kr_float(7);
                        return nullptr;
                      });
  Registrar().Attribute("s::opaque", "cost", kr_op(Op("s::cost").get()));
  const Row row = EstimateOne("s::opaque");
  EXPECT_EQ(row.flops, 3);
  EXPECT_EQ(row.matrix_flops, 16);
  EXPECT_EQ(row.bytes, 7);

  Registrar().Attribute("s::opaque", "cost", StringValue("cheap"));
  EXPECT_THAT(ErrorOf(KR_ERROR_PLUGIN, [] { EstimateOne("s::opaque"); }), HasSubstr("'cheap'"));
}

TEST(BuiltIn, NoOperatorIsLeftToAGuess) {
  Value ops;
  Check(api->op_list(ops.Out()));
  for (const KrValue& item : ItemsOf(*ops)) {
    const KrOp* op = item.as.op;
    const KrSchema& schema = *op->schema;
    if (schema.plugin == nullptr || schema.form != KR_FORM_PLAIN ||
        HasTag(op, KR_OP_SERVICE | KR_OP_POINTWISE | KR_OP_VIEW)) {
      continue;
    }
    Value cost;
    Value kernels;
    Check(api->attribute_get(op, "cost", cost.Out()));
    Check(api->op_kernels(op, kernels.Out()));
    const bool decomposes = std::ranges::any_of(ItemsOf(*kernels), [](const KrValue& kernel) {
      return kernel.as.items[0].as.i == KR_ROLE_DECOMPOSITION;
    });
    EXPECT_TRUE(cost->tag != KR_NONE || decomposes) << op->name << " needs a call of SetCost";
  }
}

}  // namespace
}  // namespace keyrail
