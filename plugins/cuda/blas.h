// Matrix products by cuBLAS, which is opened when the first is needed.
#pragma once

#include "plugins/cuda/work.h"

struct cublasContext;

namespace keyrail::cuda {

// c = a b, or c += a b, for a batch. The matrices of c are row-major. Strides are in elements.
struct Gemm {
  struct Operand {
    const void* first;
    bool by_columns;      // Whether each column is dense, and not each row.
    int64_t line_stride;  // From one such line to the next: at least a line's length.
    int64_t batch_stride;
  };

  KrDType dtype;
  int64_t rows;
  int64_t depth;
  int64_t cols;
  int64_t batch;
  Operand a;
  Operand b;
  void* c;
  bool accumulate;
};

// A handle for one stream's calls, which must not overlap. It is never destroyed.
class Blas {
 public:
  // Null if cuBLAS is not installed, or cannot run on this GPU. The context has to be current.
  static std::unique_ptr<Blas> Start(Gpu& gpu);

  // Running the call declines what cuBLAS does not support.
  LibraryCall Multiplication(const Gemm& product);

 private:
  void Multiply(const Gemm& product, CUstream stream);

  cublasContext* handle_ = nullptr;
  CUstream stream_ = nullptr;
  // Without one of our own, a captured call would allocate, which a child graph must not do.
  CUdeviceptr workspace_ = 0;
  size_t workspace_bytes_ = 0;
};

}  // namespace keyrail::cuda
