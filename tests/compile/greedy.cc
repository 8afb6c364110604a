// The device "greedy", whose compiler takes every run of offered nodes, or what a test tells it to.
// A part calls the operators on tensors of its own, and hands back only what the header promises
// that the host needs. The device has streams, whose events are done only once somebody waits.
// It can keep values between its parts in a form of its own, which nothing else could read.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "keyrail/compile.h"
#include "keyrail/sdk/plugin.h"

namespace keyrail {
namespace {

std::atomic<int64_t> compilations, runs, live_parts, kept_values, restores;
std::atomic<void*> last_stream;
// Tests set these while nothing runs.
std::vector<std::vector<int32_t>> script;
KrErrorCode compile_error = 0;
KrErrorCode run_error = 0;
int64_t longest_part = 0;      // In nodes, if it is positive.
int64_t declining_period = 0;  // If it is positive, every so many runs of a part decline.
bool keeps_all = false;        // All that the host allows.
std::vector<int32_t> scripted_kept;
std::mutex weights_mutex;
std::vector<int32_t> weights;  // The values of the last graph that had the flag.

// Each tensor becomes a list of its number and a null operator, which the host can copy.
Value Keep(const KrValue& term) {
  if (term.tag == KR_GRAPH_VALUE) return Value::Copy(Borrow({kr_int(term.as.i), kr_op(nullptr)}));
  if (term.tag != KR_LIST) return Value::Copy(term);
  return Value::List(term.count, [&](size_t i) { return Keep(term.as.items[i]); });
}

bool IsTensor(const KrValue& kept) {
  return kept.tag == KR_LIST && kept.count == 2 && kept.as.items[1].tag == KR_OP;
}

KrGraphValue ValueAt(KrCompilation* graph, int64_t number) {
  KrGraphValue value = {.size = sizeof(value)};
  Check(graph->value(graph, static_cast<int32_t>(number), &value));
  return value;
}

template <typename Visit>
void ForEachValue(const KrValue& term, const Visit& visit) {
  if (term.tag == KR_GRAPH_VALUE) visit(static_cast<int32_t>(term.as.i));
  for (const KrValue& item : ItemsOf(term)) ForEachValue(item, visit);
}

// The device's own form of a value is its bytes backwards, after this many others.
constexpr int64_t kPadding = 24;

int64_t FormBytes(const KrGraphValue& base) {
  return NewTensor(base.device, base.layout, KR_STORAGE_NO_DATA)->storage->nbytes + kPadding;
}

std::byte* FirstByte(const KrTensor* tensor) {
  return static_cast<std::byte*>(tensor->storage->data) + tensor->layout.offset * tensor->itemsize;
}

KrError* Restore(void* /*data*/, const KrTensor* kept, KrTensor* plain, void* /*stream*/) {
  ++restores;
  const std::byte* bytes = FirstByte(kept) + kPadding;
  std::reverse_copy(bytes, bytes + plain->storage->nbytes, FirstByte(plain));
  return nullptr;
}

class Part {
 public:
  Part(KrCompilation* graph, const std::vector<int32_t>& indices, const std::set<int32_t>& kept) {
    const auto note_form = [&](int32_t number) {
      const KrGraphValue value = ValueAt(graph, number);
      if (!kept.contains(value.base)) return;
      forms_.emplace(value.base,
                     Form{number, value.layout.offset, FormBytes(ValueAt(graph, value.base)),
                          std::ranges::count(indices, value.producer) == 0});
    };
    for (const int32_t index : indices) {
      KrGraphNode node = {.size = sizeof(node)};
      if (index < 0 || index >= graph->num_nodes) continue;  // For `take` to refuse.
      Check(graph->node(graph, index, &node));
      if (node.args == nullptr) continue;
      const KrSchema& schema = *node.op->schema;
      calls_.push_back({node.op, Keep(kr_list(node.args, schema.num_args)),
                        Keep(kr_list(node.results, schema.num_results))});
      ForEachValue(kr_list(node.args, schema.num_args), [&](int32_t number) {
        const KrGraphValue value = ValueAt(graph, number);
        const bool is_empty =
            std::count(value.layout.shape, value.layout.shape + value.layout.ndim, 0) > 0;
        if (!is_empty && std::ranges::count(indices, value.producer) == 0) note_form(number);
      });
    }
    for (int32_t number = 0; number < graph->num_values; ++number) {
      const KrGraphValue value = ValueAt(graph, number);
      if (std::ranges::count(indices, value.producer) > 0 && value.base == number &&
          value.last_use > indices.back()) {
        results_.push_back(number);
        note_form(number);
      }
    }
    ++live_parts;
  }
  ~Part() { --live_parts; }

  void Run(const KrPartCall& call) const {
    const int64_t count = ++runs;
    last_stream = call.stream;
    if (run_error != 0) Fail(run_error, "greedy was told to fail");
    if (declining_period > 0 && count % declining_period == 0) Fail(KR_ERROR_DECLINED, "not now");
    for (const auto& [base, form] : forms_) {
      if (form.is_input) form.Flip(call);
    }
    std::map<int64_t, Tensor> made;
    // A real part's writes pass the dispatcher by, so they are not counted.
    std::map<KrStorage*, uint64_t> versions;
    const auto outside = [&](int64_t number) {
      KrTensor* tensor = call.tensors[number];
      versions.emplace(tensor->storage, tensor->storage->version);
      return Tensor::Share(tensor);
    };
    const auto bind = [&](const auto& self, const KrValue& kept) -> Value {
      if (IsTensor(kept)) {
        const int64_t number = kept.as.items[0].as.i;
        return made.contains(number) ? made[number] : outside(number);
      }
      if (kept.tag != KR_LIST) return Value::Copy(kept);
      return Value::List(kept.count, [&](size_t i) { return self(self, kept.as.items[i]); });
    };
    for (const auto& [op, kept_args, kept_results] : calls_) {
      Arguments args;
      for (const KrValue& kept : ItemsOf(*kept_args)) args.Append(bind(bind, kept));
      Results results(op->schema->num_results);
      Check(api->call(op, args.data(), args.size(), results.data()));
      for (int i = 0; i < results.size(); ++i) Store(kept_results->as.items[i], results[i], made);
    }
    for (const int32_t number : results_) "copy_"_op(outside(number), made.at(number));
    for (const auto& [storage, version] : versions) storage->version = version;
    for (const auto& [base, form] : forms_) form.Flip(call);
  }

 private:
  // A kept value, as the part reaches it: by way of the value `port`, which may be a view.
  struct Form {
    // From the device's form to the plain one, or back.
    void Flip(const KrPartCall& call) const {
      const KrTensor* tensor = call.tensors[port];
      std::byte* first = FirstByte(tensor) - offset * tensor->itemsize;
      std::reverse(first, first + nbytes);
    }

    int32_t port;
    int64_t offset;
    int64_t nbytes;
    bool is_input;
  };

  struct Call {
    const KrOp* op;
    Value args;
    Value results;
  };

  static void Store(const KrValue& kept, const KrValue& result, std::map<int64_t, Tensor>& made) {
    if (IsTensor(kept)) {
      made[kept.as.items[0].as.i] = Tensor::Share(result.as.tensor);
      return;
    }
    for (size_t i = 0; i < ItemsOf(kept).size(); ++i) {
      Store(kept.as.items[i], result.as.items[i], made);
    }
  }

  std::vector<Call> calls_;
  std::vector<int32_t> results_;
  std::map<int32_t, Form> forms_;  // By base.
};

std::vector<std::vector<int32_t>> OfferedRuns(KrCompilation* graph) {
  std::vector<std::vector<int32_t>> found;
  for (int32_t index = 0; index < graph->num_nodes; ++index) {
    KrGraphNode node = {.size = sizeof(node)};
    Check(graph->node(graph, index, &node));
    if ((node.flags & KR_NODE_OFFERED) == 0) continue;
    if (found.empty() || found.back().back() != index - 1 ||
        std::ssize(found.back()) == longest_part)
      found.emplace_back();
    found.back().push_back(index);
  }
  return found;
}

// It cannot see what a node uses that is not offered, so it keeps only values that none outlasts.
std::set<int32_t> FindKeepable(KrCompilation* graph) {
  std::set<int32_t> found;
  for (int32_t number = 0; number < graph->num_values; ++number) {
    const KrGraphValue value = ValueAt(graph, number);
    bool suits = value.base == number && value.producer >= 0 && value.last_use < graph->num_nodes;
    for (int32_t index = value.producer; suits && index <= value.last_use; ++index) {
      KrGraphNode node = {.size = sizeof(node)};
      Check(graph->node(graph, index, &node));
      suits = (node.flags & KR_NODE_OFFERED) != 0;
    }
    if (suits) found.insert(number);
  }
  return found;
}

void KeepInOwnForm(KrCompilation* graph, int32_t number) {
  const KrKeptDef def = {.size = sizeof(def),
                         .value = number,
                         .nbytes = static_cast<uint64_t>(FormBytes(ValueAt(graph, number))),
                         .restore = Restore};
  Check(graph->keep(graph, &def));
  ++kept_values;
}

void NoteWeights(KrCompilation* graph) {
  const std::lock_guard lock(weights_mutex);
  weights.clear();
  for (int32_t number = 0; number < graph->num_values; ++number) {
    if ((ValueAt(graph, number).flags & KR_VALUE_WEIGHT) != 0) weights.push_back(number);
  }
}

void Weights(KrCall& /*call*/, const KrValue* /*args*/, KrValue* results) {
  const std::lock_guard lock(weights_mutex);
  const auto number = [](size_t i) { return Value::Adopt(kr_int(weights[i])); };
  results[0] = Value::List(weights.size(), number).Release();
}

KrError* Compile(const KrDevice* /*device*/, KrCompilation* graph) {
  return Protect([&] {
    ++compilations;
    NoteWeights(graph);
    const std::set<int32_t> kept =
        keeps_all ? FindKeepable(graph) : std::set(scripted_kept.begin(), scripted_kept.end());
    for (const int32_t number : kept) KeepInOwnForm(graph, number);
    for (const std::vector<int32_t>& nodes : script.empty() ? OfferedRuns(graph) : script) {
      const KrPartDef part = {
          .size = sizeof(part),
          .nodes = nodes.data(),
          .num_nodes = static_cast<int32_t>(nodes.size()),
          .flags = KR_PART_IN_PLACE,
          .run =
              [](const KrPartCall* call) {
                return Protect([&] { static_cast<const Part*>(call->data)->Run(*call); });
              },
          .data = new Part(graph, nodes, kept),
          .destroy = [](void* data) { delete static_cast<Part*>(data); }};
      Check(graph->take(graph, &part));
    }
    if (compile_error != 0) Fail(compile_error, "greedy was told to fail");
  });
}

void Configure(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  script.clear();
  for (const KrValue& nodes : ItemsOf(args[0])) {
    script.emplace_back();
    for (const KrValue& index : ItemsOf(nodes)) script.back().push_back(index.as.i);
  }
  compile_error = static_cast<KrErrorCode>(args[1].as.i);
  run_error = static_cast<KrErrorCode>(args[2].as.i);
  longest_part = args[3].as.i;
  declining_period = args[4].as.i;
  keeps_all = args[5].tag == KR_BOOL;
  scripted_kept.clear();
  for (const KrValue& number : ItemsOf(args[5])) scripted_kept.push_back(number.as.i);
}

void Version(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_uint(args[0].as.tensor->storage->version);
}

KrError* Stats(const KrDevice* /*device*/, KrValue* pairs) {
  const auto pair = [](const char* name, int64_t count) {
    return Value::Copy(Borrow({StringValue(name), kr_int(count)}));
  };
  return Protect([&] {
    *pairs = Value::Copy(Borrow({*pair("compilations", compilations), *pair("runs", runs),
                                 *pair("live_parts", live_parts), *pair("kept_values", kept_values),
                                 *pair("restores", restores),
                                 *pair("stream", reinterpret_cast<intptr_t>(last_stream.load()))}))
                 .Release();
  });
}

std::atomic<uintptr_t> events_recorded, events_done;

void Register(const Registrar& registrar) {
  registrar.Device({
      .name = "greedy",
      .allocate = [](const KrDevice*, uint64_t nbytes, void** handle) -> KrError* {
        return Protect([&] { *handle = new std::byte[nbytes]; });
      },
      .free = [](const KrDevice*, void* handle,
                 uint64_t) { delete[] static_cast<std::byte*>(handle); },
      .copy = [](const KrLocation* to, const KrLocation* from, uint64_t nbytes, void*) -> KrError* {
        std::memcpy(static_cast<std::byte*>(to->handle) + to->offset,
                    static_cast<std::byte*>(from->handle) + from->offset, nbytes);
        return nullptr;
      },
      .stream_create = [](const KrDevice*, void** stream) -> KrError* {
        static std::atomic<uintptr_t> count;
        *stream = reinterpret_cast<void*>(++count);
        return nullptr;
      },
      .stream_destroy = [](const KrDevice*, void*) {},
      .stream_wait = [](const KrDevice*, void*, void*) -> KrError* { return nullptr; },
      .event_record = [](const KrDevice*, void*, void** event) -> KrError* {
        *event = reinterpret_cast<void*>(++events_recorded);
        return nullptr;
      },
      .event_done = [](const KrDevice*, void* event) -> int32_t {
        return reinterpret_cast<uintptr_t>(event) <= events_done;
      },
      .event_synchronize = [](const KrDevice*, void*) -> KrError* {
        events_done = events_recorded.load();
        return nullptr;
      },
      .event_destroy = [](const KrDevice*, void*) {},
      .stats = Stats,
      .compile = Compile,
  });
  registrar.Service(
      "greedy::configure(Any parts=None, int compile_error=0, int run_error=0, int longest_part=0, "
      "int declining_period=0, Any kept=None) -> ()",
      kKernel<Configure>,
      "Sets the nodes to take, the errors to give, and the values to keep (True for all).");
  registrar.Service("greedy::weights() -> int[]", kKernel<Weights>,
                    "The numbers of the weights in the graph that it last compiled.");
  registrar.Service("greedy::version(Tensor x) -> int", kKernel<Version>,
                    "The count of writes to a tensor's storage.");
}

}  // namespace
}  // namespace keyrail

KEYRAIL_PLUGIN("greedy", registrar) { keyrail::Register(registrar); }
