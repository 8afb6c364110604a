#include <atomic>
#include <memory>
#include <thread>

#include "core/testing/host.h"
#include "keyrail/sdk/format.h"

namespace keyrail::test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

KernelBody Returning(int64_t number) {
  return [number](KrCall&, const KrValue*, KrValue* results) { results[0] = kr_int(number); };
}

TEST(Schema, PrintsAsItParses) {
  const char* text =
      "test::everything(Tensor(a!) x, Tensor[] more, Operand? y=None, SymInt[] sizes=[1, -2], *, "
      "float eps=1e-5, str how=\"a, b\", bool on=True, Any rest=3) -> (Tensor(a!), int count)";
  Registrar().Define(text);
  const KrSchema& schema = *api->op_find("test::everything")->schema;
  EXPECT_STREQ(schema.text, text);
  EXPECT_EQ(schema.tags, KR_OP_MUTATES);
  EXPECT_EQ(schema.results[0].alias, 0);
  EXPECT_EQ(FormatValue(schema.args[3].default_value), "[1, -2]");
  EXPECT_EQ(schema.args[4].default_value.as.f, 1e-5);
  EXPECT_THAT(schema.pure->schema->text, EndsWith("-> (int count, Tensor)"));
}

TEST(Schema, FaultsComeWithTheirPosition) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "position 0: expected the operator's name"},
      {"f(Tensr x) -> ()", "position 2: 'Tensr' is not a type"},
      {"f(Tensor) -> ()", "position 8: expected the argument's name"},
      {"f(int a, int a) -> ()", "position 13: there are two arguments 'a'"},
      {"f(int a=1.5) -> ()", "position 8: 1.5 does not have the type int"},
      {"f(int a=1, int b) -> ()", "position 16: 'b' needs a default, like the argument before it"},
      {"f(str a='x) -> ()", "position 8: the string does not end"},
      {"f(Tensor x) -> Tensor(a)", "position 15: no argument is a Tensor(a)"},
      {"f() -> () x", "position 10: expected the end"},
  };
  for (const auto& [schema, fault] : cases) {
    EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [text = schema] { Registrar().Define(text); }),
                EndsWith(fault));
  }
}

TEST(Registry, OperatorCanBeNamedBeforeItIsDefined) {
  const Op op("test::late");
  RegisterBody(KR_ROLE_DECOMPOSITION, "test::late", nullptr, Returning(1));
  EXPECT_EQ(ErrorOf(KR_ERROR_NOT_IMPLEMENTED, [&] { op.Invoke(); }),
            "test::late: no loaded plugin defines this operator");
  const KrRegistration definition = Registrar().Define("test::late() -> int");
  EXPECT_EQ(op.Invoke()->as.i, 1);
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [] { Registrar().Define("test::late() -> ()"); }),
              HasSubstr("already defined"));
  api->unregister(definition);
  EXPECT_EQ(api->op_find("test::late"), nullptr);
}

TEST(Registry, UndoingUncoversWhatWasOverridden) {
  const Op op("test::layered");
  Registrar().Define("test::layered() -> int");
  KrRegistration layers[3];
  for (int i = 0; i < 3; ++i)
    layers[i] = RegisterBody(KR_ROLE_DEVICE, "test::layered", "cpu", Returning(i));
  EXPECT_EQ(op.Invoke()->as.i, 2);
  api->unregister(layers[1]);
  api->unregister(layers[1]);
  EXPECT_EQ(op.Invoke()->as.i, 2);
  api->unregister(layers[2]);
  EXPECT_EQ(op.Invoke()->as.i, 0);
  api->unregister(layers[0]);
  ErrorOf(KR_ERROR_NOT_IMPLEMENTED, [&] { op.Invoke(); });
}

TEST(Registry, KernelThatIsRemovedWhileItRunsDiesAfterTheCall) {
  Registrar().Define("test::leaving() -> bool");
  auto state = std::make_shared<KrRegistration>();
  const std::weak_ptr<KrRegistration> weak = state;
  *state = RegisterBody(KR_ROLE_DEVICE, "test::leaving", "cpu",
                        [state, weak](KrCall&, const KrValue*, KrValue* results) {
                          api->unregister(*state);
                          results[0] = kr_bool(!weak.expired());
                        });
  state = nullptr;
  EXPECT_EQ(Op("test::leaving").Invoke()->as.i, 1);
  EXPECT_TRUE(weak.expired());
}

TEST(Registry, OverridesComeAndGoWhileThreadsDispatch) {
  const Op op("test::contended");
  Registrar().Define("test::contended() -> int");
  RegisterBody(KR_ROLE_DEVICE, "test::contended", "cpu", Returning(1));
  std::atomic<int> overridden = 0;
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const int64_t result = op.Invoke()->as.i;
        ASSERT_TRUE(result == 1 || result == 2);
        overridden += result == 2 ? 1 : 0;
      }
    });
  }
  for (int round = 0; round < 2000 || overridden == 0; ++round) {
    api->unregister(RegisterBody(KR_ROLE_DEVICE, "test::contended", "cpu", Returning(2)));
  }
}

TEST(Registry, CallThatUsesANewerArgumentSkipsAnOlderKernel) {
  const Op op("test::grown");
  Registrar().Define("test::grown(int a, int b=7) -> int");
  RegisterBody(KR_ROLE_DEVICE, "test::grown", nullptr, Returning(2));
  KrKernelDef old{};
  old.op = "test::grown";
  old.target = "cpu";
  EXPECT_THAT(ErrorOf(KR_ERROR_PLUGIN, [&] { RegisterBody(old, Returning(1)); }),
              HasSubstr("num_args"));
  old.num_args = 1;
  RegisterBody(old, Returning(1));
  EXPECT_EQ(op.Invoke(0)->as.i, 1);
  EXPECT_EQ(op.Invoke(0, 7)->as.i, 1);
  EXPECT_EQ(op.Invoke(0, 8)->as.i, 2);
}

TEST(Registry, TakesDescriptorsOfOlderAndNewerSizes) {
  struct Older {
    uint64_t size;
    const char* schema;
  } older = {sizeof(older), "test::older() -> ()"};
  Check(api->op_define(nullptr, reinterpret_cast<KrOpDef*>(&older), nullptr));
  EXPECT_STREQ(api->op_find("test::older")->schema->doc, "");
  struct Newer {
    KrOpDef def;
    uint64_t later;
  } newer = {{sizeof(newer), "test::newer() -> ()", "Doc.", 0, 0, 0}, 5};
  Check(api->op_define(nullptr, &newer.def, nullptr));
  EXPECT_STREQ(api->op_find("test::newer")->schema->doc, "Doc.");
  newer.def.size = 0;
  ErrorOf(KR_ERROR_PLUGIN, [&] { Check(api->op_define(nullptr, &newer.def, nullptr)); });
}

TEST(Registry, AttributesStack) {
  const auto flops = [] {
    Value value;
    Check(api->attribute_get(Op("add").get(), "flops", value.Out()));
    return FormatValue(*value);
  };
  EXPECT_EQ(flops(), "None");
  Registrar().Attribute("add", "flops", kr_int(1));
  KrRegistration undo = 0;
  const KrValue two = kr_int(2);
  Check(api->attribute_set(nullptr, "add", "flops", &two, &undo));
  EXPECT_EQ(flops(), "2");
  api->unregister(undo);
  EXPECT_EQ(flops(), "1");
}

TEST(Registry, KernelForANewerSchemaIsSkipped) {
  Registrar().Define("test::behind(int a) -> int");
  RegisterBody(KR_ROLE_DEVICE, "test::behind", nullptr, Returning(1));
  KrKernelDef newer{};
  newer.op = "test::behind";
  newer.target = "cpu";
  newer.num_args = 2;
  RegisterBody(newer, Returning(2));
  EXPECT_EQ(Op("test::behind").Invoke(0)->as.i, 1);
}

}  // namespace
}  // namespace keyrail::test
