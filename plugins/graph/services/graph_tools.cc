// The services that save, load, transform and compile graphs.
#include <algorithm>

#include "keyrail/sdk/format.h"
#include "plugins/graph/compile/compiled_plan.h"
#include "plugins/graph/file/disk.h"
#include "plugins/graph/file/mapped_sources.h"
#include "plugins/graph/file/reader.h"
#include "plugins/graph/file/writer.h"
#include "plugins/graph/passes/notes.h"
#include "plugins/graph/passes/passes.h"
#include "plugins/graph/passes/weight_layouts.h"
#include "plugins/graph/run/guards.h"
#include "plugins/graph/services/services.h"

namespace keyrail::graph {
namespace {

const Graph& GraphIn(const KrValue& value) { return Unwrap<Graph>(value.as.object); }

// Like kOnGraph, for a service that needs its graph as an object.
template <void (*kService)(KrCall&, const KrValue*, KrValue*)>
void OnCheckedSources(KrCall& call, const KrValue* args, KrValue* results) {
  CheckMappedSources(GraphIn(args[0]));
  Value result;
  kService(call, args, result.Out());
  CheckMappedSources(GraphIn(args[0]));
  results[0] = result.Release();
}

Value AsInFile(const KrValue& graph) {
  if (GraphIn(graph).rewrite.IsEmpty()) return Value::Copy(graph);
  return JoinOriginal(GraphIn(graph), /*is_for_file=*/true);
}

void Save(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  CheckMappedSources(GraphIn(args[0]));
  const Value graph = AsInFile(args[0]);
  const GraphWriter writer(GraphIn(*graph), StringOf(args[2]));
  api->yield();
  AtomicFile file(StringOf(args[1]));
  writer.Write([&](std::string_view bytes) { file.Write(bytes); });
  CheckMappedSources(GraphIn(args[0]));
  file.Commit();
}

void Serialize(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Value graph = AsInFile(args[0]);
  const GraphWriter writer(GraphIn(*graph), StringOf(args[1]));
  const SizeVector shape = {static_cast<KrSize>(writer.file_bytes())};
  Tensor file = NewTensor(api->device_host(), MakeLayout(KR_DTYPE_UINT8, shape));
  char* next = DataOf<char>(file.get());
  writer.Write([&](std::string_view bytes) { next = std::ranges::copy(bytes, next).out; });
  results[0] = kr_tensor(file.Release());
}

// `args` are the device and `captured`.
ReadOptions OptionsIn(const KrValue* args) {
  return {args[0].tag == KR_DEVICE ? args[0].as.device : nullptr, args[1].as.i != 0};
}

void Give(LoadedGraph loaded, KrValue* results) {
  results[0] = kr_object(loaded.graph.Release());
  results[1] = Value::Copy(StringValue(loaded.interface)).Release();
}

void Load(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  api->yield();
  InputFile file(StringOf(args[0]));
  try {
    Give(ReadGraph(file, OptionsIn(args + 1)), results);
  } catch (const Error& error) {
    if (error.code() == KR_ERROR_IO) throw;
    Fail(error.code(), StringOf(args[0]), ": ", error.what());
  }
}

void Deserialize(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* file = args[0].as.tensor;
  if (DTypeOf(file) != KR_DTYPE_UINT8 || !IsHostBlock(file)) {
    Fail(KR_ERROR_TYPE, "expected row-major uint8 data on the host, got ", FormatValue(args[0]));
  }
  std::span<const char> rest(DataOf<char>(file), file->numel);
  const auto read = [&](std::span<char> bytes) {
    std::ranges::copy(rest.first(bytes.size()), bytes.begin());
    rest = rest.subspan(bytes.size());
  };
  Give(ReadGraph(read, rest.size(), OptionsIn(args + 1)), results);
}

void Optimize(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  // Dead nodes go first so that they are not computed, and last since folding leaves some.
  Value graph = RemoveDeadNodes(GraphIn(args[0]));
  graph = MergeRepeatedNodes(GraphIn(*graph));
  // Folding would hide how a causal mask is made.
  if (const Object layers = args[2].as.i != 0 ? RecognizeLayers(GraphIn(*graph)) : nullptr) {
    graph = MergeRepeatedNodes(Unwrap<Graph>(layers.get()));
  }
  const bool freeze = args[1].as.i != 0;
  const Object folded = FoldConstants(GraphIn(*graph), freeze);
  // No run need look at the weights that were promised not to change, and then folded away.
  for (size_t i = 0; freeze && i < GraphIn(*graph).sources.size(); ++i) {
    if (GraphIn(*graph).sources[i].tensor) Unwrap<Graph>(folded.get()).sources[i].watched = {};
  }
  Object optimized = RemoveDeadNodes(Unwrap<Graph>(folded.get()));
  Rewrite& rewrite = Unwrap<Graph>(optimized.get()).rewrite;
  rewrite.may_round |= args[2].as.i != 0;
  const Object& earlier = GraphIn(args[0]).rewrite.original;
  const Object original = earlier ? earlier : Object::Share(args[0].as.object);
  if (!rewrite.changed.empty()) rewrite.original = original;
  for (Source& source : Unwrap<Graph>(optimized.get()).sources) {
    source.is_cacheable = source.kind == Source::Kind::kCaptured && !freeze && args[3].as.i != 0;
  }
  if (freeze && args[2].as.i != 0) {
    Object laid_out = LayOutWeights(Unwrap<Graph>(optimized.get()), Unwrap<Graph>(original.get()));
    if (laid_out) optimized = std::move(laid_out);
  }
  results[0] = kr_object(optimized.Release());
}

void To(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(Relocate(GraphIn(args[0]), args[1].as.device).Release());
}

Value ListParts(const Graph& graph, const KrValue* args) {
  Bindings bindings(graph);
  CheckGuards(graph, bindings, ListArgument(args[0], "inputs"));
  const ExcludeScope no_modes(~uint64_t{0});
  const Plan& plan = PlanOf(graph);
  const auto compiled = plan.compiled.Find(graph, plan.plain, bindings, /*insist=*/true);
  std::vector<const Part*> parts;
  for (size_t i = 0; compiled && i < compiled->schedule.steps.size(); ++i) {
    if (const Part* part = compiled->schedule.steps[i].part) parts.push_back(part);
  }
  return ListOf(parts, [&](const Part* part) {
    std::vector<int32_t> nodes = part->nodes;
    if (compiled->expansion.graph) {
      for (int32_t& index : nodes) index = compiled->expansion.origins[index];
      nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
    }
    return Fields({Text(part->name), Value::Adopt(kr_device(part->device)), ListOf(nodes, Number)});
  });
}

void AllowCompile(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_bool(AllowCompiling(args[0].as.i != 0));
}

void DoNothing(KrCall& /*call*/, const KrValue* /*args*/, KrValue* /*results*/) {}

}  // namespace

void RegisterGraphTools(const Registrar& registrar) {
  registrar.Define("proxy::note(Any what) -> ()",
                   "Does nothing. Traces and graph files use it to record what a rewrite replaced.",
                   KR_OP_CROSS_DEVICE);
  for (const KrRole role : {KR_ROLE_RULE, KR_ROLE_DECOMPOSITION}) {
    registrar.Register(role, kNote.get()->name, nullptr, kKernel<DoNothing>);
  }
  registrar.Service("proxy::save(Object graph, str path, str interface=\"\") -> ()", kKernel<Save>,
                    "Writes a graph file, all or nothing. interface is kept for whoever loads it.");
  registrar.Service(
      "proxy::load(str path, Device? device=None, bool captured=True) -> (Object graph, str "
      "interface)",
      kKernel<Load>,
      "Reads a graph file, and moves the graph to device if one is named. The weights of a large "
      "file are mapped, and checked at the graph's first use. Unless captured, the "
      "captured tensors get no data, so the graph needs no device and can only be inspected.");
  registrar.Service("proxy::serialize(Object graph, str interface=\"\") -> Tensor",
                    kKernel<OnCheckedSources<Serialize>>,
                    "The bytes of a graph file, as uint8 on the host.");
  registrar.Service(
      "proxy::deserialize(Tensor bytes, Device? device=None, bool captured=True) -> (Object graph, "
      "str interface)",
      kKernel<Deserialize>, "Like load, from a file's bytes.");
  registrar.Service(
      "proxy::optimize(Object graph, bool freeze=False, bool recognize=True, bool cacheable=False) "
      "-> Object",
      kKernel<OnCheckedSources<Optimize>>,
      "A graph with no dead or repeated nodes, and with constants folded. With "
      "freeze, captured tensors that it does not change count as constants. With "
      "recognize, layers that are spelled out become one node each, and "
      "compilers may round otherwise. With cacheable, the caller promises not to write to a "
      "captured tensor through its address unless it has pinned the storage, so that a device may "
      "keep a packed copy.");
  registrar.Service("proxy::to(Object graph, Device device) -> Object",
                    kKernel<OnCheckedSources<To>>, "A graph with every tensor on that device.");
  registrar.Service("proxy::parts(Object graph, Any inputs) -> Any", kOnGraph<ListParts>,
                    "[name, device, indices of its nodes] for each part that a run on these inputs "
                    "would leave to a device's compiler, in order. It compiles, and runs nothing.");
  registrar.Service("proxy::allow_compile(bool allowed) -> bool", kKernel<AllowCompile>,
                    "Whether this thread's runs use compiled parts. Gives the earlier setting.");
}

}  // namespace keyrail::graph
