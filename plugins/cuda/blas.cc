#include "plugins/cuda/blas.h"

#include <cublas_v2.h>

#include "absl/cleanup/cleanup.h"

namespace keyrail::cuda {
namespace {

// clang-format off
#define KEYRAIL_CUBLAS_ENTRIES(X)                                                    \
  X(cublasCreate) X(cublasSetStream) X(cublasSetMathMode) X(cublasGetStatusName)     \
  X(cublasDestroy) X(cublasSetWorkspace) X(cublasGemmEx_64) X(cublasGemmStridedBatchedEx_64)
// clang-format on

struct Cublas {
  KEYRAIL_CUBLAS_ENTRIES(KEYRAIL_DECLARE_ENTRY)

  static Cublas From(const Library& library) {
    Cublas table{};
    KEYRAIL_CUBLAS_ENTRIES(KEYRAIL_BIND_ENTRY)
    return table;
  }
};

const std::optional<Cublas>& TheCublas() {
  static const std::optional<Cublas> table = []() -> std::optional<Cublas> {
    const std::optional<Library> library = Library::Open(kCublas, ToolkitMajors());
    return library ? std::optional(Cublas::From(*library)) : std::nullopt;
  }();
  return table;
}

bool IsUnsupported(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

void CheckStatus(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  Fail(IsUnsupported(status)                  ? KR_ERROR_DECLINED
       : status == CUBLAS_STATUS_ALLOC_FAILED ? KR_ERROR_MEMORY
                                              : KR_ERROR_DEVICE,
       "cuBLAS failed with ", TheCublas()->cublasGetStatusName(status));
}

cudaDataType TypeOf(KrDType dtype) {
  constexpr cudaDataType kTypes[] = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F,
                                     CUDA_R_64F, CUDA_C_32F,  CUDA_C_64F};
  return kTypes[dtype - KR_DTYPE_FLOAT16];
}

}  // namespace

std::unique_ptr<Blas> Blas::Start(Gpu& gpu) {
  if (!TheCublas()) return nullptr;
  const Cublas& cublas = *TheCublas();
  auto blas = std::make_unique<Blas>();
  const cublasStatus_t status = cublas.cublasCreate(&blas->handle_);
  if (IsUnsupported(status)) return nullptr;
  if (status == CUBLAS_STATUS_NOT_INITIALIZED) {
    Fail(KR_ERROR_MEMORY, "cublasCreate failed with CUBLAS_STATUS_NOT_INITIALIZED: the GPU's ",
         "memory is full, or this cuBLAS does not suit the driver");
  }
  CheckStatus(status);
  absl::Cleanup undo = [&] { cublas.cublasDestroy(blas->handle_); };
  // Half types add up in float32 to the very end. The default uses no TF32.
  CheckStatus(
      cublas.cublasSetMathMode(blas->handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  // As much as NVIDIA recommends.
  blas->workspace_bytes_ = size_t{gpu.capability() >= 90 ? 32U : 4U} << 20;
  KEYRAIL_CU(cuMemAlloc, &blas->workspace_, blas->workspace_bytes_);
  std::move(undo).Cancel();
  return blas;
}

LibraryCall Blas::Multiplication(const Gemm& p) {
  return {{LibraryCall::kProduct, p.dtype, p.rows, p.depth, p.cols, p.batch, p.accumulate,
           p.a.by_columns, p.a.line_stride, p.a.batch_stride, p.b.by_columns, p.b.line_stride,
           p.b.batch_stride},
          {p.a.first, p.b.first, p.c},
          [this, p](CUstream stream) { Multiply(p, stream); }};
}

// cuBLAS is column-major, so it reads a row-major matrix as its transpose, and computes cT = bT aT.
void Blas::Multiply(const Gemm& p, CUstream stream) {
  const Cublas& cublas = *TheCublas();
  if (stream != stream_) {
    stream_ = nullptr;
    CheckStatus(cublas.cublasSetStream(handle_, stream));  // This resets the workspace.
    CheckStatus(
        cublas.cublasSetWorkspace(handle_, reinterpret_cast<void*>(workspace_), workspace_bytes_));
    stream_ = stream;
  }
  const auto& [a, b] = std::pair(p.a, p.b);
  const cudaDataType type = TypeOf(p.dtype);
  // The two factors are of the type computed in, and complex if the matrices are.
  const bool wide = p.dtype == KR_DTYPE_FLOAT64 || p.dtype == KR_DTYPE_COMPLEX128;
  alignas(16) static constexpr float kSingles[2][2] = {{0, 0}, {1, 0}};
  alignas(16) static constexpr double kDoubles[2][2] = {{0, 0}, {1, 0}};
  const auto number = [&](bool one) -> const void* {
    return wide ? static_cast<const void*>(kDoubles[one ? 1 : 0]) : kSingles[one ? 1 : 0];
  };
  const cublasComputeType_t compute = wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  const cublasOperation_t on_a = a.by_columns ? CUBLAS_OP_T : CUBLAS_OP_N;
  const cublasOperation_t on_b = b.by_columns ? CUBLAS_OP_T : CUBLAS_OP_N;
  if (p.batch == 1) {
    return CheckStatus(cublas.cublasGemmEx_64(handle_, on_b, on_a, p.cols, p.rows, p.depth,
                                              number(true), b.first, type, b.line_stride, a.first,
                                              type, a.line_stride, number(p.accumulate), p.c, type,
                                              p.cols, compute, CUBLAS_GEMM_DEFAULT));
  }
  CheckStatus(cublas.cublasGemmStridedBatchedEx_64(
      handle_, on_b, on_a, p.cols, p.rows, p.depth, number(true), b.first, type, b.line_stride,
      b.batch_stride, a.first, type, a.line_stride, a.batch_stride, number(p.accumulate), p.c, type,
      p.cols, p.rows * p.cols, p.batch, compute, CUBLAS_GEMM_DEFAULT));
}

}  // namespace keyrail::cuda
