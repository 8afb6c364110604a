#include <algorithm>
#include <thread>
#include <vector>

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

using testing::HasSubstr;

constinit const Op kNewMode("fake::new_mode");
constinit const Op kTwin("fake::twin");
constinit const Op kOriginal("fake::original");

class InFakeMode {
 public:
  explicit InFakeMode(bool isolated = false) : mode_(kNewMode.Invoke(isolated)) {}
  const Value& mode() const { return mode_; }

 private:
  Value mode_;
  ModeScope twins_{GetKey("fake_twins"), mode_->as.object};
  ModeScope fake_{GetKey("fake"), mode_->as.object};
};

Tensor Ones(Sizes shape, const char* device = "cpu") {
  return "ones"_op(SizeList(shape), kr_dtype(KR_DTYPE_FLOAT64), GetDevice(device));
}

TEST(FakeTest, AFakeIsOnItsPretendedDeviceAndHasNoData) {
  const InFakeMode in_mode;
  const Tensor sum = "add"_op(Ones(SizeVector{1 << 20, 1}, "cuda:1"), Ones({}));
  const Tensor huge = "add"_op(sum, "transpose"_op(sum));
  EXPECT_EQ(huge->device, GetDevice("cuda:1"));
  EXPECT_EQ(huge->numel, int64_t{1} << 40);
  EXPECT_FALSE(HasData(huge.get()));
}

TEST(FakeTest, AWriteReachesOnlyTheTwin) {
  const Tensor real = Ones(SizeVector{1});
  const uint64_t version = real->storage->version;
  const InFakeMode in_mode;
  const Tensor twin = kTwin(in_mode.mode(), real);
  const uint64_t twin_version = twin->storage->version;
  EXPECT_EQ("add_"_op(real, 1).get(), real.get());
  EXPECT_EQ(*DataOf<double>(real.get()), 1);
  EXPECT_EQ(real->storage->version, version);
  EXPECT_EQ(twin->storage->version, twin_version + 1);
  EXPECT_THAT(ErrorOf(KR_ERROR_RUNTIME, [&] { "transpose_"_op(real); }), HasSubstr("outside"));
}

TEST(FakeTest, TwinsOfDeadTensorsAreDropped) {
  const Value mode = kNewMode.Invoke();
  std::vector<WeakRef<KrTensor>> twins;
  twins.reserve(1000);
  for (int i = 0; i < 1000; ++i) twins.emplace_back(kTwin(mode, Ones({})).get());
  EXPECT_GT(std::ranges::count_if(twins, &WeakRef<KrTensor>::expired), 900);
}

TEST(FakeTest, ThreadsAgreeOnATwin) {
  const Value mode = kNewMode.Invoke();
  const Tensor real = Ones({});
  std::vector<Tensor> twins(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(twins.size());
    for (Tensor& twin : twins) threads.emplace_back([&] { twin = kTwin(mode, real); });
  }
  for (const Tensor& twin : twins) EXPECT_EQ(twin.get(), twins[0].get());
}

TEST(FakeTest, AnIsolatedModeTreatsOtherFakesAsReal) {
  const Tensor outer = kTwin(kNewMode.Invoke(), Ones(SizeVector{2}));
  EXPECT_EQ(kTwin(kNewMode.Invoke(false), outer).get(), outer.get());
  const Value isolated = kNewMode.Invoke(true);
  const Tensor twin = kTwin(isolated, outer);
  EXPECT_NE(twin->storage, outer->storage);
  EXPECT_EQ(kOriginal(isolated, twin).get(), outer.get());
}

TEST(FakeTest, ALiteralIsKnownUntilSomethingUnknownIsWritten) {
  const Tensor data = Ones({});
  const InFakeMode in_mode;
  const Tensor literal = "literal"_op(data, GetDevice("cuda"));
  "add_"_op("transpose"_op(literal), 2);
  EXPECT_EQ("item"_op.Invoke("add"_op(literal, literal))->as.f, 6);
  EXPECT_EQ(*DataOf<double>(data.get()), 1);
  "copy_"_op("transpose"_op(literal), Ones({}, "cuda"));
  EXPECT_THAT(ErrorOf(KR_ERROR_DATA_DEPENDENT, [&] { "item"_op.Invoke(literal); }),
              HasSubstr("not known"));
}

TEST(FakeTest, AStrangersOperatorNeedsOnlyItsRule) {
  const Registrar registrar;
  registrar.Define("stranger::twice(Tensor x) -> Tensor");
  registrar.Register(KR_ROLE_RULE, "stranger::twice", nullptr,
                     kKernel<[](KrCall& call, const KrValue* args, KrValue* results) {
                       results[0] =
                           NewResult(call, KR_DTYPE_INT8, SizeVector{2 * args[0].as.tensor->numel});
                     }>);
  const Tensor data = Ones(SizeVector{3});
  const InFakeMode in_mode;
  // The operand is known, but the host has no kernel to compute with.
  const Tensor result = Op("stranger::twice")("literal"_op(data));
  EXPECT_EQ(result->numel, 6);
  EXPECT_FALSE(HasData(result.get()));
}

TEST(FakeTest, AStrangersModeCopiesItsStateThroughTheHookOfItsKey) {
  const Registrar registrar;
  const KrKey* key = registrar.Mode("units", "fake", "fake_twins", nullptr);
  const Object owner = NewToken();
  std::vector<bool> was_twin;
  registrar.Define("units::copy(Tensor fake, Tensor original, Object? mode) -> ()", nullptr,
                   KR_OP_SERVICE);
  RegisterBody(KR_ROLE_DECOMPOSITION, "units::copy", nullptr,
               [&](KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
                 args[0].as.tensor->keys |= key->mask;
                 SetAttachment(args[0].as.tensor, owner.get(),
                               *GetAttachment(args[1].as.tensor, owner.get()));
                 was_twin.push_back(args[2].tag == KR_OBJECT);
               });
  registrar.Attribute("fake::twin", "units", kr_op("units::copy"_op.get()));
  const auto unit_of = [&](const Tensor& x) { return GetAttachment(x.get(), owner.get())->as.i; };

  const Value mode = kNewMode.Invoke();
  const Tensor real = Ones({});
  kTwin(mode, real);
  EXPECT_TRUE(was_twin.empty());
  real->keys |= key->mask;
  for (const int unit : {1, 2}) {
    SetAttachment(real.get(), owner.get(), kr_int(unit));
    EXPECT_EQ(unit_of(kTwin(mode, real)), unit);
  }
  EXPECT_EQ(unit_of("fake::alias"_op(mode, real)), 2);
  EXPECT_EQ(unit_of("fake::symbolic"_op(mode, real, "x")), 2);
  EXPECT_THAT(was_twin, testing::ElementsAre(true, true, false, false));

  registrar.Attribute("fake::twin", "units", kr_int(1));
  EXPECT_THAT(ErrorOf(KR_ERROR_PLUGIN, [&] { kTwin(mode, real); }), HasSubstr("not a service"));
  registrar.Attribute("fake::twin", "units", kr_none());
}

// Why fake mode could not tell the device of this operator's results; empty if it can.
std::string MissingDeviceTag(const KrOp* op) {
  const std::span params(op->schema->args, op->schema->num_args);
  const auto any = [&](auto&& test) { return std::ranges::any_of(params, test); };
  if (HasTag(op, KR_OP_SERVICE)) return "";
  if (any([](const KrParam& param) { return param.type == KR_TYPE_DEVICE; }) &&
      !HasTag(op, KR_OP_DEVICE_ARGUMENT)) {
    return "has a device argument";
  }
  const bool takes_tensors = any([](const KrParam& param) {
    return param.type == KR_TYPE_TENSOR || param.type == KR_TYPE_OPERAND;
  });
  return takes_tensors || HasTag(op, KR_OP_FACTORY) ? "" : "has no tensor argument";
}

TEST(FakeTest, EveryOperatorSaysWhereItsResultsGo) {
  Value ops;
  Check(api->op_list(ops.Out()));
  ASSERT_GT(ops->count, 100);
  for (const KrValue& op : ItemsOf(*ops)) {
    EXPECT_EQ(MissingDeviceTag(op.as.op), "") << op.as.op->schema->text;
  }
}

TEST(FakeTest, AnOperatorWithNoDeviceTagWouldBeFound) {
  const Registrar registrar;
  for (const char* schema :
       {"untagged::send(Tensor x, Device to) -> Tensor", "untagged::make(int count) -> Tensor"}) {
    const KrRegistration definition = registrar.Define(schema);
    EXPECT_NE(MissingDeviceTag(api->op_find(Registrar::NameIn(schema).c_str())), "") << schema;
    api->unregister(definition);
  }
}

}  // namespace
}  // namespace keyrail::test
