#include "conformance/tests/compiler.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "conformance/tests/queues.h"

namespace keyrail::flawed {
namespace {

using Extents = std::vector<int64_t>;

struct View {
  float* data;
  Extents shape;
  Extents strides;

  // Of each element, when it is broadcast to `larger`.
  std::vector<float*> Addresses(const Extents& larger) const {
    std::vector<float*> all = {data};
    for (size_t back = 1; back <= larger.size(); ++back) {
      const bool moves = back <= shape.size() && shape[shape.size() - back] > 1;
      const size_t inner = all.size();
      for (size_t i = 0; i < inner * (larger[larger.size() - back] - 1); ++i) {
        all.push_back(all[i] + (moves ? strides[shape.size() - back] : 0));
      }
    }
    return all;
  }
};

View RowMajor(float* data, const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) strides[i - 1] = strides[i] * shape[i];
  return {data, shape, strides};
}

struct Instruction {
  char sign;
  bool writes;
  KrValue operands[2];
  int32_t result;
  Extents shape;
};

struct Code {
  std::vector<Instruction> instructions;
  std::map<int32_t, bool> ports;  // Its inputs and results, with whether each is a weight.
  bool may_round = false;
  std::map<int32_t, std::vector<float>> packed;
};

float Apply(const Code& code, char sign, float a, float b) {
  if (sign == '-') return Has("swaps_operands") ? b - a : a - b;
  if (sign == '/') return a / b;
  if (sign == '*') return a * b * (code.may_round && Has("rounds_coarsely") ? 1.002F : 1.0F);
  return code.may_round || Has("rounds_unasked") ? std::nextafter(a + b, 0.0F) : a + b;
}

void Execute(Code& code, const std::map<int32_t, View>& ports) {
  std::map<int32_t, std::vector<float>> made;
  std::map<int32_t, View> views = ports;
  for (auto& [number, view] : views) {
    if (code.ports[number] && Has("stale_weight")) {
      std::vector<float>& copy = code.packed[number];
      const std::vector<float*> addresses = view.Addresses(view.shape);
      for (size_t i = copy.size(); i < addresses.size(); ++i) copy.push_back(*addresses[i]);
      view = RowMajor(copy.data(), view.shape);
    }
    // With other strides the walk would leave the storage, and the flaw would become a crash.
    if (Has("part_ignores_strides") &&
        std::ranges::all_of(view.strides, [](auto s) { return s > 0; })) {
      view = RowMajor(view.data, view.shape);
    }
  }
  const auto store = [&](const Instruction& at) {
    const auto port = ports.find(at.writes ? at.operands[0].as.i : at.result);
    if (port == ports.end()) return;
    const std::vector<float*> addresses = port->second.Addresses(at.shape);
    for (size_t i = 0; i < addresses.size(); ++i) *addresses[i] = made[at.result][i];
    if (Has("part_overrun") && !at.writes) port->second.data[addresses.size()] = 0;
  };
  for (const Instruction& at : code.instructions) {
    float numbers[2] = {};
    std::vector<float*> operands[2];
    for (int k = 0; k < 2; ++k) {
      const KrValue& term = at.operands[k];
      numbers[k] = static_cast<float>(term.tag == KR_FLOAT ? term.as.f : term.as.i);
      const View view = term.tag == KR_GRAPH_VALUE ? views.at(term.as.i) : View{&numbers[k]};
      operands[k] = view.Addresses(at.shape);
    }
    std::vector<float>& result = made[at.result];
    for (size_t i = 0; i < operands[0].size(); ++i) {
      result.push_back(Apply(code, at.sign, *operands[0][i], *operands[1][i]));
      if (at.writes && Has("ignores_overlap")) *operands[0][i] = result.back();
    }
    views[at.result] = RowMajor(result.data(), at.shape);
    // A result may lie on an input, which a later instruction has yet to read.
    if (Has("stores_early")) store(at);
  }
  std::ranges::for_each(code.instructions, store);
}

KrError* RunCode(const KrPartCall* call) {
  if (Has("part_crash")) std::raise(SIGSEGV);
  return Protect([&] {
    const auto& code = *static_cast<std::shared_ptr<Code>*>(call->data);
    std::map<int32_t, View> ports;
    for (const auto& [number, is_weight] : code->ports) {
      const KrTensor* x = call->tensors[number];
      ports[number] = {DataOf<float>(x),
                       {x->dl.shape, x->dl.shape + x->dl.ndim},
                       {x->dl.strides, x->dl.strides + x->dl.ndim}};
    }
    Enqueue(call->stream, [code, ports] { Execute(*code, ports); });
  });
}

KrGraphValue ValueOf(KrCompilation* graph, int64_t number) {
  KrGraphValue value = {.size = sizeof(value)};
  Check(graph->value(graph, static_cast<int32_t>(number), &value));
  return value;
}

std::optional<Instruction> Translate(KrCompilation* graph, int32_t index) {
  static const std::map<std::string_view, char> signs = {
      {"add", '+'}, {"subtract", '-'}, {"subtract_", '-'}, {"multiply", '*'}, {"divide", '/'}};
  KrGraphNode node = {.size = sizeof(node)};
  Check(graph->node(graph, index, &node));
  const auto sign = signs.find(node.op->name);
  if (node.args == nullptr || sign == signs.end()) return std::nullopt;
  for (const KrValue& term : {node.args[0], node.args[1]}) {
    if (term.tag == KR_GRAPH_VALUE && ValueOf(graph, term.as.i).layout.dtype != KR_DTYPE_FLOAT32) {
      return std::nullopt;
    }
  }
  const KrLayout layout = ValueOf(graph, node.results[0].as.i).layout;
  return Instruction{sign->second,
                     HasTag(node.op, KR_OP_MUTATES),
                     {node.args[0], node.args[1]},
                     static_cast<int32_t>(node.results[0].as.i),
                     {layout.shape, layout.shape + layout.ndim}};
}

void TakeCode(KrCompilation* graph, const std::vector<int32_t>& nodes) {
  if (nodes.empty()) return;
  const auto code = std::make_shared<Code>();
  code->may_round = (graph->flags & KR_COMPILE_MAY_ROUND) != 0;
  for (const int32_t index : nodes) {
    const Instruction& at = code->instructions.emplace_back(*Translate(graph, index));
    for (const KrValue& term : at.operands) {
      if (term.tag != KR_GRAPH_VALUE) continue;
      const KrGraphValue value = ValueOf(graph, term.as.i);
      if (value.producer < nodes[0]) code->ports[term.as.i] = (value.flags & KR_VALUE_WEIGHT) != 0;
    }
    if (!at.writes && ValueOf(graph, at.result).last_use > nodes.back()) {
      code->ports[at.result] = false;
    }
  }
  const KrPartDef part = {
      .size = sizeof(part),
      .name = "arithmetic",
      .nodes = nodes.data(),
      .num_nodes = static_cast<int32_t>(nodes.size()),
      .flags = KR_PART_IN_PLACE,
      .run = RunCode,
      .data = new std::shared_ptr<Code>(code),
      .destroy = [](void* data) { delete static_cast<std::shared_ptr<Code>*>(data); }};
  Check(graph->take(graph, &part));
}

}  // namespace

// Neighbouring nodes make one part, and a write makes one by itself.
KrError* Compile(const KrDevice*, KrCompilation* graph) {
  if (Has("compiler_crash")) std::raise(SIGSEGV);
  if (Has("compiler_hang")) pause();
  return Protect([&] {
    if (Has("compiler_error")) Fail(KR_ERROR_RUNTIME, "out of registers");
    if (Has("compiler_declines")) Fail(KR_ERROR_DECLINED, "not today");
    std::vector<int32_t> nodes;
    for (int32_t index = 0; index < graph->num_nodes; ++index) {
      const std::optional<Instruction> instruction = Translate(graph, index);
      if (!instruction || instruction->writes) TakeCode(graph, std::exchange(nodes, {}));
      if (instruction) instruction->writes ? TakeCode(graph, {index}) : nodes.push_back(index);
    }
    TakeCode(graph, nodes);
  });
}

}  // namespace keyrail::flawed
