// Convolutions and their two gradients, by cuDNN.
#include "plugins/cuda/own_kernels.h"

namespace keyrail::cuda {
namespace {

using Role = Convolution::Role;
using Operands = std::array<const KrTensor*, 3>;  // By role.

// Its kernels for tensor cores read this many bytes at a time.
constexpr uintptr_t kAlignment = 16;

struct WindowArguments {
  const KrValue& stride;
  const KrValue& padding;
  const KrValue& dilation;
  const KrValue& groups;
};

int Narrowed(int64_t number) {
  if (number < 0 || number > INT32_MAX) Fail(KR_ERROR_DECLINED, "cuDNN counts in 32 bits");
  return static_cast<int>(number);
}

// A list has one number, one for each axis, or two for each. Of two, this gives the first.
std::vector<int> ForEachAxis(const KrValue& list, int axes) {
  const std::span<const KrValue> items = ItemsOf(list);
  std::vector<int> numbers(axes);
  for (int i = 0; i < axes; ++i) numbers[i] = Narrowed(items[i * (items.size() / axes)].as.i);
  return numbers;
}

Convolution DescribeConvolution(Role result, const Operands& tensors,
                                const WindowArguments& given) {
  const int rank = RankOf(tensors[Role::kWeight]);
  const int axes = rank - 2;
  Convolution c = {.result = result,
                   .dtype = DTypeOf(tensors[result]),
                   .groups = Narrowed(given.groups.as.i),
                   .padding = ForEachAxis(given.padding, axes),
                   .strides = ForEachAxis(given.stride, axes),
                   .dilations = ForEachAxis(given.dilation, axes)};
  for (size_t role = 0; role < tensors.size(); ++role) {
    const KrTensor* tensor = tensors[role];
    if (Narrowed(tensor->numel) == 0 || DTypeOf(tensor) != c.dtype) {
      Fail(KR_ERROR_DECLINED, "cuDNN needs elements, all of one dtype");
    }
    c.shapes[role].assign(rank - RankOf(tensor), 1);  // A batch of one.
    c.shapes[role].insert(c.shapes[role].end(), tensor->dl.shape,
                          tensor->dl.shape + RankOf(tensor));
  }
  // cuDNN pads both ends alike. That gives the same result if it gives as many windows.
  for (int i = 0; i < axes; ++i) {
    const int64_t padded = Narrowed(c.shapes[Role::kImage][2 + i] + int64_t{2} * c.padding[i]);
    const int64_t reach = int64_t{c.shapes[Role::kWeight][2 + i] - 1} * c.dilations[i] + 1;
    if (padded < reach || (padded - reach) / c.strides[i] + 1 != c.shapes[Role::kOutput][2 + i]) {
      Fail(KR_ERROR_DECLINED, "cuDNN would take other windows");
    }
  }
  if (axes == 1) {
    for (std::vector<int>& shape : c.shapes) shape.insert(shape.begin() + 2, 1);
    c.padding.insert(c.padding.begin(), 0);
    c.strides.insert(c.strides.begin(), 1);
    c.dilations.insert(c.dilations.begin(), 1);
  }
  return c;
}

bool IsReadyForCudnn(const KrTensor* tensor) {
  return IsContiguous(tensor) && reinterpret_cast<uintptr_t>(AddressOf(tensor)) % kAlignment == 0;
}

Tensor NewContiguous(const KrTensor* like) {
  return NewTensor(like->device, MakeLayout(DTypeOf(like), ShapeOf(like)));
}

// The convolution is added to the bias, so that a half type is rounded once.
void FillWithBias(const KrTensor* result, const KrValue& bias, int axes) {
  Tensor column = Tensor::Share(bias.as.tensor);
  for (int i = 0; i < axes; ++i) column = "unsqueeze"_op(column, -1);
  "strided_copy"_op.Invoke(Borrow(result), column);
}

void Convolve(const KrCall& call, Role result, const Operands& tensors, const KrValue& bias,
              const WindowArguments& given) {
  Stream& stream = Stream::Of(call.stream);
  const ContextScope scope(stream.gpu());
  Dnn& dnn = stream.dnn();
  const Convolution convolution = DescribeConvolution(result, tensors, given);
  if (convolution.dtype == KR_DTYPE_BFLOAT16 && stream.gpu().capability() < 80) {
    Fail(KR_ERROR_DECLINED, "cuDNN has bfloat16 from compute capability 8.0 on");
  }
  std::shared_ptr<const Dnn::Plan> plan;
  stream.gpu().RetryIfFull([&] { plan = dnn.PlanFor(convolution); });

  // The copies and the workspace may be dropped at once: only later work on this stream can reuse
  // their memory.
  std::array<Tensor, 3> copies;
  Operands ready = tensors;
  std::array<const void*, 4> addresses = {};
  for (size_t role = 0; role < tensors.size(); ++role) {
    if (!IsReadyForCudnn(tensors[role])) {
      copies[role] = NewContiguous(tensors[role]);
      ready[role] = copies[role].get();
      if (role != result) "strided_copy"_op.Invoke(copies[role], Borrow(tensors[role]));
    }
    addresses[role] = AddressOf(ready[role]);
  }
  Tensor workspace;
  if (const int64_t nbytes = Dnn::WorkspaceBytes(*plan); nbytes > 0) {
    workspace = NewTensor(call.device, MakeLayout(KR_DTYPE_UINT8, SizeVector{nbytes}));
    addresses[3] = AddressOf(workspace.get());
  }
  const bool is_biased = bias.tag != KR_NONE;
  if (is_biased) FillWithBias(ready[result], bias, RankOf(tensors[Role::kWeight]) - 2);
  stream.batcher().Call(dnn.CallOf(std::move(plan), addresses, is_biased));
  ++stream.gpu().counts().cudnn_calls;
  if (copies[result]) "strided_copy"_op.Invoke(Borrow(tensors[result]), copies[result]);
}

void Forward(KrCall& call, const KrValue* args, KrValue* results) {
  Convolve(call, Role::kOutput, {args[0].as.tensor, args[1].as.tensor, results[0].as.tensor},
           args[2], {args[3], args[4], args[5], args[6]});
}

void Transposed(KrCall& call, const KrValue* args, KrValue* results) {
  Convolve(call, Role::kImage, {results[0].as.tensor, args[1].as.tensor, args[0].as.tensor},
           args[2], {args[3], args[4], args[7], args[6]});
}

void WeightGradient(KrCall& call, const KrValue* args, KrValue* results) {
  Convolve(call, Role::kWeight, {args[0].as.tensor, results[0].as.tensor, args[1].as.tensor},
           kr_none(), {args[3], args[4], args[5], args[6]});
}

}  // namespace

void RegisterConvolutions(const Registrar& registrar) {
  constexpr uint64_t kReal = KR_DTYPE_BIT(KR_DTYPE_FLOAT16) | KR_DTYPE_BIT(KR_DTYPE_BFLOAT16) |
                             KR_DTYPE_BIT(KR_DTYPE_FLOAT32) | KR_DTYPE_BIT(KR_DTYPE_FLOAT64);
  for (const char* op : {"conv1d", "conv2d", "conv3d"}) {
    registrar.DeviceKernel(op, kDevice, 7, kKernel<Forward>, 0, kReal);
  }
  registrar.DeviceKernel("conv_transpose", kDevice, 8, kKernel<Transposed>, 0, kReal);
  registrar.DeviceKernel("conv_weight_gradient", kDevice, 7, kKernel<WeightGradient>, 0, kReal);
}

}  // namespace keyrail::cuda
