// What the services on graphs and traces have in common.
#pragma once

#include <initializer_list>
#include <string>
#include <type_traits>

#include "keyrail/sdk/plugin.h"
#include "plugins/graph/file/mapped_sources.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

// A kernel from a function of the object in the first argument and the arguments after it.
template <typename Self, Value (*Function)(Self&, const KrValue*)>
void Method(KrCall& call, const KrValue* args, KrValue* results) {
  Value result = Function(Unwrap<std::remove_const_t<Self>>(args[0].as.object), args + 1);
  if (call.num_results > 0) results[0] = result.Release();
}

template <Value (*Function)(const Graph&, const KrValue*)>
Value WithCheckedSources(const Graph& graph, const KrValue* args) {
  CheckMappedSources(graph);
  Value result = Function(graph, args);
  CheckMappedSources(graph);
  return result;
}
template <Value (*Function)(const Graph&, const KrValue*)>
inline constexpr KrKernel kOnGraph = kKernel<Method<const Graph, WithCheckedSources<Function>>>;

inline Value Number(int64_t number) { return Value::Adopt(kr_int(number)); }
inline Value Text(const std::string& text) { return Value::Copy(StringValue(text)); }
inline Value Fields(std::initializer_list<Value> fields) {
  return Value::List(fields.size(), [&](size_t i) { return fields.begin()[i]; });
}
template <typename Items, typename Make>
Value ListOf(const Items& items, Make&& make) {
  return Value::List(items.size(), [&](size_t i) { return make(items[i]); });
}

// An argument of type Any that has to be a list.
inline std::span<const KrValue> ListArgument(const KrValue& list, const char* name) {
  if (list.tag != KR_LIST) Fail(KR_ERROR_TYPE, "the ", name, " have to be a list");
  return ItemsOf(list);
}

template <typename Items>
const auto& At(const Items& items, int64_t index, const char* what) {
  if (index < 0 || index >= std::ssize(items)) {
    Fail(KR_ERROR_INDEX, "there is no ", what, " ", index, " among ", items.size());
  }
  return items[index];
}

// An object whose payload is a KrGraphView.
Object NewGraphView(KrObject* graph);

void RegisterRunning(const Registrar& registrar);
void RegisterGraphTools(const Registrar& registrar);
void RegisterInspection(const Registrar& registrar);

}  // namespace keyrail::graph
