#include "core/dispatch/schema.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"

namespace keyrail::core {
namespace {

template <typename... Tags>
constexpr uint32_t Bits(Tags... tags) {
  return ((1U << tags) | ...);
}

constexpr uint32_t kNumbers =
    Bits(KR_BOOL, KR_INT, KR_UINT, KR_FLOAT, KR_COMPLEX, KR_SYM_INT, KR_SYM_BOOL, KR_SYM_FLOAT);
constexpr uint32_t kEverything =
    kNumbers | Bits(KR_NONE, KR_DTYPE, KR_DEVICE, KR_OP, KR_ELLIPSIS) |
    Bits(KR_TENSOR, KR_STORAGE, KR_OBJECT, KR_LIST, KR_SLICE, KR_STRING);

// Indexed by KrType.
constexpr struct {
  std::string_view word;
  uint32_t tags;
} kTypes[] = {
    {"", 0},
    {"Tensor", Bits(KR_TENSOR)},
    {"Operand", Bits(KR_TENSOR) | kNumbers},
    {"Scalar", kNumbers},
    {"SymInt", Bits(KR_INT, KR_SYM_INT)},
    {"int", Bits(KR_INT)},
    {"float", Bits(KR_FLOAT)},
    {"bool", Bits(KR_BOOL)},
    {"str", Bits(KR_STRING)},
    {"DType", Bits(KR_DTYPE)},
    {"Device", Bits(KR_DEVICE)},
    {"Index", Bits(KR_INT, KR_SYM_INT, KR_SLICE, KR_ELLIPSIS, KR_NONE)},
    {"Op", Bits(KR_OP)},
    {"Object", Bits(KR_OBJECT)},
    {"Any", kEverything},
};

uint32_t AcceptedTags(const ParamSpec& param) {
  return ((param.flags & KR_PARAM_LIST) != 0 ? Bits(KR_LIST) : kTypes[param.type].tags) |
         ((param.flags & KR_PARAM_OPTIONAL) != 0 ? Bits(KR_NONE) : 0);
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  SchemaSpec Parse() {
    spec_.name = Word("the operator's name");
    if (Accept("::")) spec_.name += "::" + Word("the operator's name");
    Expect("(");
    ParseList([&] { ParseArgument(); }, ")");
    Expect("->");
    if (Accept("(")) {
      ParseList([&] { ParseResult(); }, ")");
    } else {
      ParseResult();
    }
    if (Mark() != text_.size()) Reject("expected the end");
    return std::move(spec_);
  }

 private:
  template <typename... Parts>
  [[noreturn]] void Reject(const Parts&... parts) const {
    Fail(KR_ERROR_VALUE, "bad schema '", text_, "': at position ", mark_, ": ", parts...);
  }

  // Skips spaces, and notes the position for errors.
  size_t Mark() {
    while (at_ < text_.size() && absl::ascii_isspace(text_[at_])) ++at_;
    return mark_ = at_;
  }

  bool Accept(std::string_view token) {
    const bool found = text_.substr(Mark()).starts_with(token);
    if (found) at_ += token.size();
    return found;
  }

  void Expect(std::string_view token) {
    if (!Accept(token)) Reject("expected '", token, "'");
  }

  bool AtWord() {
    return Mark() < text_.size() && (absl::ascii_isalpha(text_[at_]) || text_[at_] == '_');
  }

  std::string Word(const char* what) {
    if (!AtWord()) Reject("expected ", what);
    while (at_ < text_.size() && (absl::ascii_isalnum(text_[at_]) || text_[at_] == '_')) ++at_;
    return std::string(text_.substr(mark_, at_ - mark_));
  }

  template <typename ParseItem>
  void ParseList(ParseItem parse_item, std::string_view closer) {
    if (Accept(closer)) return;
    parse_item();
    while (Accept(",")) parse_item();
    Expect(closer);
  }

  ParamSpec ParseType() {
    ParamSpec param;
    const std::string word = Word("a type");
    const auto* found = std::ranges::find_if(kTypes, [&](auto& type) { return type.word == word; });
    if (found == std::end(kTypes)) Reject("'", word, "' is not a type");
    param.type = static_cast<KrType>(found - kTypes);
    if (param.type == KR_TYPE_TENSOR && Accept("(")) {
      const std::string letter = Word("an alias letter");
      if (letter.size() != 1) Reject("an alias is one letter");
      param.alias = letter[0];
      if (Accept("!")) param.flags |= KR_PARAM_MUTATED;
      Expect(")");
    }
    if (Accept("[]")) param.flags |= KR_PARAM_LIST;
    if (Accept("?")) param.flags |= KR_PARAM_OPTIONAL;
    return param;
  }

  Value ParseNumber(bool as_float) {
    const char* begin = text_.data() + Mark();
    const char* end = text_.data() + text_.size();
    double real = 0;
    int64_t whole = 0;
    const auto as_real = std::from_chars(begin, end, real);
    if (as_real.ec != std::errc()) Reject("expected a default value");
    const auto as_whole = std::from_chars(begin, end, whole);
    at_ += as_real.ptr - begin;
    const bool is_whole = as_whole.ec == std::errc() && as_whole.ptr == as_real.ptr;
    return Value::Adopt(is_whole && !as_float ? kr_int(whole) : kr_float(real));
  }

  Value ParseAtom(KrType type) {
    if (Accept("None")) return {};
    if (Accept("True")) return Value::Adopt(kr_bool(1));
    if (Accept("False")) return Value::Adopt(kr_bool(0));
    if (!Accept("\"") && !Accept("'")) return ParseNumber(type == KR_TYPE_FLOAT);
    const size_t end = text_.find(text_[at_ - 1], at_);
    if (end == std::string_view::npos) Reject("the string does not end");
    const std::string_view content = text_.substr(at_, end - at_);
    at_ = end + 1;
    return Value::Copy(StringValue(content));
  }

  void ParseDefault(ParamSpec& param) {
    const size_t begin = Mark();
    bool fits = true;
    if (Accept("[")) {
      std::vector<Value> items;
      ParseList([&] { items.push_back(ParseAtom(param.type)); }, "]");
      for (const Value& item : items) fits &= (kTypes[param.type].tags & Bits(item->tag)) != 0;
      param.default_value = Value::List(items.size(), [&](size_t i) { return items[i]; });
    } else {
      param.default_value = ParseAtom(param.type);
    }
    param.flags |= KR_PARAM_DEFAULT;
    param.default_text = text_.substr(begin, at_ - begin);
    mark_ = begin;
    if (!fits || (AcceptedTags(param) & Bits(param.default_value->tag)) == 0) {
      Reject(param.default_text, " does not have the type ", PrintType(param.type, param.flags));
    }
  }

  void ParseArgument() {
    if (!keyword_only_ && Accept("*")) {
      keyword_only_ = true;
      Expect(",");
    }
    ParamSpec param = ParseType();
    param.name = Word("the argument's name");
    for (const ParamSpec& other : spec_.args) {
      if (other.name == param.name) Reject("there are two arguments '", param.name, "'");
      if (param.alias != 0 && other.alias == param.alias) Reject("two arguments have one alias");
    }
    if (spec_.args.size() == KR_MAX_ARGS - 1) Reject("too many arguments");
    if (keyword_only_) param.flags |= KR_PARAM_KEYWORD;
    if (Accept("=")) {
      ParseDefault(param);
    } else if (!keyword_only_ && !spec_.args.empty() &&
               (spec_.args.back().flags & KR_PARAM_DEFAULT) != 0) {
      Reject("'", param.name, "' needs a default, like the argument before it");
    }
    spec_.args.push_back(std::move(param));
  }

  void ParseResult() {
    const size_t begin = Mark();
    ParamSpec param = ParseType();
    if (AtWord()) param.name = Word("the result's name");
    mark_ = begin;
    const auto source = std::ranges::find(spec_.args, param.alias, &ParamSpec::alias);
    if (param.alias != 0 &&
        (source == spec_.args.end() || source->is_mutated() != param.is_mutated())) {
      Reject("no argument is a ", PrintType(param.type, param.flags, param.alias));
    }
    if (spec_.results.size() == KR_MAX_RESULTS) Reject("too many results");
    spec_.results.push_back(std::move(param));
  }

  const std::string_view text_;
  size_t at_ = 0;
  size_t mark_ = 0;
  bool keyword_only_ = false;
  SchemaSpec spec_;
};

std::string PrintParams(const std::vector<ParamSpec>& params) {
  std::string text;
  bool keyword_only = false;
  for (const ParamSpec& param : params) {
    if (!text.empty()) text += ", ";
    if ((param.flags & KR_PARAM_KEYWORD) != 0 && !std::exchange(keyword_only, true)) text += "*, ";
    text += PrintType(param.type, param.flags, param.alias);
    if (!param.name.empty()) text += " " + param.name;
    if ((param.flags & KR_PARAM_DEFAULT) != 0) text += "=" + param.default_text;
  }
  return text;
}

KrParam ToParam(const ParamSpec& param, int alias) {
  return {param.name.c_str(),      param.type, param.flags, AcceptedTags(param),
          kTypes[param.type].tags, alias,      0,           *param.default_value};
}

}  // namespace

SchemaSpec ParseSchema(std::string_view text) { return Parser(text).Parse(); }

std::string PrintType(KrType type, uint32_t flags, char alias) {
  std::string text(kTypes[type].word);
  if (alias != 0) text += std::string("(") + alias + ((flags & KR_PARAM_MUTATED) != 0 ? "!)" : ")");
  if ((flags & KR_PARAM_LIST) != 0) text += "[]";
  if ((flags & KR_PARAM_OPTIONAL) != 0) text += "?";
  return text;
}

std::string PrintSchema(const SchemaSpec& spec) {
  const std::string results = PrintParams(spec.results);
  return Concat(spec.name, "(", PrintParams(spec.args), ") -> ",
                spec.results.size() == 1 ? results : "(" + results + ")");
}

Schema::Schema(SchemaSpec parsed, uint64_t given_tags)
    : KrSchema(), spec(std::move(parsed)), printed(PrintSchema(spec)) {
  text = printed.c_str();
  doc = "";
  tags = given_tags & ~uint64_t{KR_OP_VIEW | KR_OP_MUTATES};
  num_args = static_cast<int32_t>(spec.args.size());
  num_results = static_cast<int32_t>(spec.results.size());
  if (num_results > KR_MAX_RESULTS) Fail(KR_ERROR_VALUE, printed, " has too many results");
  for (int i = 0; i < num_args; ++i) {
    const ParamSpec& arg = spec.args[i];
    params.push_back(ToParam(arg, -1));
    if (arg.is_mutated()) mutated_args |= 1U << i;
    if (arg.type == KR_TYPE_DEVICE && (tags & KR_OP_DEVICE_ARGUMENT) != 0) device_arg = i;
  }
  if (mutated_args != 0) tags |= KR_OP_MUTATES;
  for (const ParamSpec& result : spec.results) {
    const auto source = std::ranges::find(spec.args, result.alias, &ParamSpec::alias);
    params.push_back(
        ToParam(result, result.alias != 0 ? static_cast<int>(source - spec.args.begin()) : -1));
    if (result.alias != 0 && !result.is_mutated()) tags |= KR_OP_VIEW;
  }
  if ((tags & KR_OP_VIEW) != 0 &&
      (mutated_args != 0 || std::ranges::count(spec.results, 0, &ParamSpec::alias) > 0)) {
    Fail(KR_ERROR_VALUE, printed,
         " returns a view, so it may neither write nor return anything else");
  }
  args = params.data();
  results = params.data() + num_args;
  returns_one_tensor =
      num_results == 1 && results[0].type == KR_TYPE_TENSOR && results[0].tags == Bits(KR_TENSOR);
}

}  // namespace keyrail::core
