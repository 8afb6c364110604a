#include "python_bridge/call/call.h"

#include <algorithm>

namespace keyrail::python {
namespace {

bool IsKeywordOnly(const KrParam& param) { return (param.flags & KR_PARAM_KEYWORD) != 0; }

[[gnu::always_inline]] inline KrValue ConvertOrDefault(Converter& converter, PyObject* object,
                                                       const KrParam& param) {
  if (object != nullptr) return converter.Convert(object, param);
  if ((param.flags & KR_PARAM_DEFAULT) == 0) FailMissingArgument(param.name);
  return param.default_value;
}

// Puts each keyword's value in its place, and returns the value of `out` if it picks the out form.
PyObject* PlaceKeywords(const KrSchema& schema, const CallArguments& call, PyObject** objects) {
  PyObject* out = nullptr;
  for (Py_ssize_t i = 0; i < call.num_keywords(); ++i) {
    const std::string_view keyword = call.keyword(i);
    PyObject* value = call.objects[call.num_positional + i];
    int place = 0;
    while (place < schema.num_args && keyword != schema.args[place].name) ++place;
    if (place < schema.num_args) {
      if (objects[place] != nullptr) FailKeyword(keyword, /*repeated=*/true);
      objects[place] = value;
    } else if (keyword == "out" && schema.out != nullptr) {
      out = value != Py_None ? value : nullptr;
    } else {
      FailKeyword(keyword, /*repeated=*/false);
    }
  }
  return out;
}

}  // namespace

const KrSchema& SchemaOf(const KrOp* op) {
  if (op->schema == nullptr) Fail(KR_ERROR_NOT_IMPLEMENTED, "no plugin defines '", op->name, "'");
  return *op->schema;
}

PyRef ResultsToPython(State& state, KrValue* results, int count) {
  Results owned;
  for (int i = 0; i < count; ++i) owned.Append(Value::Adopt(results[i]));
  if (count <= 1) return count == 0 ? None() : ToPython(state, owned[0]);
  return NewTuple(count, [&](Py_ssize_t i) { return ToPython(state, results[i]); });
}

PyRef CallAsWritten(State& state, const KrOp* op, PyObject* self, const CallArguments& call,
                    Positions positions) {
  const KrSchema& schema = SchemaOf(op);
  const int num_args = schema.num_args;
  const bool spread = positions == Positions::kSpread && call.num_positional > 1;
  const Py_ssize_t first = self != nullptr ? 1 : 0;
  const Py_ssize_t given = first + (spread ? 1 : call.num_positional);
  const bool keywords_bind = positions != Positions::kAll;
  if (given > num_args || (keywords_bind && given > 0 && IsKeywordOnly(schema.args[given - 1]))) {
    const auto* end = schema.args + num_args;
    if (keywords_bind) end = std::find_if(schema.args, end, IsKeywordOnly);
    FailTooManyArguments(end - schema.args - first, call.num_positional);
  }

  // Place 0 is kept for `out`.
  PyObject* objects[KR_MAX_ARGS + 1];
  objects[1] = self;
  for (Py_ssize_t i = first; i < num_args; ++i) {
    objects[i + 1] = i < given ? call.objects[i - first] : nullptr;
  }
  PyObject* out = call.keywords != nullptr ? PlaceKeywords(schema, call, objects + 1) : nullptr;

  Converter converter(state, {objects + 1, objects + 1 + num_args});
  KrValue args[KR_MAX_ARGS + 1];
  for (int i = 0; i < num_args; ++i) {
    args[i + 1] = spread && i == 1
                      ? converter.ConvertItems({call.objects, call.objects + call.num_positional},
                                               schema.args[i])
                      : ConvertOrDefault(converter, objects[i + 1], schema.args[i]);
  }
  converter.CheckHugeIntegers({args + 1, args + 1 + num_args});
  if (out == nullptr) return Dispatch(state, op, args + 1, num_args);
  args[0] = converter.Convert(out, SchemaOf(schema.out).args[0]);
  return Dispatch(state, schema.out, args, num_args + 1);
}

}  // namespace keyrail::python
