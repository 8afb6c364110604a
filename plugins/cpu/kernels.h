// Each file of kernels registers its own.
#pragma once

#include "keyrail/sdk/plugin.h"
#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {

inline constexpr char kDevice[] = "cpu";

void RegisterPointwise(const Registrar& registrar);
void RegisterReductions(const Registrar& registrar);
void RegisterScans(const Registrar& registrar);
void RegisterSorting(const Registrar& registrar);
void RegisterProducts(const Registrar& registrar);
void RegisterScaledProduct(const Registrar& registrar);
void RegisterQuantizedProducts(const Registrar& registrar);
void RegisterMisaligned(const Registrar& registrar);
void RegisterGroupedProducts(const Registrar& registrar);
void RegisterFactorizations(const Registrar& registrar);
void RegisterSolvers(const Registrar& registrar);
void RegisterExponential(const Registrar& registrar);
void RegisterFourier(const Registrar& registrar);
void RegisterNormalizations(const Registrar& registrar);
void RegisterQuantizedConversions(const Registrar& registrar);
void RegisterBags(const Registrar& registrar);
void RegisterLosses(const Registrar& registrar);
void RegisterAlignments(const Registrar& registrar);
void RegisterRandom(const Registrar& registrar);
void RegisterConvolution(const Registrar& registrar);
void RegisterPooling(const Registrar& registrar);
void RegisterJoining(const Registrar& registrar);
void RegisterAttention(const Registrar& registrar);
void RegisterAttentionGradient(const Registrar& registrar);
void RegisterNormGradients(const Registrar& registrar);
void RegisterTransposedConvolution(const Registrar& registrar);
void RegisterWeightGradient(const Registrar& registrar);
void RegisterSelection(const Registrar& registrar);
void RegisterIndexing(const Registrar& registrar);
void RegisterFingerprint(const Registrar& registrar);

// The dtype in which the fused layers compute. They leave any other to their decompositions.
inline KrDType LayerDType(const KrTensor* result) {
  const KrDType dtype = DTypeOf(result);
  if (KindOf(dtype) != Kind::kFloat)
    Fail(KR_ERROR_DECLINED, "cpu has no kernel for ", DTypeName(dtype));
  return ComputeDType(dtype);
}

}  // namespace keyrail::cpu
