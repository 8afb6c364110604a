// Imports an arbitrary DLTensor, and checks the result against arithmetic that cannot overflow.
#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "keyrail/sdk/call.h"
#include "tests/hardening/fuzzing.h"

namespace keyrail::test {
namespace {

using Wide = __int128;

constexpr int64_t kMemoryBytes = 2048;
constexpr int64_t kMostElementsRead = 512;

void Verify(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

// Gives zeros once the bytes run out.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  uint8_t Byte() { return at_ < bytes_.size() ? bytes_[at_++] : 0; }

  // Mostly a small number from `lowest` up, sometimes one near a power of two, or any at all.
  int64_t Number(int lowest, int count) {
    const uint8_t kind = Byte();
    if (kind < 232) return lowest + kind % count;
    uint64_t bits = 0;
    if (kind < 248) {
      bits = uint64_t{1} << (Byte() % 64);
      bits = ((kind & 4) != 0 ? -bits : bits) + kind % 4 - 2;
    } else {
      for (int i = 248; i <= kind; ++i) bits = bits << 8 | Byte();
    }
    return static_cast<int64_t>(bits);
  }

 private:
  std::string_view bytes_;
  size_t at_ = 0;
};

struct Foreign {
  explicit Foreign(std::string_view bytes) : memory(kMemoryBytes) {
    Reader reader(bytes);
    for (int64_t i = 0; i < kMemoryBytes; ++i) memory[i] = static_cast<uint8_t>(i * 37 + i / 256);
    flags = reader.Byte() % 4;
    const uint8_t dtype = reader.Byte();
    dl.dtype = dtype < 240 ? ToDLDataType(1 + dtype % (kNumDTypes - 1))
                           : DLDataType{reader.Byte(), reader.Byte(), reader.Byte()};
    const uint8_t oddities = reader.Byte();
    dl.device = {kDLCPU, 0};
    if (oddities >= 248) {
      const auto type = static_cast<int32_t>(reader.Number(0, 20));
      std::memcpy(&dl.device.device_type, &type, sizeof(type));
      dl.device.device_id = static_cast<int32_t>(reader.Number(-1, 4));
    }
    dl.data = memory.data() + kMemoryBytes / 2;
    if (oddities % 16 == 1) dl.data = reinterpret_cast<void*>(reader.Number(0, 1));
    dl.byte_offset = oddities % 4 == 2 ? reader.Number(0, 64) : 0;
    dl.ndim = static_cast<int32_t>(reader.Number(0, oddities % 16 == 3 ? 70 : 5));
    for (int i = 0; i < std::min(dl.ndim, KR_MAX_RANK); ++i) {
      shape.push_back(reader.Number(0, 5));
      strides.push_back(reader.Number(-12, 25));
    }
    dl.shape = oddities % 32 == 4 ? nullptr : shape.data();
    dl.strides = oddities % 8 == 5 ? nullptr : strides.data();
  }

  // Where each element starts in `memory`, in row-major order. Empty unless they are few and all
  // lie inside, as they do if the producer tells the truth.
  std::vector<int64_t> Places() const {
    if (dl.ndim != std::ssize(shape) || dl.shape == nullptr) return {};
    const int itemsize = dl.dtype.bits / 8;
    std::vector<Wide> places = {Wide{reinterpret_cast<uintptr_t>(dl.data)} + dl.byte_offset -
                                reinterpret_cast<uintptr_t>(memory.data())};
    for (int axis = dl.ndim - 1; axis >= 0; --axis) {
      const int64_t inner = std::ssize(places);
      if (shape[axis] <= 0 || shape[axis] > kMostElementsRead / inner) return {};
      const Wide step = Wide{dl.strides != nullptr ? strides[axis] : inner} * itemsize;
      for (int64_t i = inner; i < inner * shape[axis]; ++i)
        places.push_back(places[i - inner] + step);
    }
    const auto inside = [&](Wide place) { return place >= 0 && place + itemsize <= kMemoryBytes; };
    if (!std::ranges::all_of(places, inside)) return {};
    return {places.begin(), places.end()};
  }

  DLTensor dl = {};
  uint32_t flags;
  std::vector<uint8_t> memory;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int releases = 0;
};

// Every byte that the layout can reach has to lie in the storage.
void CheckBounds(const KrTensor* tensor) {
  if (tensor->numel == 0) return;
  Wide lowest = tensor->layout.offset;
  Wide highest = lowest;
  for (int i = 0; i < RankOf(tensor); ++i) {
    const Wide reach = Wide{tensor->layout.shape[i] - 1} * tensor->layout.strides[i];
    (reach < 0 ? lowest : highest) += reach;
  }
  Verify(lowest >= 0 && (highest + 1) * tensor->itemsize <= tensor->storage->nbytes,
         "the tensor reaches outside its storage");
}

// It asks only the shape rule, which touches no memory.
bool IsWritable(const Tensor& tensor) {
  const KrValue args[] = {Borrow(tensor), kr_bool(0)};
  KrError* error = api->infer("copy_"_op.get(), args, nullptr, Value().Out());
  if (error == nullptr) return true;
  Verify(Error(error).code() == KR_ERROR_VALUE, "a write gave an error of another kind");
  return false;
}

void CheckElements(const Tensor& tensor, const Foreign& foreign, std::vector<int64_t> places) {
  // Only 0 and 1 are bools, so other bytes need not survive a copy.
  const size_t itemsize = DTypeOf(tensor.get()) != KR_DTYPE_BOOL ? tensor->itemsize : 0;
  const Tensor dense = "read_data"_op(tensor);
  Verify(dense->numel == std::ssize(places), "the count of elements is wrong");
  for (size_t i = 0; i < places.size(); ++i) {
    const char* element = DataOf<char>(dense.get()) + i * itemsize;
    Verify(std::memcmp(element, &foreign.memory[places[i]], itemsize) == 0, "an element is wrong");
  }
  std::ranges::sort(places);
  const bool repeats = std::ranges::adjacent_find(places) != places.end();
  const bool is_shared = (tensor->storage->flags & KR_STORAGE_IMPORTED) != 0;
  const bool read_only = is_shared && (foreign.flags & KR_IMPORT_READ_ONLY) != 0;
  Verify(IsWritable(tensor) == (!repeats && !read_only), "a write is wrongly allowed or refused");
}

void CheckExport(const Tensor& tensor) {
  DLManagedTensorVersioned* managed = nullptr;
  Check(api->dlpack_export(tensor.get(), 0, &managed));
  Tensor back;
  Check(api->dlpack_import(&managed->dl_tensor, 0, nullptr, nullptr, back.Out()));
  Verify(tensor->numel == 0 || api->tensor_overlap(tensor.get(), back.get()) == KR_OVERLAP_SAME,
         "an export names other elements");
  managed->deleter(managed);
}

}  // namespace

bool TryDLPackImport(std::string_view bytes) {
  Foreign foreign(bytes);
  const std::vector<int64_t> places = foreign.Places();
  // No consumer can tell that an address is a lie, so nothing may read through one.
  if (places.empty()) foreign.flags &= ~KR_IMPORT_MAY_COPY;

  Tensor tensor;
  const auto release = [](void* context) { ++static_cast<Foreign*>(context)->releases; };
  if (KrError* error =
          api->dlpack_import(&foreign.dl, foreign.flags, release, &foreign, tensor.Out())) {
    Verify(Error(error).code() == KR_ERROR_BUFFER, "a refusal is of another kind");
    Verify(foreign.releases == 0, "a refused tensor was released");
    return false;
  }
  CheckBounds(tensor.get());
  CheckExport(tensor);
  if (places.empty()) {
    IsWritable(tensor);
  } else {
    CheckElements(tensor, foreign, places);
  }
  tensor = nullptr;
  Verify(foreign.releases == 1, "the memory was not released exactly once");
  return true;
}

}  // namespace keyrail::test
