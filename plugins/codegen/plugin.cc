// The plugin's entry point, and the table of keyrail/codegen.h.
#include <cstring>

#include "plugins/codegen/factories/factories.h"
#include "plugins/codegen/fusion/fuse.h"
#include "plugins/codegen/indexing/indexing.h"
#include "plugins/codegen/pointwise/pointwise.h"
#include "plugins/codegen/products/epilogues.h"
#include "plugins/codegen/products/products.h"
#include "plugins/codegen/reduce/reduce.h"
#include "plugins/codegen/runtime/device.h"
#include "plugins/codegen/special/special.h"

namespace keyrail::codegen {
namespace {

// The caller's struct may be older or newer than this one.
template <typename Def>
Def CopyOf(const Def* given, const char* name) {
  if (given == nullptr || given->size <= sizeof(given->size)) {
    Fail(KR_ERROR_PLUGIN, name, ".size must be set to sizeof(", name, ")");
  }
  Def def = {};
  std::memcpy(&def, given, std::min<size_t>(given->size, sizeof(def)));
  return def;
}

KrError* CompileGraph(const KrDevice* device, KrCompilation* compilation) {
  return Protect([&] {
    std::vector<bool> taken;
    const fusion::GraphView graph(compilation, taken);
    NodeJudge judge(graph, device);
    FuseEpilogues(graph, judge);
    // This takes what is left, so it comes last.
    FuseGroups(graph, device, judge);
  });
}

void DefineDevice(KrPlugin* plugin, const KrDeviceDef& device, const KrCodegenDef& compiler) {
  const std::string name = device.name != nullptr ? device.name : "";
  if (compiler.compile == nullptr || compiler.load == nullptr || compiler.launch == nullptr) {
    Fail(KR_ERROR_PLUGIN, "device '", name, "' must supply compile, load and launch");
  }
  Backend backend = {name, device, compiler};
  if (device.compile == nullptr) backend.driver.compile = CompileGraph;
  // The host checks the device first, so that a second one of a name cannot replace the first.
  Registrar(plugin).Device(WrapDriver(backend));
  const Operators operators(plugin, AddBackend(std::move(backend)));
  AddPointwise(operators);
  AddProducts(operators);
  AddIndexing(operators);
  AddRanges(operators);
  AddDraws(operators);
  AddSpecial(operators);
  AddRowOperators(operators);
  AddBatchNorm(operators);
  AddScans(operators);
}

constexpr KrCodegenApi kApi = {
    .size = sizeof(KrCodegenApi),
    .define_device =
        [](KrPlugin* plugin, const KrDeviceDef* device, const KrCodegenDef* def) {
          return Protect([&] {
            DefineDevice(plugin, CopyOf(device, "KrDeviceDef"), CopyOf(def, "KrCodegenDef"));
          });
        },
    .compile = CompileGraph,
};

struct ApiHolder {
  static constexpr char kTypeName[] = "codegen API";
  const KrCodegenApi* table = &kApi;
};

void GiveApi(KrCall& /*call*/, const KrValue* /*args*/, KrValue* results) {
  results[0] = kr_object(MakeObject<ApiHolder>().Release());
}

}  // namespace
}  // namespace keyrail::codegen

KEYRAIL_PLUGIN("codegen", registrar) {
  registrar.Service("codegen::api() -> Object", keyrail::kKernel<keyrail::codegen::GiveApi>,
                    "Holds the address of the `KrCodegenApi` of keyrail/codegen.h.");
}
