// The host device: its memory, its services, and the plugin's entry point.
#include <cstdlib>
#include <cstring>

#include "hwy/targets.h"
#include "libs/loops/tiles/tiles.h"
#include "plugins/cpu/common/large_block.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/scratch.h"
#include "plugins/cpu/fusion/compile.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/blas.h"
#include "plugins/cpu/network/weight.h"

namespace keyrail::cpu {
namespace {

uint64_t RoundUp(uint64_t number, uint64_t step) { return (number + step - 1) / step * step; }

KrError* Allocate(const KrDevice* /*device*/, uint64_t nbytes, void** handle) {
  return Protect([&] {
    *handle = nbytes >= kHugePage ? MapLargeBlock(nbytes)
                                  : std::aligned_alloc(kCacheLine, RoundUp(nbytes, kCacheLine));
    if (*handle == nullptr) Fail(KR_ERROR_MEMORY, "the system has no block that large");
  });
}

void Free(const KrDevice* /*device*/, void* handle, uint64_t nbytes) {
  if (nbytes >= kHugePage) {
    munmap(handle, nbytes);
  } else {
    std::free(handle);
  }
}

KrError* Copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* /*stream*/) {
  auto* target = static_cast<std::byte*>(to->handle) + to->offset;
  const auto* source = static_cast<const std::byte*>(from->handle) + from->offset;
  return Protect([&] {
    ParallelFor(nbytes, 1, [&](int64_t begin, int64_t end) {
      std::memcpy(target + begin, source + begin, end - begin);
    });
  });
}

KrError* Start(void* /*data*/, int32_t* count) {
  *count = 1;
  return Protect(NumThreads);  // Refuses a bad KEYRAIL_NUM_THREADS before any kernel can.
}

void GetThreads(KrCall&, const KrValue*, KrValue* results) { results[0] = kr_int(NumThreads()); }
void SetThreads(KrCall&, const KrValue* args, KrValue*) { SetNumThreads(args[0].as.i); }

// Never destroyed: other threads may still run kernels while the process exits.
const std::vector<Loops>& AllLoops() {
  static const auto* const tables = new std::vector<Loops>(SupportedLoops(AddBlasLoops));
  return *tables;
}

void ListTargets(KrCall&, const KrValue*, KrValue* results) {
  const std::vector<Loops>& all = AllLoops();
  results[0] = Value::List(all.size(), [&](size_t i) {
                 return Value::Copy(StringValue(all[i].target));
               }).Release();
}

void SetTarget(KrCall&, const KrValue* args, KrValue*) {
  std::string names;
  for (const Loops& loops : AllLoops()) {
    if (StringOf(args[0]) == loops.target) {
      tiles::TileLoopsLike(loops);  // Its first call would undo the choice below.
      // For the loops that are in no table. Some have a better target than the best table's.
      for (int64_t target = HWY_SCALAR; target != 0; target /= 2) {
        if (StringOf(args[0]) != hwy::TargetName(target)) continue;
        hwy::GetChosenTarget().Update(&loops == AllLoops().data() ? hwy::SupportedTargets()
                                                                  : target);
      }
      return active_loops.store(&loops);
    }
    names += Concat(names.empty() ? "" : ", ", loops.target);
  }
  Fail(KR_ERROR_VALUE, "this processor runs ", names, ", not '", StringOf(args[0]), "'");
}

void Register(const Registrar& registrar) {
  active_loops.store(&AllLoops().front());
  registrar.Device({.name = kDevice,
                    .flags = KR_DEVICE_HOST,
                    .dl_type = kDLCPU,
                    .allocate = Allocate,
                    .free = Free,
                    .copy = Copy,
                    .start = Start,
                    .compile = CompileGraph});
  registrar.Service("cpu::get_num_threads() -> int", kKernel<GetThreads>,
                    "The number of threads that a kernel may use, the caller's included.");
  registrar.Service("cpu::set_num_threads(int count) -> ()", kKernel<SetThreads>,
                    "Sets the number of threads that a kernel may use, for the whole process.");
  registrar.Service("cpu::targets() -> str[]", kKernel<ListTargets>,
                    "The instruction sets that kernels can use here. The first is the default.");
  registrar.Service("cpu::set_target(str name) -> ()", kKernel<SetTarget>,
                    "Chooses the instruction set for the whole process, while no kernel runs.");
  RegisterPointwise(registrar);
  RegisterReductions(registrar);
  RegisterScans(registrar);
  RegisterSorting(registrar);
  RegisterProducts(registrar);
  RegisterScaledProduct(registrar);
  RegisterQuantizedProducts(registrar);
  RegisterMisaligned(registrar);
  RegisterGroupedProducts(registrar);
  RegisterFactorizations(registrar);
  RegisterSolvers(registrar);
  RegisterExponential(registrar);
  RegisterFourier(registrar);
  RegisterNormalizations(registrar);
  RegisterQuantizedConversions(registrar);
  RegisterBags(registrar);
  RegisterLosses(registrar);
  RegisterAlignments(registrar);
  RegisterRandom(registrar);
  RegisterConvolution(registrar);
  RegisterPooling(registrar);
  RegisterJoining(registrar);
  RegisterAttention(registrar);
  RegisterAttentionGradient(registrar);
  RegisterNormGradients(registrar);
  RegisterTransposedConvolution(registrar);
  RegisterWeightGradient(registrar);
  RegisterSelection(registrar);
  RegisterIndexing(registrar);
  RegisterFingerprint(registrar);
  network::RegisterWeightStrides(registrar);
}

}  // namespace
}  // namespace keyrail::cpu

KEYRAIL_PLUGIN("cpu", registrar) { keyrail::cpu::Register(registrar); }
