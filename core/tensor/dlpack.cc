#include "core/tensor/dlpack.h"

#include <cstring>
#include <memory>

#include "core/device/device.h"
#include "core/tensor/tensor.h"

namespace keyrail::core {
namespace {

// Holds its own view, so that later changes to the tensor's layout do not reach the consumer.
template <typename Managed>
struct Export {
  Managed managed = {};
  Tensor view;

  static void Delete(Managed* managed) {
    const std::unique_ptr<Export> self(static_cast<Export*>(managed->manager_ctx));
    PinStorage(self->view->storage, -1);
  }

  static Managed* Make(const KrTensor* tensor) {
    if (!HasData(tensor)) Fail(KR_ERROR_BUFFER, "cannot export a tensor that has no data");
    auto self = std::make_unique<Export>();
    self->view = MakeView(tensor->storage, tensor->layout, tensor->flags);
    DLTensor& dl = self->managed.dl_tensor = self->view->dl;
    // Some consumers ignore byte_offset.
    if (dl.device.device_type == kDLCPU || dl.device.device_type == kDLCUDA) {
      dl.data = tensor->numel > 0 ? kr_tensor_data(tensor) : dl.data;
      dl.byte_offset = 0;
    }
    self->managed.manager_ctx = self.get();
    self->managed.deleter = Delete;
    PinStorage(tensor->storage, 1);
    return &self.release()->managed;
  }

  static Tensor Recognize(const void* pointer) {
    const auto* managed = static_cast<const Managed*>(pointer);
    if (managed->deleter != Delete) return nullptr;
    const KrTensor* view = static_cast<const Export*>(managed->manager_ctx)->view.get();
    return MakeView(view->storage, view->layout, view->flags);
  }
};

// A view of the layout that starts at its lowest byte, on a storage with no data that just fits.
Tensor Describe(const DLTensor& source, const KrDevice* device) {
  const KrDType dtype = FromDLDataType(source.dtype);
  if (dtype == KR_DTYPE_NONE) {
    Fail(KR_ERROR_BUFFER, "the DLPack dtype (code ", source.dtype.code, ", ", source.dtype.bits,
         " bits, ", source.dtype.lanes, " lanes) is not supported");
  }
  if (source.ndim < 0 || source.ndim > KR_MAX_RANK) {
    Fail(KR_ERROR_BUFFER, "a tensor has 0 to 64 dimensions, not ", source.ndim);
  }
  if (source.ndim > 0 && source.shape == nullptr) Fail(KR_ERROR_BUFFER, "the shape is null");
  try {
    bool empty = false;
    for (int i = 0; i < source.ndim; ++i) {
      if (source.shape[i] < 0) Fail(KR_ERROR_BUFFER, "size ", source.shape[i], " is negative");
      empty |= source.shape[i] == 0;
    }
    Size offset = 0;
    for (int i = 0; i < source.ndim && source.strides != nullptr; ++i) {
      const int64_t stride = source.strides[i];
      if (stride < KR_SIZE_MIN) Fail(KR_ERROR_BUFFER, "stride ", stride, " overflows");
      if (stride < 0 && !empty) offset += Size(source.shape[i] - 1) * -stride;
    }
    return MakeTensor(device, {source.ndim, dtype, source.shape, source.strides, offset.raw()},
                      KR_STORAGE_NO_DATA);
  } catch (const Error& error) {
    Fail(error.code() == KR_ERROR_VALUE ? KR_ERROR_BUFFER : error.code(), error.what());
  }
}

}  // namespace

Tensor ImportDLTensor(const DLTensor& source, uint32_t flags, void (*release)(void*),
                      void* context) {
  const KrDevice* device = DeviceForDLPack(source.device);
  if (!HasAddresses(device)) {
    Fail(KR_ERROR_BUFFER, "cannot import another library's memory on ", device->label,
         ": its handles are not addresses");
  }
  CheckDevice(device);
  Tensor tensor = Describe(source, device);
  KrStorage* storage = tensor->storage;
  const auto nbytes = static_cast<uint64_t>(storage->nbytes);

  uintptr_t lowest = 0;
  if (nbytes > 0) {
    uintptr_t end = 0;
    if (source.data == nullptr) Fail(KR_ERROR_BUFFER, "the data pointer is null");
    if (__builtin_add_overflow(reinterpret_cast<uintptr_t>(source.data), source.byte_offset,
                               &lowest) ||
        __builtin_sub_overflow(lowest, tensor->dl.byte_offset, &lowest) ||
        __builtin_add_overflow(lowest, nbytes, &end)) {
      Fail(KR_ERROR_BUFFER, "the span of ", nbytes, " bytes overflows the address space");
    }
  }

  const uint32_t alignment =
      tensor->itemsize / (KindOf(DTypeOf(tensor.get())) == Kind::kComplex ? 2 : 1);
  if (lowest % alignment != 0) {
    if ((flags & KR_IMPORT_MAY_COPY) == 0 || !IsHost(device)) {
      Fail(KR_ERROR_BUFFER, "the ", DTypeName(DTypeOf(tensor.get())), " data is not aligned to ",
           alignment, " bytes, so it cannot be shared");
    }
    AllocateResult(tensor.get());
    std::memcpy(storage->data, reinterpret_cast<void*>(lowest), nbytes);
    if (release != nullptr) release(context);
    return tensor;
  }

  tensor->dl.data = storage->data = reinterpret_cast<void*>(lowest);
  storage->address = lowest;
  storage->flags = KR_STORAGE_IMPORTED;
  Impl(storage).owner = {nullptr, release, context};
  if ((flags & KR_IMPORT_READ_ONLY) != 0) tensor->flags |= KR_TENSOR_READ_ONLY;
  return tensor;
}

Tensor RecognizeExport(const void* managed, bool versioned) {
  return versioned ? Export<DLManagedTensorVersioned>::Recognize(managed)
                   : Export<DLManagedTensor>::Recognize(managed);
}

DLManagedTensorVersioned* ExportVersioned(const KrTensor* tensor, uint64_t flags) {
  const bool read_only = (tensor->flags & KR_TENSOR_READ_ONLY) != 0;
  DLManagedTensorVersioned* managed = Export<DLManagedTensorVersioned>::Make(tensor);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = flags | (read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0);
  if ((flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) {
    static_cast<Export<DLManagedTensorVersioned>*>(managed->manager_ctx)->view->flags |=
        KR_TENSOR_READ_ONLY;
  }
  return managed;
}

DLManagedTensor* ExportLegacy(const KrTensor* tensor) {
  if ((tensor->flags & KR_TENSOR_READ_ONLY) != 0) {
    Fail(KR_ERROR_BUFFER, "the legacy DLPack form cannot say that a tensor is read-only");
  }
  return Export<DLManagedTensor>::Make(tensor);
}

}  // namespace keyrail::core
