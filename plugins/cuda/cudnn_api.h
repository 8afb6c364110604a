// The few functions of cuDNN 9 that the plugin calls. Its headers come only with the library, which
// is very large. Here each enumeration is an int, and each handle or descriptor is a void*.
#pragma once

#include <cuda.h>

namespace keyrail::cudnn {

enum Status : int {
  kSuccess = 0,
  kNotInitialized = 1001,
  kBadParameter = 2000,  // Each thousand is a kind, and the rest of the number a detail.
  kNotSupported = 3000,
  kInternalError = 4000,
  kHostAllocationFailed = 4003,
  kDeviceAllocationFailed = 4004,
};
enum DataType : int { kFloat = 0, kDouble = 1, kHalf = 2, kBFloat16 = 9 };
// The default would let float32 be rounded to TF32.
enum MathType : int { kDefaultMath = 0, kTensorOpMath = 1, kFmaMath = 3 };

inline constexpr int kChannelsFirst = 0;
inline constexpr int kCrossCorrelation = 1;
// Algorithms. These are the ones that add up plain products, in an order that never changes.
inline constexpr int kForwardImplicitGemm = 0;
inline constexpr int kForwardPrecomputedGemm = 1;
inline constexpr int kBackwardDeterministic = 1;

}  // namespace keyrail::cudnn

// The three directions of a convolution take their two operands, and then their result.
using CudnnWorkspaceSize = int(void* handle, void* first_descriptor, void* second_descriptor,
                               void* convolution, void* result_descriptor, int algorithm,
                               size_t* nbytes);
using CudnnConvolve = int(void* handle, const void* alpha, void* first_descriptor,
                          const void* first, void* second_descriptor, const void* second,
                          void* convolution, int algorithm, void* workspace, size_t nbytes,
                          const void* beta, void* result_descriptor, void* result);

#pragma GCC visibility push(default)
extern "C" {

size_t cudnnGetCudartVersion();
const char* cudnnGetErrorString(int status);
int cudnnCreate(void** handle);
int cudnnSetStream(void* handle, CUstream stream);

int cudnnCreateTensorDescriptor(void** descriptor);
int cudnnDestroyTensorDescriptor(void* descriptor);
int cudnnSetTensorNdDescriptor(void* descriptor, int type, int rank, const int* shape,
                               const int* strides);
int cudnnCreateFilterDescriptor(void** descriptor);
int cudnnDestroyFilterDescriptor(void* descriptor);
int cudnnSetFilterNdDescriptor(void* descriptor, int type, int format, int rank, const int* shape);
int cudnnCreateConvolutionDescriptor(void** descriptor);
int cudnnDestroyConvolutionDescriptor(void* descriptor);
int cudnnSetConvolutionNdDescriptor(void* descriptor, int axes, const int* padding,
                                    const int* strides, const int* dilations, int mode,
                                    int compute_type);
int cudnnSetConvolutionGroupCount(void* descriptor, int groups);
int cudnnSetConvolutionMathType(void* descriptor, int math_type);

// From the image and the weight, the output.
CudnnWorkspaceSize cudnnGetConvolutionForwardWorkspaceSize;
CudnnConvolve cudnnConvolutionForward;
// From the weight and the output, the image.
CudnnWorkspaceSize cudnnGetConvolutionBackwardDataWorkspaceSize;
CudnnConvolve cudnnConvolutionBackwardData;
// From the image and the output, the weight.
CudnnWorkspaceSize cudnnGetConvolutionBackwardFilterWorkspaceSize;
CudnnConvolve cudnnConvolutionBackwardFilter;

}  // extern "C"
#pragma GCC visibility pop
