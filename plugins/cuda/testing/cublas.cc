// A stand-in for cuBLAS, written from the definition of GEMM: every matrix is column-major.
#pragma GCC visibility push(default)
#include <cublas_v2.h>
#pragma GCC visibility pop

#include <vector>

#include "keyrail/sdk/element.h"
#include "plugins/cuda/testing/machine.h"

struct cublasContext {
  CUcontext context;
  CUstream stream = nullptr;
  bool has_workspace = false;
};

namespace {

using keyrail::ConvertElement;
using keyrail::stand_in::CurrentContext;

// op(X), of `rows` by `cols`.
struct Matrix {
  const void* first;
  bool transposed;
  int64_t rows;
  int64_t cols;
  int64_t leading;
  int64_t batch_stride;

  int64_t IndexOf(int64_t batch, int64_t row, int64_t col) const {
    return batch * batch_stride + (transposed ? col + row * leading : row + col * leading);
  }
  bool IsValid(int64_t batches, size_t itemsize) const {
    return leading >= (transposed ? cols : rows) && batch_stride >= 0 &&
           keyrail::stand_in::IsAllocated(
               CurrentContext(), first, (IndexOf(batches - 1, rows - 1, cols - 1) + 1) * itemsize);
  }
  template <typename Wide, typename T>
  std::vector<Wide> ByColumns(int64_t batch) const {
    std::vector<Wide> all;
    all.reserve(rows * cols);
    for (int64_t i = 0; i < rows * cols; ++i) {
      all.push_back(
          ConvertElement<Wide>(static_cast<const T*>(first)[IndexOf(batch, i % rows, i / rows)]));
    }
    return all;
  }
};

// C = alpha op(A) op(B) + beta C, where the factors are of the type Scale.
template <typename T, typename Scale>
cublasStatus_t Multiply(cublasHandle_t handle, const void* alpha, Matrix a, Matrix b,
                        const void* beta, Matrix c, int64_t batches) {
  using Wide = std::conditional_t<keyrail::kIsComplex<T>, std::complex<double>, double>;
  for (const Matrix& matrix : {a, b, c}) {
    if (!matrix.IsValid(batches, sizeof(T))) return CUBLAS_STATUS_INVALID_VALUE;
  }
  const Wide times(*static_cast<const Scale*>(alpha));
  const Wide kept(*static_cast<const Scale*>(beta));
  keyrail::stand_in::Enqueue(handle->stream, [=] {
    for (int64_t batch = 0; batch < batches; ++batch) {
      const std::vector<Wide> left = a.ByColumns<Wide, T>(batch);
      const std::vector<Wide> right = b.ByColumns<Wide, T>(batch);
      for (int64_t col = 0; col < c.cols; ++col) {
        std::vector<Wide> sums(c.rows);
        for (int64_t k = 0; k < b.rows; ++k) {
          for (int64_t row = 0; row < c.rows; ++row)
            sums[row] += left[k * c.rows + row] * right[col * b.rows + k];
        }
        for (int64_t row = 0; row < c.rows; ++row) {
          T& element = static_cast<T*>(const_cast<void*>(c.first))[c.IndexOf(batch, row, col)];
          const Wide old = kept == Wide(0) ? Wide(0) : kept * ConvertElement<Wide>(element);
          element = ConvertElement<T>(times * sums[row] + old);
        }
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  KEYRAIL_ENTER(cublasStatus_t);
  if (CurrentContext() == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasContext{CurrentContext()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->has_workspace = false;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t nbytes) {
  KEYRAIL_ENTER(cublasStatus_t);
  handle->has_workspace = keyrail::stand_in::IsAllocated(handle->context, workspace, nbytes);
  return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) {
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusName(cublasStatus_t /*status*/) { return "a cuBLAS error"; }

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int64_t m, int64_t n,
    int64_t k, const void* alpha, const void* a, cudaDataType a_type, int64_t lda,
    long long stride_a, const void* b, cudaDataType b_type, int64_t ldb, long long stride_b,
    const void* beta, void* c, cudaDataType type, int64_t ldc, long long stride_c, int64_t batches,
    cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  KEYRAIL_ENTER(cublasStatus_t);
  if (handle->context != CurrentContext() || handle->stream->context != handle->context) {
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  if (handle->stream->captured && !handle->has_workspace) {
    keyrail::stand_in::Die("cuBLAS would allocate during a capture");
  }
  const bool wide = type == CUDA_R_64F || type == CUDA_C_64F;
  if (a_type != type || b_type != type ||
      compute != (wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  using Single = std::complex<float>;
  using Double = std::complex<double>;
  const auto multiply = type == CUDA_R_16F    ? Multiply<keyrail::Float16, float>
                        : type == CUDA_R_16BF ? Multiply<keyrail::BFloat16, float>
                        : type == CUDA_R_32F  ? Multiply<float, float>
                        : type == CUDA_R_64F  ? Multiply<double, double>
                        : type == CUDA_C_32F  ? Multiply<Single, Single>
                                              : Multiply<Double, Double>;
  return multiply(handle, alpha, {a, on_a == CUBLAS_OP_T, m, k, lda, stride_a},
                  {b, on_b == CUBLAS_OP_T, k, n, ldb, stride_b}, beta,
                  {c, false, m, n, ldc, stride_c}, batches);
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t on_a,
                               cublasOperation_t on_b, int64_t m, int64_t n, int64_t k,
                               const void* alpha, const void* a, cudaDataType a_type, int64_t lda,
                               const void* b, cudaDataType b_type, int64_t ldb, const void* beta,
                               void* c, cudaDataType type, int64_t ldc, cublasComputeType_t compute,
                               cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx_64(handle, on_a, on_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                       b_type, ldb, 0, beta, c, type, ldc, 0, 1, compute,
                                       algorithm);
}
