#include "plugins/autograd/reads.h"

#include <algorithm>
#include <atomic>

#include "keyrail/sdk/format.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

struct Differentiation;
// A list, which changes under the lock. It spans threads, as a function's work may.
std::atomic<Differentiation*> newest = nullptr;

struct Differentiation {
  static constexpr char kTypeName[] = "differentiation";

  explicit Differentiation(std::vector<Edge> edges) : inputs(std::move(edges)) {
    const Lock lock = LockGraph();
    older = newest.exchange(this);
  }
  Differentiation(const Differentiation&) = delete;
  Differentiation& operator=(const Differentiation&) = delete;
  ~Differentiation() {
    const Lock lock = LockGraph();
    if (newest == this) newest = older;
    for (Differentiation* other = newest; other != nullptr; other = other->older) {
      if (other->older == this) other->older = older;
    }
  }

  std::vector<Edge> inputs;
  Differentiation* older;
  // The sequence numbers of nodes that lead neither to these inputs nor to older ones. Without
  // them, a loop that reads each step of another history would walk all of it each time.
  HashSet<uint64_t> unrelated;
};

}  // namespace

Object BeginDifferentiating(std::vector<Edge> inputs) {
  return MakeObject<Differentiation>(std::move(inputs));
}

bool IsDifferentiated(KrTensor* x) {
  const Edge history = newest != nullptr ? HistoryOf(x) : Edge();
  if (!history) return false;
  HashSet<const Node*> inputs;
  uint64_t oldest = UINT64_MAX;
  const Lock lock = LockGraph();
  Differentiation* const innermost = newest;
  if (innermost == nullptr) return false;
  for (const Differentiation* each = innermost; each != nullptr; each = each->older) {
    for (const Edge& input : each->inputs) {
      inputs.insert(&input.node());
      oldest = std::min(oldest, input.node().sequence);
    }
  }
  HashSet<uint64_t> seen;
  std::vector<const Node*> waiting = {&history.node()};
  while (!waiting.empty()) {
    const Node* node = waiting.back();
    waiting.pop_back();
    if (inputs.contains(node)) return true;
    if (node->sequence < oldest || innermost->unrelated.contains(node->sequence)) continue;
    if (!seen.insert(node->sequence).second) continue;
    for (const Input& input : node->inputs) {
      if (input.edge) waiting.push_back(&input.edge.node());
    }
  }
  for (const uint64_t sequence : seen) innermost->unrelated.insert(sequence);
  return false;
}

void RefuseLossyRead(const KrCall& call, const KrValue* args) {
  if (newest == nullptr) return;
  const bool gives_values =
      call.num_results > 0 && call.op->schema->results[0].type != KR_TYPE_BOOL;
  if (!gives_values && !HasTag(call.op, KR_OP_SHARES_DATA)) return;
  ForEachTensor(ArgsOf(call, args), [](KrTensor* x) {
    if (!IsDifferentiated(x)) return;
    Fail(KR_ERROR_RUNTIME, "kr.grad is differentiating ", FormatValue(kr_tensor(x)),
         ", and no gradient can follow it into a Python number or another library's array; "
         "compute with the tensor, or read x.detach()");
  });
}

}  // namespace keyrail::autograd
