// The cost of dispatch, and of small operators called from C++.

#include "benchmark/benchmark.h"
#include "keyrail/sdk/plugin.h"

namespace keyrail {
namespace {

Tensor Ones() { return Op("ones")(Borrow({kr_int(8)})); }

void Repeat(benchmark::State& state, const char* name, std::initializer_list<KrValue> args) {
  const KrOp* op = Op(name).get();
  KrValue result = kr_none();
  for ([[maybe_unused]] const auto iteration : state) {
    Check(api->call(op, args.begin(), static_cast<int32_t>(args.size()), &result));
    ReleaseValue(result);
  }
}

void EmptyOp(benchmark::State& state) {
  Repeat(state, "benchmark::empty", {Borrow(Ones()), Borrow(Ones())});
}
BENCHMARK(EmptyOp);

void Add(benchmark::State& state) { Repeat(state, "add", {Borrow(Ones()), Borrow(Ones())}); }
BENCHMARK(Add);

void AddInPlace(benchmark::State& state) {
  Repeat(state, "add_", {Borrow(Ones()), Borrow(Ones())});
}
BENCHMARK(AddInPlace);

void Assign(benchmark::State& state) { Repeat(state, "copy_", {Borrow(Ones()), Borrow(Ones())}); }
BENCHMARK(Assign);

void Slice(benchmark::State& state) {
  const KrValue bounds[] = {kr_int(1), kr_int(5), kr_none()};
  Repeat(state, "slice", {Borrow(Ones()), Borrow({kr_slice(bounds)})});
}
BENCHMARK(Slice);

void Reshape(benchmark::State& state) {
  Repeat(state, "reshape", {Borrow(Ones()), Borrow({kr_int(2), kr_int(4)}), kr_none()});
}
BENCHMARK(Reshape);

}  // namespace
}  // namespace keyrail

int main(int argc, char** argv) {
  keyrail::api = keyrail_get_api(KR_ABI_VERSION);
  keyrail::Check(keyrail::api->plugin_load_default());
  const keyrail::Registrar registrar;
  registrar.Define("benchmark::empty(Tensor a, Tensor b) -> ()");
  registrar.DeviceKernel("benchmark::empty", "cpu", 2,
                         [](KrCall*, const KrValue*, KrValue*) -> KrError* { return nullptr; });
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
