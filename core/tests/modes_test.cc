#include <thread>

#include "core/testing/host.h"
#include "keyrail/sdk/format.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct Label {
  static constexpr char kTypeName[] = "label";
  std::string text;
};

Object NewLabel(const char* text) { return MakeObject<Label>(Label{text}); }

std::vector<std::string> seen;

// A key whose handler notes its instance, or its own name, and continues.
const KrKey* Logging(const char* name, const char* before, const char* after, uint32_t flags = 0) {
  RegisterBody(
      KR_ROLE_MODE, nullptr, name, [name](KrCall& call, const KrValue* args, KrValue* results) {
        seen.push_back(Concat(call.instance != nullptr ? Unwrap<Label>(call.instance).text : name,
                              " ", call.op->name));
        Continue(call, args, results);
      });
  return Registrar().Mode(name, before, after, nullptr, flags);
}

class Modes : public testing::Test {
 protected:
  // Defined innermost first, and related only through a key that never loads.
  static void SetUpTestSuite() {
    inner = Logging("a_inner", "", "missing");
    outer = Logging("z_outer", "missing", "", KR_KEY_SPREADS);
    choosy = Registrar().Mode("choosy", "", "a_inner", nullptr);
  }
  void SetUp() override { seen.clear(); }

  static inline const KrKey* inner;
  static inline const KrKey* outer;
  static inline const KrKey* choosy;
  const Tensor x_ = Sequence({2});
};

TEST_F(Modes, OrderFollowsDeclarationsNotLoadingOrEntering) {
  const Object instances[] = {NewLabel("first"), NewLabel("outer"), NewLabel("second")};
  const ModeScope first(inner, instances[0].get());
  const ModeScope around(outer, instances[1].get());
  const ModeScope second(inner, instances[2].get());
  Op("negative")(x_);
  EXPECT_THAT(seen, ElementsAre("outer negative", "second negative", "first negative"));
}

TEST_F(Modes, CycleIsRefusedAndLeavesNoKey) {
  EXPECT_EQ(
      ErrorOf(KR_ERROR_PLUGIN, [] { Registrar().Mode("loop", "z_outer", "a_inner", nullptr); }),
      "the order of keys has a cycle: loop before z_outer before missing before a_inner before "
      "loop");
  EXPECT_EQ(GetKey("loop")->mask, 0);
  Value names;
  Check(api->key_list(names.Out()));
  EXPECT_EQ(FormatValue(*names), "['z_outer', 'a_inner', 'choosy']");
}

TEST_F(Modes, SeeThePiecesOfCompositesButNotOfDecompositions) {
  const Object instance = NewLabel("mode");
  const ModeScope scope(inner, instance.get());
  Op("tril")(Op("reshape")(x_, Borrow({kr_int(1), kr_int(2)})));
  EXPECT_THAT(seen, ElementsAre("mode view", "mode tril"));
}

TEST_F(Modes, MayChooseToMissFloat8) {
  RegisterBody({.target = "choosy", .role = KR_ROLE_MODE, .dtypes = kArithmeticDTypes},
               [](KrCall& call, const KrValue* args, KrValue* results) {
                 seen.emplace_back(DTypeName(DTypeOf(args[0].as.tensor)));
                 Continue(call, args, results);
               });
  const Tensor narrow = Op("cast")(x_, kr_dtype(KR_DTYPE_FLOAT8_E5M2));
  const Object instance = NewToken();
  const ModeScope scope(choosy, instance.get());
  Op("isnan")(narrow);
  Op("isnan")(x_);
  EXPECT_THAT(seen, ElementsAre("float32"));
}

TEST_F(Modes, TensorsBringKeysAndSomeSpreadThroughComposites) {
  x_->keys = inner->mask | outer->mask;
  Op("negative")(x_);
  Op("ones_like")(x_);
  {
    const ExcludeScope without(outer->mask);
    Op("abs")(x_);
  }
  EXPECT_THAT(seen,
              ElementsAre("z_outer negative", "a_inner negative", "z_outer ones", "a_inner abs"));
  EXPECT_EQ(api->keys_active(), 0);
}

TEST_F(Modes, HandlerForOneOperatorOverridesTheCatchAll) {
  const KrRegistration undo =
      RegisterBody(KR_ROLE_MODE, "abs", "a_inner",
                   [](KrCall&, const KrValue*, KrValue*) { Fail(KR_ERROR_GUARD, "no"); });
  const Object instance = NewLabel("mode");
  const ModeScope scope(inner, instance.get());
  EXPECT_EQ(ErrorOf(KR_ERROR_GUARD, [&] { Op("abs")(x_); }), "abs: no");
  api->unregister(undo);
  Op("abs")(x_);
  EXPECT_THAT(seen, ElementsAre("mode abs"));
}

TEST_F(Modes, PushLiftsAnExclusionForThatInstanceAlone) {
  const Object instances[] = {NewLabel("hidden"), NewLabel("shown")};
  const ModeScope hidden(inner, instances[0].get());
  const ExcludeScope without(inner->mask);
  {
    const ModeScope shown(inner, instances[1].get());
    Op("abs")(x_);
    ErrorOf(KR_ERROR_RUNTIME, [&] { Check(api->mode_pop(inner, instances[0].get())); });
  }
  Op("negative")(x_);
  EXPECT_THAT(seen, ElementsAre("shown abs"));
}

TEST_F(Modes, AreTheThreadsOwnUntilRestoredElsewhere) {
  const Object instance = NewLabel("mode");
  const ModeScope scope(inner, instance.get());
  Object context;
  Check(api->context_capture(context.Out()));
  std::jthread([&] {
    Op("abs")(x_);
    Check(api->context_restore(context.get()));
    Op("negative")(x_);
  }).join();
  EXPECT_THAT(seen, ElementsAre("mode negative"));
}

TEST_F(Modes, HandlerThatGivesTheWrongTypeIsAnError) {
  const KrRegistration undo =
      RegisterBody(KR_ROLE_MODE, "abs", "a_inner",
                   [](KrCall&, const KrValue*, KrValue* results) { results[0] = kr_int(3); });
  x_->keys = inner->mask;
  EXPECT_THAT(ErrorOf(KR_ERROR_TYPE, [&] { Op("abs")(x_); }), HasSubstr("gave 3 for result 0"));
  api->unregister(undo);
}

}  // namespace
}  // namespace keyrail::test
