// The operators that are a product of two factors: matmul, linear, quantized_linear and conv2d.
#pragma once

#include "plugins/codegen/products/multiplication.h"
#include "plugins/codegen/runtime/operators.h"

namespace keyrail::codegen {

// Where a product's results go. They are seen as a grid of images, rows and columns. A convolution
// has a row for each pixel and a column for each channel. The others have one image, and a column
// for each element of the last axis that the right operand gives.
struct Destination {
  struct Operand {
    Place place;
    KrDType dtype;
    std::array<int64_t, 3> strides;  // In bytes.
  };

  absl::InlinedVector<Operand, 8> operands;  // The result, and then what the epilogue reads.
  std::string_view epilogue;                 // As in a Multiplication.
  std::span<const int64_t> numbers;
};

// `args` are the operator's, with tensors of the result's dtype, and `shape` is its result's.
using ProductKernel = void (*)(const Queue& queue, const KrValue* args, Sizes shape,
                               const Destination& destination);

void RunMatmul(const Queue& queue, const KrValue* args, Sizes shape,
               const Destination& destination);
void RunLinear(const Queue& queue, const KrValue* args, Sizes shape,
               const Destination& destination);
// The weight's tensors have to be contiguous.
void RunQuantizedLinear(const Queue& queue, const KrValue* args, Sizes shape,
                        const Destination& destination);
void RunConvolution(const Queue& queue, const KrValue* args, Sizes shape,
                    const Destination& destination);

struct ProductOperator {
  const char* name;
  int num_args;
  ProductKernel run;
};

inline constexpr ProductOperator kProductOperators[] = {{"matmul", 2, RunMatmul},
                                                        {"linear", 3, RunLinear},
                                                        {"quantized_linear", 6, RunQuantizedLinear},
                                                        {"conv2d", 7, RunConvolution}};

void AddProducts(const Operators& operators);
void AddPooling(const Operators& operators);
void AddAttention(const Operators& operators);

}  // namespace keyrail::codegen
