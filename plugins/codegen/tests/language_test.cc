#include "absl/strings/ascii.h"
#include "core/testing/host.h"
#include "plugins/codegen/language/translator.h"

namespace keyrail::codegen {
namespace {

using test::ErrorOf;
using testing::HasSubstr;
using testing::Not;

// The definitions that the code needs, and then the code, on one line.
std::string InC(const std::string& definitions, std::string_view code) {
  Translator translator(definitions + "\nconstexpr int kThreads = 1;", "#define KR_GIVEN 1");
  const std::string translated = translator.Translate(code);
  std::string text = translator.definitions() + translated;
  absl::RemoveExtraAsciiWhitespace(&text);
  std::ranges::replace(text, '\n', ' ');
  return text;
}

TEST(Language, InstantiatesEachTemplateOnceAndBeforeItsUse) {
  EXPECT_EQ(InC("template <typename T> T Twice(T x) { return x + x; }\n"
                "template <typename T, int k> T Scaled(T x) { return Twice(Twice(x)) * T(k); }",
                "Scaled<float, 1 - 3>(x)"),
            "KR_FUNCTION float Twice_float(float x) { return x + x; } "
            "KR_FUNCTION float Scaled_float_minus2(float x) { "
            "return Twice_float(Twice_float(x)) * ((float)((-2))); } Scaled_float_minus2(x)");
}

TEST(Language, WorksOutConstants) {
  EXPECT_EQ(
      InC("enum E { kA = 4, kB }; template <typename T> constexpr int kPack = 16 / sizeof(T);",
          "constexpr int k = kB + 2 * kPack<Complex<float>> > 8 ? 1 << 3 : 0; int a[k];"),
      "int a[8];");
  EXPECT_EQ(InC("", "defined(KR_GIVEN), defined(KR_OTHER), is_signed_v<UnsignedOf<int8_t>>"),
            "1, 0, 0");
}

TEST(Language, FindsAMacroHoweverItIsSpaced) {
  EXPECT_TRUE(DefinesMacro("int x;\n  #  define\tKR_FMA(a, b, c) fma(a, b, c)", "KR_FMA"));
  EXPECT_TRUE(DefinesMacro("#define KR_GLOBAL", "KR_GLOBAL"));
  EXPECT_FALSE(DefinesMacro("#define KR_LOCAL_BYTES 64\n// #define KR_LOCAL local\n", "KR_LOCAL"));
}

TEST(Language, DropsTheBranchThatIsNotTaken) {
  EXPECT_EQ(InC("", "if constexpr (0) { Missing<int>(); } else if constexpr (1) b; else c; d;"),
            "b; d;");
  EXPECT_EQ(InC("", "while (a) if constexpr (0) b; c;"), "while (a) {} c;");
}

TEST(Language, KeepsACastTogether) {
  EXPECT_EQ(InC("", "reinterpret_cast<global const float*>(p + 1)[i]"),
            "((KR_GLOBAL const float*)(p + 1))[i]");
}

TEST(Language, ALocalConstantHidesAGlobalOne) {
  EXPECT_EQ(InC("enum { kA };", "constexpr float kA = 1e-3; kA;"), "const float kA = 1e-3; kA;");
}

TEST(Language, ChoosesAMathFunctionByItsRequirement) {
  const std::string own = "template <typename T> T F(T z) { return abs(z) + std::abs(z.real()); }";
  EXPECT_THAT(InC(own, "F<Complex<float>>(z)"), HasSubstr("abs_Complex_float(z) + abs(z.real)"));
  EXPECT_THAT(InC(own, "F<int>(z)"), Not(HasSubstr("abs_")));
}

TEST(Language, NoticesFloat64) {
  Translator translator("", "");
  translator.Translate("float x = pi;");
  EXPECT_FALSE(translator.uses_float64());
  translator.Translate("LogGammaSlope(x)");
  EXPECT_TRUE(translator.uses_float64());
}

TEST(Language, QuotesThePlaceOfAMistake) {
  EXPECT_THAT(ErrorOf(KR_ERROR_RUNTIME, [] { InC("", "if constexpr (size) a;"); }),
              HasSubstr("expected an integer constant, at: size"));
  EXPECT_THAT(ErrorOf(KR_ERROR_RUNTIME, [] { InC("int F() {} int F() {}", ""); }),
              HasSubstr("`F` is defined twice"));
  EXPECT_THAT(ErrorOf(KR_ERROR_RUNTIME, [] { InC("", "Convert<int>(x)"); }),
              HasSubstr("`Convert` takes 2 template arguments, not 1"));
}

}  // namespace
}  // namespace keyrail::codegen
