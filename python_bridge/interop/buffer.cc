// Python's buffer protocol, in both directions.
#include <algorithm>
#include <bit>
#include <memory>

#include "libs/contracts/autograd.h"
#include "python_bridge/call/call.h"
#include "python_bridge/interop/asarray.h"
#include "python_bridge/tensor/tensor_slots.h"

namespace keyrail::python {
namespace {

// ---- Import

class BufferLoan final : public Loan {
 public:
  using Loan::Loan;
  ~BufferLoan() override {
    ParkIfEnded([&] { PyBuffer_Release(&view); });
  }

  Py_buffer view{};
};

struct Format {
  KrDType dtype;
  bool swapped;  // Its bytes are in the other order.
};

Format ParseFormat(const Py_buffer& view) {
  const std::string_view whole = view.format != nullptr ? view.format : "B";
  const size_t start = std::min(whole.find_first_not_of("@=<>!^"), whole.size());
  const std::string_view code = whole.substr(start);
  const auto is_one_of = [&](std::string_view letters) {
    return code.size() == 1 && letters.find(code[0]) != letters.npos;
  };
  if (code == "bfloat16" && view.itemsize == 2) return {KR_DTYPE_BFLOAT16, false};  // MLX's.
  uint8_t kind = kDLOpaqueHandle;
  if (is_one_of("efd")) kind = kDLFloat;
  if (is_one_of("bhilqn")) kind = kDLInt;
  if (is_one_of("BHILQN")) kind = kDLUInt;
  if (code == "?") kind = kDLBool;
  if (code == "Zf" || code == "Zd") kind = kDLComplex;
  const KrDType dtype = view.itemsize <= 16
                            ? FromDLDataType({kind, static_cast<uint8_t>(view.itemsize * 8), 1})
                            : KR_DTYPE_NONE;
  if (dtype == KR_DTYPE_NONE) Fail(KR_ERROR_TYPE, "no dtype has the buffer format '", whole, "'");
  const std::string_view foreign = std::endian::native == std::endian::little ? ">!" : "<";
  return {dtype, view.itemsize > 1 && foreign.find(whole[0]) != foreign.npos};
}

// The size of the numbers in an element: a complex one has two.
int PartSize(KrDType dtype) { return ItemSize(dtype) / (KindOf(dtype) == Kind::kComplex ? 2 : 1); }

// Why a tensor cannot describe the buffer as it lies, or null.
const char* ObstacleToSharing(const Py_buffer& view, Format format) {
  if (view.len == 0) return nullptr;
  if (format.swapped) return "its bytes are in the wrong order";
  for (int i = 0; i < view.ndim && view.strides != nullptr; ++i) {
    if (view.shape[i] > 1 && view.strides[i] % view.itemsize != 0) {
      return "its strides are not whole elements";
    }
  }
  const bool aligned = reinterpret_cast<uintptr_t>(view.buf) % PartSize(format.dtype) == 0;
  return aligned ? nullptr : "it is misaligned";
}

PyRef CopyBuffer(State& state, const Py_buffer& view, Format format) {
  PyRef tensor = NewHostTensor(state, format.dtype, Sizes(view.shape, view.ndim));
  if (view.len == 0) return tensor;
  auto* bytes = DataOf<std::byte>(TensorIn(tensor));
  const Py_ssize_t size = TensorIn(tensor)->numel * view.itemsize;
  Checked(PyBuffer_ToContiguous(bytes, &view, size, 'C'));
  const int part = PartSize(format.dtype);
  for (Py_ssize_t i = 0; format.swapped && i < size; i += part) {
    std::reverse(bytes + i, bytes + i + part);
  }
  return tensor;
}

// ---- Export

// What one export needs of its tensor, whose layout and storage may change afterwards.
struct Export {
  explicit Export(const KrTensor* tensor)
      : storage(Storage::Share(tensor->storage)),
        sizes(tensor->layout.shape, tensor->layout.shape + RankOf(tensor)) {
    for (const Size stride : StridesOf(tensor)) sizes.push_back((stride * tensor->itemsize).raw());
    api->storage_pin(storage.get(), 1);
  }
  ~Export() { api->storage_pin(storage.get(), -1); }

  Storage storage;
  std::vector<Py_ssize_t> sizes;  // The shape, then the strides in bytes.
};

constexpr const char* kFormats[kNumDTypes] = {nullptr, "?", "b", "h",     "i", "l", "B",  "H",
                                              "I",     "L", "e", nullptr, "f", "d", "Zf", "Zd"};
static_assert(sizeof(long) == 8);

// The order that the consumer insists on: 'C', 'F', 'A' for either, or 0.
char RequiredOrder(int flags) {
  const auto asks = [&](int request) { return (flags & request) == request; };
  if (asks(PyBUF_C_CONTIGUOUS) || !asks(PyBUF_STRIDES)) return 'C';
  if (asks(PyBUF_F_CONTIGUOUS)) return 'F';
  return asks(PyBUF_ANY_CONTIGUOUS) ? 'A' : 0;
}

int GetBuffer(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  return Boundary(StateOfTensor(self), "buffer", [&] {
    const KrTensor* tensor = TensorIn(self);
    const bool read_only = (tensor->flags & KR_TENSOR_READ_ONLY) != 0;
    const char* format = kFormats[DTypeOf(tensor)];
    if (!IsHost(tensor->device)) {
      Fail(KR_ERROR_BUFFER, "the tensor is on ", tensor->device->label, "; use x.numpy()");
    }
    if (format == nullptr)
      Fail(KR_ERROR_BUFFER, "no format describes ", DTypeName(DTypeOf(tensor)));
    if (read_only && (flags & PyBUF_WRITABLE) != 0)
      Fail(KR_ERROR_BUFFER, "the tensor is read-only");
    AnnounceExport(self);
    // NumPy converts an operand through a memoryview, which asks with these flags. MPI has others.
    if (flags == PyBUF_FULL_RO && contracts::IsRecorded(tensor)) {
      Fail(KR_ERROR_BUFFER, "the tensor requires a gradient, which a memoryview would lose; use ",
           "x.detach(), or read it under no_grad()");
    }

    auto exported = std::make_unique<Export>(tensor);
    const int rank = RankOf(tensor);
    *view = {};
    // Consumers take a null address for a failure, even with no elements.
    view->buf = tensor->numel > 0 ? kr_tensor_data(tensor) : exported.get();
    view->itemsize = tensor->itemsize;
    view->len = (Size(tensor->numel) * view->itemsize).raw();
    view->readonly = read_only;
    view->ndim = rank;
    view->format = (flags & PyBUF_FORMAT) != 0 ? const_cast<char*>(format) : nullptr;
    view->shape = rank > 0 ? exported->sizes.data() : nullptr;
    view->strides = rank > 0 ? view->shape + rank : nullptr;
    if (const char order = RequiredOrder(flags);
        order != 0 && !PyBuffer_IsContiguous(view, order)) {
      Fail(KR_ERROR_BUFFER, "the consumer needs contiguous memory, but the shape ", ShapeOf(tensor),
           " has the strides ", StridesOf(tensor));
    }
    if ((flags & PyBUF_STRIDES) != PyBUF_STRIDES) view->strides = nullptr;
    if ((flags & PyBUF_ND) == 0) {
      view->shape = nullptr;
      view->ndim = 1;
    }
    // Whoever insists on writing, as a receive in MPI does, outdates what autograd has saved.
    if ((flags & PyBUF_WRITABLE) != 0) {
      __atomic_fetch_add(&tensor->storage->version, 1, __ATOMIC_RELAXED);
    }
    view->internal = exported.release();
    view->obj = Py_NewRef(self);
    return 0;
  });
}

void ReleaseBuffer(PyObject* /*self*/, Py_buffer* view) {
  delete static_cast<Export*>(view->internal);
}

}  // namespace

std::optional<Imported> ImportBuffer(State& state, PyObject* object, Copy copy, KrDType dtype) {
  auto loan = std::make_unique<BufferLoan>(state.releases);
  Py_buffer& view = loan->view;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) {
    view.obj = nullptr;
    if (!PyErr_ExceptionMatches(PyExc_Exception)) ThrowPythonError();
    PyErr_Clear();
    return std::nullopt;
  }
  if (view.ndim > KR_MAX_RANK) Fail(KR_ERROR_VALUE, "a tensor has at most 64 dimensions");
  Format format = ParseFormat(view);
  if (dtype != KR_DTYPE_NONE && ItemSize(dtype) == view.itemsize) format.dtype = dtype;

  const char* obstacle = ObstacleToSharing(view, format);
  if (obstacle != nullptr && copy == Copy::kNever) {
    Fail(KR_ERROR_VALUE, "the array needs a copy because ", obstacle, ", but copy is False");
  }
  // Larger copies are left to the device's kernel, which is quicker.
  if (obstacle != nullptr || (copy == Copy::kAlways && view.ndim == 0)) {
    return Imported{CopyBuffer(state, view, format), true};
  }

  int64_t strides[KR_MAX_RANK];
  for (int i = 0; i < view.ndim && view.strides != nullptr; ++i) {
    strides[i] = view.strides[i] / view.itemsize;
  }
  const DLTensor source = {view.buf,   {kDLCPU, 0},
                           view.ndim,  ToDLDataType(format.dtype),
                           view.shape, view.strides != nullptr ? strides : nullptr,
                           0};
  Tensor tensor;
  Check(api->dlpack_import(&source, view.readonly != 0 ? KR_IMPORT_READ_ONLY : 0, Loan::Return,
                           static_cast<Loan*>(loan.get()), tensor.Out()));
  std::ignore = loan.release();
  state.releases.Drain();
  return Imported{Wrap(state, std::move(tensor))};
}

void AnnounceExport(PyObject* tensor) {
  State& state = StateOfTensor(tensor);
  Call(state, "share_data"_op, TensorIn(tensor));
  // Autograd saves aliases, so it has no use for a storage that only one tensor holds.
  if (kr_use_count(&TensorIn(tensor)->storage->object) > 1 && contracts::kNoteExport.IsProvided()) {
    const KrValue argument = kr_tensor(TensorIn(tensor));
    Dispatch(state, contracts::kNoteExport.op(), &argument, 1);
  }
}

void AddBufferSlots(std::vector<PyType_Slot>& slots) {
  slots.insert(slots.end(),
               {Slot(Py_bf_getbuffer, GetBuffer), Slot(Py_bf_releasebuffer, ReleaseBuffer)});
}

}  // namespace keyrail::python
