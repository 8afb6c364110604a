// PyTorch's allocator for the device, and the passage of tensors between the two libraries.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

// PyTorch compares and offsets addresses, which a device's handles need not be. So each storage
// gets a range of made-up ones, which no host memory has.
constexpr int kOffsetBits = 40;
constexpr uint64_t kFirstAddress = uint64_t{1} << 62;
constexpr uint64_t kMostRanges = kFirstAddress >> kOffsetBits;

struct AddressRange {
  uint64_t start;
  Storage storage = nullptr;
  int64_t users = 0;
};

struct AddressSpace {
  std::mutex mutex;
  std::deque<AddressRange> ranges;
  std::vector<AddressRange*> unused;
  ska::flat_hash_map<KrStorage*, AddressRange*> by_storage;
};

void ReleaseRange(void* context) {
  auto& space = Immortal<AddressSpace>();
  auto* range = static_cast<AddressRange*>(context);
  Storage last;  // It dies after the lock has been released.
  const std::lock_guard lock(space.mutex);
  if (--range->users > 0) return;
  last = std::move(range->storage);
  space.by_storage.erase(last.get());
  space.unused.push_back(range);
}

c10::DataPtr PointerTo(KrStorage* storage) {
  const c10::Device device = TorchDevice(storage->device);
  if (storage->nbytes >> kOffsetBits != 0) Fail(KR_ERROR_MEMORY, "a storage has at most 1 TiB");
  auto& space = Immortal<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  if (space.unused.empty()) {
    const uint64_t count = space.ranges.size();
    if (count == kMostRanges) Fail(KR_ERROR_MEMORY, "there are ", count, " storages already");
    space.unused.push_back(&space.ranges.emplace_back(kFirstAddress + (count << kOffsetBits)));
  }
  const auto [entry, is_new] = space.by_storage.emplace(storage, space.unused.back());
  AddressRange* range = entry->second;
  if (is_new) {
    space.unused.pop_back();
    range->storage = Storage::Share(storage);
  }
  ++range->users;
  return {reinterpret_cast<void*>(range->start), range, ReleaseRange, device};
}

struct Place {
  KrStorage* storage;
  uint64_t offset;
};

Place PlaceAt(const void* pointer) {
  const uint64_t address = reinterpret_cast<uint64_t>(pointer);
  const uint64_t number = (address - kFirstAddress) >> kOffsetBits;
  auto& space = Immortal<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  TORCH_CHECK(number < space.ranges.size() && space.ranges[number].storage,
              "the tensor's memory is not Keyrail's");
  return {space.ranges[number].storage.get(), address - space.ranges[number].start};
}

// Only a slice of a storage needs the search.
Place PlaceOf(const c10::DataPtr& pointer) {
  const auto* range = pointer.cast_context<AddressRange>(ReleaseRange);
  return range != nullptr ? Place{range->storage.get(), 0} : PlaceAt(pointer.get());
}

c10::DataPtr Allocate(const KrDevice* device, size_t nbytes) {
  Storage storage;
  Check(api->storage_new(device, static_cast<KrSize>(nbytes), 0, storage.Out()));
  return PointerTo(storage.get());
}

void CopyBytes(Place to, Place from, size_t nbytes) {
  Check(api->storage_copy(to.storage, to.offset, from.storage, from.offset, nbytes));
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    return ForPyTorch([&] { return Allocate(DeviceAt(-1), nbytes); });
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    ForPyTorch([&] { CopyBytes(PlaceAt(to), PlaceAt(from), nbytes); });
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (c10::DeviceIndex index = 0; index < DeviceCount(); ++index) {
      ForPyTorch([&] { Check(api->memory_empty_cache(DeviceAt(index))); });
    }
  }
  // Keyrail itself notes every stream that uses a storage.
  void recordStream(const c10::DataPtr& /*pointer*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    KrMemoryStats ours{};
    ours.size = sizeof(ours);
    ForPyTorch([&] { Check(api->memory_stats(DeviceAt(index), &ours)); });
    const auto set = [](auto& by_pool, uint64_t current, uint64_t peak) {
      auto& all = by_pool[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
      all.current = static_cast<int64_t>(current);
      all.peak = static_cast<int64_t>(peak);
    };
    c10::CachingDeviceAllocator::DeviceStats theirs;
    set(theirs.allocated_bytes, ours.allocated_bytes, ours.peak_bytes);
    set(theirs.active_bytes, ours.allocated_bytes, ours.peak_bytes);
    set(theirs.requested_bytes, ours.allocated_bytes, ours.peak_bytes);
    set(theirs.reserved_bytes, ours.reserved_bytes, std::max(ours.reserved_bytes, ours.peak_bytes));
    return theirs;
  }
  void resetPeakStats(c10::DeviceIndex index) override { api->memory_reset_peak(DeviceAt(index)); }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}  // None is reported.
};

// By KrDType.
constexpr c10::ScalarType kTorchTypes[kNumDTypes] = {c10::ScalarType::Undefined,
                                                     c10::kBool,
                                                     c10::kChar,
                                                     c10::kShort,
                                                     c10::kInt,
                                                     c10::kLong,
                                                     c10::kByte,
                                                     c10::kUInt16,
                                                     c10::kUInt32,
                                                     c10::kUInt64,
                                                     c10::kHalf,
                                                     c10::kBFloat16,
                                                     c10::kFloat,
                                                     c10::kDouble,
                                                     c10::kComplexFloat,
                                                     c10::kComplexDouble,
                                                     c10::kFloat8_e4m3fn,
                                                     c10::kFloat8_e5m2};

KrDType DTypeOrBits(const c10::TensorImpl& tensor) {
  const KrDType dtype = KeyrailDType(tensor.dtype().toScalarType());
  if (dtype != KR_DTYPE_NONE) return dtype;
  return FromDLDataType({kDLUInt, static_cast<uint8_t>(8 * tensor.itemsize()), 1});
}

Tensor ImportFromCpu(const c10::TensorImpl& tensor) {
  const DLTensor source = {const_cast<void*>(tensor.data()),
                           {kDLCPU, 0},
                           static_cast<int32_t>(tensor.dim()),
                           ToDLDataType(DTypeOrBits(tensor)),
                           const_cast<int64_t*>(tensor.sizes().data()),
                           const_cast<int64_t*>(tensor.strides().data()),
                           0};
  auto owner = std::make_unique<c10::Storage>(tensor.storage());
  const auto release = [](void* context) { delete static_cast<c10::Storage*>(context); };
  Tensor imported;
  Check(api->dlpack_import(&source, KR_IMPORT_MAY_COPY, release, owner.get(), imported.Out()));
  std::ignore = owner.release();
  return imported;
}

}  // namespace

c10::Allocator* Allocator() { return &Immortal<DeviceAllocator>(); }

void ResizeStorage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  ForPyTorch([&] {
    c10::DataPtr pointer = Allocate(DeviceAt(storage.device().index()), nbytes);
    if (const size_t kept = std::min(nbytes, storage.nbytes()); kept > 0) {
      CopyBytes(PlaceOf(pointer), PlaceOf(storage.data_ptr()), kept);
    }
    storage.set_data_ptr_noswap(std::move(pointer));
    storage.set_nbytes(nbytes);
  });
}

KrDType KeyrailDType(c10::ScalarType type) {
  const auto* found = std::ranges::find(kTorchTypes, type);
  return found != std::end(kTorchTypes) ? static_cast<KrDType>(found - kTorchTypes) : KR_DTYPE_NONE;
}

Tensor ToKeyrail(const c10::TensorImpl& tensor) {
  if (tensor.is_cpu()) return ImportFromCpu(tensor);
  KeepBackwardOnThisThread();
  const Place place = PlaceOf(tensor.storage().data_ptr());
  const auto itemsize = static_cast<uint64_t>(tensor.itemsize());
  TORCH_CHECK(place.offset % itemsize == 0, "the tensor's memory is misaligned");
  const KrSize offset = tensor.storage_offset() + static_cast<KrSize>(place.offset / itemsize);
  const KrLayout layout = {static_cast<int32_t>(tensor.dim()), DTypeOrBits(tensor),
                           tensor.sizes().data(), tensor.strides().data(),
                           tensor.numel() > 0 ? offset : 0};
  Tensor view;
  Check(api->tensor_view(place.storage, &layout, 0, view.Out()));
  return view;
}

at::Tensor ToTorch(const KrTensor* tensor) {
  if (!HasData(tensor)) Fail(KR_ERROR_DATA_DEPENDENT, "PyTorch cannot take a tensor with no data");
  const KrLayout& layout = tensor->layout;
  c10::Storage storage(c10::Storage::use_byte_size_t(),
                       static_cast<size_t>(tensor->storage->nbytes), PointerTo(tensor->storage),
                       Allocator(), /*resizable=*/true);
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(kDeviceKey),
      c10::scalarTypeToTypeMeta(kTorchTypes[layout.dtype]));
  const auto rank = static_cast<size_t>(layout.ndim);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef(layout.shape, rank), c10::IntArrayRef(layout.strides, rank), layout.offset);
  return result;
}

}  // namespace keyrail::pytorch
