// What tells one eager call from another.
#pragma once

#include <bit>
#include <cmath>

#include "adapter.h"

namespace keyrail::pytorch {

using Words = c10::SmallVector<int64_t, 48>;

inline std::string_view BytesOf(const Words& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size_in_bytes()};
}

// The arguments of one call, flattened in the order in which recipes.py flattens them.
class Signature {
 public:
  struct Number {
    int64_t bits;
    bool is_float;
  };

  Signature(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args, int64_t epoch) {
    const c10::FunctionSchema& schema = op.schema();
    kind_ = {std::bit_cast<int64_t>(&schema), epoch,
             static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
    FindDevice(args);
    for (size_t i = 0; i < args.size(); ++i) Add(args[i], schema.arguments()[i]);
  }

  // Equal for calls that differ in nothing but the elements of their tensors.
  Words Exact() const {
    Words words = kind_;
    for (const Number& number : numbers) words.push_back(number.bits);
    for (const at::Tensor& tensor : tensors) {
      const c10::IntArrayRef sizes = tensor.sizes();
      const c10::IntArrayRef strides = tensor.strides();
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        words.append({sizes[axis], sizes[axis] > 1 ? strides[axis] : 0});
      }
    }
    return words;
  }

  // Equal for calls that one symbolic graph might serve, because PyTorch lays their results out
  // alike and sees the same special cases.
  Words Family() const {
    Words words = kind_;
    for (const at::Tensor& tensor : tensors) {
      const c10::IntArrayRef sizes = tensor.sizes();
      const c10::IntArrayRef strides = tensor.strides();
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        int64_t inner_axes = 0;
        for (size_t other = 0; other < sizes.size(); ++other) {
          inner_axes += sizes[other] > 1 && strides[other] < strides[axis] ? 1 : 0;
        }
        words.push_back(sizes[axis] < 2 ? -1 - sizes[axis] : strides[axis] == 0 ? -3 : inner_axes);
      }
    }
    return words;
  }

  const KrDevice* device = nullptr;
  c10::SmallVector<at::Tensor, 6> tensors;  // All on `device`, with no pending signs.
  c10::SmallVector<Number, 8> numbers;
  std::optional<at::Generator> generator;
  bool is_traceable = true;

 private:
  enum Tag : int64_t { kTensor = 1000, kInt, kFloat, kFixed, kBool, kList, kText, kAbsent };

  void FindDevice(c10::ArrayRef<c10::IValue> args) {
    for (const c10::IValue& value : args) {
      if (value.isDevice() && value.toDevice().type() == kDeviceType) {
        device = DeviceAt(value.toDevice().index());
      }
      ForEachTorchTensor(value, [&](const at::Tensor& tensor) {
        if (device == nullptr && IsOnDevice(tensor)) device = DeviceAt(tensor.device().index());
      });
      if (device != nullptr) break;
    }
    TORCH_CHECK(device != nullptr, "Expected a tensor on a keyrail device, as the generator is");
    torch_device_ = TorchDevice(device);
    kind_.push_back(torch_device_.index());
  }

  void Add(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isTensor()) {
      AddTensor(value.toTensor(), argument);
    } else if (value.isInt()) {
      AddNumber({value.toInt(), false}, kInt);
    } else if (value.isScalar() && !value.isSymInt() && !value.isSymFloat() && !value.isSymBool()) {
      AddScalar(value.toScalar());
    } else if (value.isList()) {
      kind_.append({kList, std::ssize(value.toListRef())});
      for (const c10::IValue& item : value.toListRef()) Add(item, argument);
    } else if (value.isString()) {
      kind_.append({kText, std::ssize(value.toStringView())});
      kind_.append(value.toStringView().begin(), value.toStringView().end());
    } else {
      if (value.isGenerator()) generator = value.toGenerator();
      is_traceable &= value.isNone() || value.isGenerator() || value.isDevice();
      kind_.push_back(kAbsent);
    }
  }

  void AddNumber(Number number, Tag tag) {
    numbers.push_back(number);
    kind_.push_back(tag);
    if (tag == kFixed) kind_.push_back(number.bits);
  }

  void AddScalar(const c10::Scalar& scalar) {
    if (scalar.isFloatingPoint()) {
      // A graph takes a float as a fraction and an exponent, which only a normal one has.
      const double number = scalar.toDouble();
      AddNumber({std::bit_cast<int64_t>(number), true}, std::isnormal(number) ? kFloat : kFixed);
    } else if (scalar.isBoolean()) {
      kind_.append({kBool, scalar.toBool() ? 1 : 0});
    } else if (scalar.isComplex()) {
      const c10::complex<double> number = scalar.toComplexDouble();
      kind_.append({kText, -1, std::bit_cast<int64_t>(number.real()),
                    std::bit_cast<int64_t>(number.imag())});
    } else if (scalar.type() == c10::kLong) {
      AddNumber({scalar.toLong(), false}, kInt);
    } else {
      is_traceable = false;  // It is above the greatest int64.
    }
  }

  void AddTensor(const at::Tensor& tensor, const c10::Argument& argument) {
    if (!tensor.defined()) return kind_.push_back(kAbsent);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.is_cpu()) {
      return AddScalar(tensor.item());
    }
    kind_.append({kTensor, static_cast<int64_t>(tensor.scalar_type()), tensor.dim(),
                  static_cast<int64_t>(tensor.suggest_memory_format())});
    is_traceable &= KeyrailDType(tensor.scalar_type()) != KR_DTYPE_NONE;
    if (tensor.device() != torch_device_) {
      TORCH_CHECK(tensor.is_cpu() && MayComeFromCpu(tensor, argument),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  torch_device_, " and ", tensor.device(), "!");
      tensors.push_back(tensor.to(torch_device_));
    } else if (tensor.is_conj() || tensor.is_neg()) {  // Products are handed these as they are.
      is_traceable &= !IsWritten(argument);
      tensors.push_back(tensor.resolve_conj().resolve_neg());
    } else {
      tensors.push_back(tensor);
    }
  }

  // As on PyTorch's other devices: a single number, or the indices in `x[i]`.
  static bool MayComeFromCpu(const at::Tensor& tensor, const c10::Argument& argument) {
    if (IsWritten(argument)) return false;
    return tensor.dim() == 0 || *argument.type() == *c10::ListType::ofOptionalTensors();
  }

  Words kind_;
  c10::Device torch_device_{kDeviceType};
};

}  // namespace keyrail::pytorch
