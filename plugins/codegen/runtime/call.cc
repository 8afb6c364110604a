#include "plugins/codegen/runtime/call.h"

#include <map>

#include "absl/strings/str_join.h"
#include "keyrail/sdk/error.h"
#include "plugins/codegen/language/translator.h"
#include "plugins/codegen/runtime/target.h"

namespace keyrail::codegen {
namespace {

constexpr std::string_view kHeadersOfC = R"(#include <stdbool.h>
#include <stdint.h>
#include <tgmath.h>
#define KR_THREAD 0
)";

// What each macro means if the preamble does not say.
constexpr std::pair<std::string_view, std::string_view> kDefaultMacros[] = {
    {"KR_FUNCTION", " static inline __attribute__((always_inline))"},
    {"KR_GLOBAL", ""},
    {"KR_LOCAL", ""},
    {"KR_CONSTANT", ""},
    {"KR_NUMBERS", " const"},
    {"KR_UNROLL", ""},
    {"KR_SHARED", ""},
    {"KR_BARRIER", "()"},
    {"KR_VECTOR",
     "(name, type, lanes) typedef type name __attribute__((vector_size(lanes * sizeof(type))))"},
};

std::string Heading(const Dialect& dialect) {
  std::string text = Concat(DefinesMacro(dialect.preamble, "KR_KERNEL") ? "" : kHeadersOfC,
                            dialect.preamble, "\n");
  for (const auto& [macro, meaning] : kDefaultMacros) {
    if (!DefinesMacro(dialect.preamble, macro)) text += Concat("#define ", macro, meaning, "\n");
  }
  return text;
}

// Writes the entry point's statements, in the kernel language, and each parameter's value.
class Arguments {
 public:
  explicit Arguments(const KernelCall& call) : call_(call) {
    values_["group"] = "group";
    for (const Parameter& parameter : call.parameters) values_[parameter.name] = ValueOf(parameter);
  }

  const std::string& declarations() const { return declarations_; }

  std::string CallOf(const Translator::Function& function, Translator& translator) const {
    std::vector<std::string> values;
    for (const auto& [type, name] : function.parameters) {
      const auto found = values_.find(name);
      if (found == values_.end()) Fail(KR_ERROR_RUNTIME, function.name, " was given no ", name);
      const std::string value = translator.Translate(found->second);
      values.push_back(type.ends_with('*') ? Concat("(", type, ")(", value, ")") : value);
    }
    if (values.size() != call_.parameters.size() + 1) {
      Fail(KR_ERROR_RUNTIME, function.name, " has to take `group` and each thing that it is given");
    }
    return Concat(function.name, "(", absl::StrJoin(values, ",\n      "), ");");
  }

 private:
  std::string NextNumber() { return Concat("numbers[", numbers_++, "]"); }
  std::string NextConstant() { return Concat(call_.constants[constants_++]); }
  std::string NextBuffer() { return Concat("buffer", buffers_++, " + ", NextNumber()); }
  std::string NextNumbers(int count) {
    return Concat("numbers + ", std::exchange(numbers_, numbers_ + count));
  }

  std::string ValueOf(const Parameter& parameter) {
    using enum Parameter::Kind;
    std::string variable = Concat("the_", parameter.name);
    if (parameter.kind == kShared) {
      declarations_ +=
          Concat("\n  KR_SHARED Bits ", variable, "[", (parameter.count + 15) / 16, "];");
      return variable;
    }
    if (parameter.kind == kElement) {
      const std::string low = NextNumber();
      return Concat("Decode<", TypeName(parameter.detail), ">(MakeBits(", low, ", ", NextNumber(),
                    "), ", parameter.detail, ")");
    }
    if (parameter.kind == kFault) {
      const std::string slot = NextBuffer();
      return Concat("MakeFault(", slot, ", ", NextNumber(), ")");
    }
    if (parameter.kind == kLoops) {
      const std::string rank = parameter.detail != 0 ? NextConstant() : NextNumber();
      const std::string is_wide = parameter.detail != 0 ? NextConstant() : NextNumber();
      return Concat("MakeLoops(", rank, ", ", is_wide, ", ", NextNumbers(parameter.count), ")");
    }
    if (parameter.kind == kNumber) {
      return parameter.is_array != 0 ? NextNumbers(parameter.count) : NextNumber();
    }
    std::vector<std::string> items(parameter.count);
    for (std::string& item : items)
      item = parameter.kind == kBuffer ? NextBuffer() : NextConstant();
    if (parameter.is_array == 0) return items[0];
    if (items.empty()) return "nullptr";
    declarations_ +=
        Concat(parameter.kind == kBuffer ? "\n  global char* const " : "\n  const int64_t ",
               variable, "[] = {", absl::StrJoin(items, ", "), "};");
    return variable;
  }

  const KernelCall& call_;
  std::map<std::string, std::string> values_;
  std::string declarations_;
  int buffers_ = 0;
  int numbers_ = 0;
  int constants_ = 0;
};

// Up to where `group`, `numbers` and the buffers are there.
std::string EntryPoint(const KernelCall& call, const Dialect& dialect) {
  std::string buffers;
  if (!DefinesMacro(dialect.preamble, "KR_KERNEL")) {
    for (size_t i = 0; i < call.buffers.size(); ++i) {
      buffers += Concat("\n  char* const buffer", i, " = buffers[", i, "];");
    }
    return Concat("void " KR_CODEGEN_ENTRY
                  "(void* const* buffers, const int64_t* numbers, int64_t group) {",
                  buffers);
  }
  for (size_t i = 0; i < call.buffers.size(); ++i) {
    buffers += Concat("KR_GLOBAL char* buffer", i, ", ");
  }
  return Concat("typedef struct { int64_t each[", call.numbers.size(), "]; } Numbers;\nKR_KERNEL(",
                call.threads, ") " KR_CODEGEN_ENTRY "(", buffers, "KR_NUMBERS Numbers given) {",
                "\n  const int64_t* numbers = given.each;\n  const int64_t group = KR_GROUP;");
}

}  // namespace

std::string TypeName(KrDType dtype) {
  constexpr const char* kNames[] = {
      "",        "bool",     "int8_t",         "int16_t",        "int32_t", "int64_t",
      "uint8_t", "uint16_t", "uint32_t",       "uint64_t",       "",        "",
      "float",   "double",   "Complex<float>", "Complex<double>"};
  return kNames[dtype];
}

std::string WriteSource(const KernelCall& call, const Dialect& dialect) {
  const std::pair<const char*, int> constants[] = {
      {"kThreads", call.threads},
      {"kWarp", dialect.warp <= call.threads ? dialect.warp : 1},
      {"kVectorBytes", dialect.vector_bytes},
      {"kHasFloat64", dialect.has_float64},
      {"kIsSpecialized", call.is_specialized}};
  std::string own(call.definitions);
  for (const auto& [name, value] : constants)
    own += Concat("\nconstexpr int ", name, " = ", value, ";");
  Translator translator(std::move(own), dialect.preamble);

  const std::string list =
      absl::StrJoin(call.arguments, ", ", [](std::string* out, TemplateArgument argument) {
        *out += argument.is_type != 0 ? TypeName(argument.value) : Concat(argument.value);
      });
  const Translator::Function function =
      translator.Instantiate(list.empty() ? call.function : Concat(call.function, "<", list, ">"));
  const Arguments arguments(call);
  const std::string declarations = translator.Translate(arguments.declarations());
  const std::string statement = arguments.CallOf(function, translator);
  if (translator.uses_float64() && !dialect.has_float64) return "";
  // Unrolling pays only where it lets the compiler fold constants.
  return Concat(Heading(dialect),
                call.is_specialized ? "" : "#undef KR_UNROLL\n#define KR_UNROLL\n",
                "#define KR_UNROLL_IN_GROUPS", call.threads > 1 ? " KR_UNROLL\n" : "\n",
                translator.definitions(), EntryPoint(call, dialect), declarations, "\n  ",
                statement, "\n}\n");
}

}  // namespace keyrail::codegen
