#include "tests/hardening/workloads.h"

#include <atomic>
#include <cstdio>
#include <optional>
#include <stdexcept>

#include "keyrail/sdk/plugin.h"

namespace keyrail::test {
namespace {

void RequireThat(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

const KrDevice* Mtia() { return GetDevice("mtia"); }
Tensor Row(const Tensor& x, int64_t index) { return "slice"_op(x, Borrow({kr_int(index)})); }

void MakeWait(KrStream* waiter, KrStream* awaited) {
  Ref<KrEvent> event;
  Check(api->event_record(awaited, event.Out()));
  Check(api->stream_wait(waiter, event.get()));
}

void Operators(int /*lane*/) {
  const Tensor x = Example();
  RequireSum(Model(x), kModelSum);
  RequireSum(Op("concat")(Borrow({Borrow(x), Borrow(x)})), 42);
  RequireSum(Op("take")(x, Op("argsort")(Row(x, 0))), 6);
  RequireSum(Op("masked_select")(x, Op("greater")(x, 4)), 11);
  RequireSum(Op("round")(Op("irfft")(Op("rfft")(x), 3)), 21);
  RequireSum(Op("softmax")(Op("ones")(Borrow({kr_int(3), kr_int(4)}))), 3);
  // This is large enough for the pool of threads.
  RequireSum("add"_op(Op("ones")(Borrow({kr_int(1 << 17)}), kr_dtype(KR_DTYPE_FLOAT32)), 1),
             1 << 18);
}

void Views(int /*lane*/) {
  const Tensor x = Example();
  "add_"_op(Row(x, 0), Op("flip")(Row(x, 0)));  // The source overlaps the destination.
  RequireSum(x, 27);
  const KrValue one = kr_int(1);
  const Tensor deep =
      Op("reshape")("transpose"_op(x), Borrow({one, one, one, one, one, one, kr_int(6)}));
  Op("resize_")(deep, Borrow({kr_int(100)}));
  const KrValue first_six[] = {kr_none(), kr_int(6), kr_none()};
  RequireSum("slice"_op(deep, Borrow({kr_slice(first_six)})), 27);
}

void Errors(int /*lane*/) {
  const Tensor x = Example();
  try {
    "matmul"_op(x, x);
  } catch (const Error& error) {
    if (error.code() == KR_ERROR_VALUE) return;
    throw;
  }
  RequireThat(false, "matmul took shapes that do not fit");
}

void Fallback(int /*lane*/) {
  const Tensor wide = Op("astype")(Example(Mtia()), kr_dtype(KR_DTYPE_FLOAT64));
  "add_"_op(Row("transpose"_op(wide), 1), 10);
  RequireSum(wide, 41);
}

void Streams(int /*lane*/) {
  const Tensor x = Example(Mtia());
  Tensor y;
  {
    const StreamScope side(Mtia());
    y = Model(x);
    side.Join();
  }
  RequireSum(y, kModelSum);
}

void DLPack(int /*lane*/) {
  DLManagedTensorVersioned* managed = nullptr;
  Check(api->dlpack_export("transpose"_op(Example()).get(), 0, &managed));
  const auto release = [](void* context) {
    auto* own = static_cast<DLManagedTensorVersioned*>(context);
    own->deleter(own);
  };
  Tensor imported;
  if (KrError* error =
          api->dlpack_import(&managed->dl_tensor, 0, release, managed, imported.Out())) {
    release(managed);
    Throw(error);
  }
  Tensor recognized;
  Check(api->dlpack_recognize(managed, 1, recognized.Out()));
  "add_"_op(imported, 1);
  RequireSum(recognized, 27);
}

class Undoer {
 public:
  Undoer() = default;
  Undoer(const Undoer&) = delete;
  Undoer& operator=(const Undoer&) = delete;
  ~Undoer() {
    while (count_ > 0) api->unregister(registrations_[--count_]);
  }

  KrRegistration& Next() { return registrations_[count_++] = 0; }

 private:
  KrRegistration registrations_[8];
  int count_ = 0;
};

void Triple(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_tensor("multiply"_op(args[0], 3).Release());
}

KrError* Decline(KrCall* /*call*/, const KrValue* /*args*/, KrValue* /*results*/) {
  return api->error_new(KR_ERROR_DECLINED, "it only looks on", nullptr);
}

// The kernel owns a tensor, which leaks unless `destroy` is called.
KrRegistration OverrideAdd(KrRole role, const char* target) {
  KrKernelDef def = {.op = "add", .target = target, .role = role, .num_args = 2, .kernel = Decline};
  def.data = Example().Release();
  def.destroy = [](void* data) { api->release(static_cast<KrObject*>(data)); };
  return Registrar().Register(def);
}

void Registration(int lane) {
  char name[32];
  char schema[128];
  std::snprintf(name, sizeof(name), "lane%d::triple", lane);
  std::snprintf(schema, sizeof(schema), "%s(Tensor x, int[] sizes=[1, 2], str how='a') -> Tensor",
                name);
  Undoer undoer;
  undoer.Next() =
      Registrar().Define(schema, "Three times x.", 0, KR_DERIVE_IN_PLACE | KR_DERIVE_OUT);
  undoer.Next() = Registrar().Register(KR_ROLE_DECOMPOSITION, name, nullptr, kKernel<Triple>);
  const KrValue policy = Borrow("float32");
  Check(api->attribute_set(nullptr, name, "autocast", &policy, &undoer.Next()));
  undoer.Next() = OverrideAdd(KR_ROLE_DEVICE, "cpu");
  undoer.Next() = OverrideAdd(KR_ROLE_MODE, "autograd");
  RequireSum("add"_op(Op(name)(Example()), 1), 69);
}

void Fake(int /*lane*/) {
  const Tensor x = Example();
  const Value mode = Op("fake::new_mode").Invoke();
  const FakeScope fake(mode);
  RequireThat(Model(x)->numel == 4, "a fake result has the wrong size");
  const Tensor found = Op("masked_select")(x, Op("greater")(x, 4));
  RequireThat(kr_size_is_symbolic(found->numel), "a size that depends on data is a number");
}

void Estimate(int /*lane*/) {
  const Tensor x = Example();
  const Value fake_mode = Op("fake::new_mode").Invoke(true);
  const FakeScope fake(fake_mode);
  const Value mode = Op("estimate::new_mode").Invoke(Mtia());
  const Tensor placed = Op("estimate::add_argument")(mode, Op("fake::alias")(fake_mode, x));
  {
    const ModeScope estimating(GetKey("estimate"), mode->as.object);
    Op("var")(Model(placed));
  }
  RequireThat(Op("estimate::totals").Invoke(mode)->as.items[0].as.f == 24, "wrong argument bytes");
}

void Functional(int /*lane*/) {
  const Tensor x = Example();
  const Value mode = Op("functional::new_mode").Invoke();
  Tensor y;
  {
    const ModeScope functional(GetKey("functional"), mode->as.object);
    y = Model(x);
    "add_"_op(Row("transpose"_op(x), 2), 5);
  }
  Op("functional::finish").Invoke(mode);
  RequireSum(y, kModelSum);
  RequireSum(x, 31);
}

void Autocast(int /*lane*/) {
  const Tensor x = Example();
  const Value mode = Op("autocast::new_mode").Invoke(kr_dtype(KR_DTYPE_FLOAT16));
  const ModeScope autocast(GetKey("autocast"), mode->as.object);
  const Tensor y = Model(x);
  RequireThat(DTypeOf(y.get()) == KR_DTYPE_FLOAT16, "the product was not cast");
  RequireSum(y, kModelSum);
}

void Backward(int /*lane*/) {
  const Tensor x = Example();
  Op("autograd::set_requires_grad").Invoke(x, true);
  const Tensor loss = "sum"_op(Model(x));
  const Value gradients =
      Op("autograd::grad").Invoke(Borrow({Borrow(loss)}), kr_none(), Borrow({Borrow(x)}), true);
  RequireSum(Tensor::Share(gradients->as.items[0].as.tensor), 480);
  Op("autograd::backward").Invoke(Borrow({Borrow(loss)}));
  RequireSum(Op("autograd::get_grad")(x), 480);
}

void BackwardOperators(int /*lane*/) {
  const KrValue shape[] = {kr_int(8), kr_int(8), kr_int(2), kr_int(2)};
  const Tensor x = Op("ones")(ListValue(shape), kr_dtype(KR_DTYPE_FLOAT32));
  RequireSum(Op("attention_gradient")(x, kr_none(), kr_none(), x, x, x, x, true), 0);
  RequireSum(Op("batch_norm_gradient")(x, x), 0);
  RequireSum(Op("conv_transpose")(x, x), 256 * 8 * 4);
  RequireSum(
      Op("conv_weight_gradient")(x, x, ListValue(shape), Borrow({kr_int(1)}), Borrow({kr_int(1)})),
      64 * 8 * 9);
}

template <Tracing kTracing>
void TraceAndReplay(int /*lane*/) {
  const Tensor x = Example();
  RequireSum(Replay(TraceModel(x, kTracing), x), kModelSum);
}

// It is large enough for the CPU to fuse.
void CompiledGraph(int /*lane*/) {
  const Tensor zeros = Op("zeros")(Borrow({kr_int(2), kr_int(4096)}), kr_dtype(KR_DTYPE_FLOAT32));
  const Value graph = TraceModel(zeros, Tracing::kFake);
  RequireSum(Replay(graph, zeros), 36 * 4096);
  RequireThat(Op("proxy::parts").Invoke(graph, Borrow({Borrow(zeros)}))->count > 0, "no part");
}

// Its plan writes over the input, and puts a row in the block that the whole had.
Tensor Update(const Tensor& x) {
  const Tensor row = "add"_op(Row("multiply"_op(x, 2), 0), 1);
  const Tensor total = "sum"_op("multiply"_op(row, 3));
  "copy_"_op(x, "add"_op(x, 1));
  return "add"_op(total, "sum"_op("add"_op(Row(x, 1), 1)));
}

void PlannedGraph(int /*lane*/) {
  constexpr int64_t kWidth = 4096;
  const Tensor zeros =
      Op("zeros")(Borrow({kr_int(32), kr_int(kWidth)}), kr_dtype(KR_DTYPE_FLOAT64));
  RequireSum(Replay(TraceModel(zeros, Tracing::kFake, Update), zeros), 5 * kWidth);
  RequireSum(Row(zeros, 31), kWidth);
}

// With weights that are packed at the second run, or else laid out when they are frozen.
Tensor Network(const Tensor& x) {
  const KrValue sixteen = kr_int(16);
  const Tensor filters =
      Op("ones")(Borrow({sixteen, sixteen, kr_int(2), kr_int(2)}), kr_dtype(KR_DTYPE_FLOAT32));
  return Op("conv2d")(Op("relu")(Op("conv2d")(x, filters)), filters);
}

template <bool kFreeze>
void Layers(int /*lane*/) {
  const KrValue six = kr_int(6);
  const Tensor x =
      Op("ones")(Borrow({kr_int(1), kr_int(16), six, six}), kr_dtype(KR_DTYPE_FLOAT32));
  const Value graph =
      Op("proxy::optimize").Invoke(TraceModel(x, Tracing::kFake, Network), kFreeze, true, true);
  for (int run = 0; run < 2; ++run) RequireSum(Replay(graph, x), 16 * 16 * 64 * 64);
  RequireThat(Op("proxy::parts").Invoke(graph, Borrow({Borrow(x)}))->count == 2, "no layers");
}

void GraphTools(int /*lane*/) {
  const Tensor x = Example();
  const Value optimized = Op("proxy::optimize").Invoke(TraceModel(x, Tracing::kFake));
  const Value loaded = Op("proxy::deserialize").Invoke(Op("proxy::serialize")(optimized));
  Op("proxy::text").Invoke(loaded);
  RequireSum(Replay(loaded, x), kModelSum);
}

constexpr Workload kWorkloads[] = {
    {"Operators", Operators},
    {"Views", Views},
    {"Errors", Errors},
    {"Fallback", Fallback},
    {"Streams", Streams},
    {"DLPack", DLPack},
    {"Registration", Registration},
    {"Fake", Fake},
    {"Estimate", Estimate},
    {"Functional", Functional},
    {"Autocast", Autocast},
    {"Backward", Backward},
    {"BackwardOperators", BackwardOperators},
    {"RealTrace", TraceAndReplay<Tracing::kReal>},
    {"SymbolicTrace", TraceAndReplay<Tracing::kSymbolic>},
    {"CompiledGraph", CompiledGraph},
    {"PlannedGraph", PlannedGraph},
    {"PackedLayers", Layers<false>},
    {"FrozenLayers", Layers<true>},
    {"GraphTools", GraphTools},
};

}  // namespace

std::span<const Workload> Workloads() { return kWorkloads; }

void RequireSum(const Tensor& x, double expected) {
  const double sum = Op("item").Invoke("sum"_op(x))->as.f;
  if (sum != expected) throw std::logic_error(Concat("a sum is ", std::to_string(sum)));
}

Tensor Example(const KrDevice* device) {
  const Tensor x = NewTensor(api->device_host(), MakeLayout(KR_DTYPE_FLOAT32, SizeVector{2, 3}));
  for (int i = 0; i < 6; ++i) DataOf<float>(x.get())[i] = static_cast<float>(i + 1);
  return Op("to")(x, device);
}

Tensor Model(const Tensor& x) {
  const Tensor y = Op("relu")("multiply"_op("add"_op(x, 1), 2));
  const Tensor z = "add"_op(y, 0);
  "add_"_op(Row(z, 1), 2);
  return "matmul"_op(z, "transpose"_op(z));
}

Value TraceModel(const Tensor& example, Tracing tracing, Tensor (*model)(const Tensor&)) {
  std::optional<FakeScope> fake;
  Tensor stand_in = example;
  if (tracing != Tracing::kReal) {
    const Value mode = Op("fake::new_mode").Invoke(true);
    fake.emplace(mode);
    stand_in = tracing == Tracing::kFake ? Op("fake::alias")(mode, example)
                                         : Op("fake::symbolic")(mode, example, "x");
  }
  const Value trace = Op("proxy::new_trace").Invoke(ListValue({}));
  Op("proxy::add_input").Invoke(trace, example, stand_in, "x");
  const ModeScope recording(GetKey("proxy"), trace->as.object);
  Op("proxy::set_outputs").Invoke(trace, Borrow({Borrow(model(stand_in))}));
  return Op("proxy::finish").Invoke(trace);
}

Tensor Replay(const Value& graph, const Tensor& x) {
  return Tensor::Share(Op("proxy::run").Invoke(graph, Borrow({Borrow(x)}))->as.items[0].as.tensor);
}

StreamScope::StreamScope(const KrDevice* device) {
  Check(api->stream_current(device, previous_.Out()));
  Check(api->stream_new(device, stream_.Out()));
  MakeWait(stream_.get(), previous_.get());
  Check(api->stream_set_current(stream_.get()));
}

void StreamScope::Join() const { MakeWait(previous_.get(), stream_.get()); }

}  // namespace keyrail::test
