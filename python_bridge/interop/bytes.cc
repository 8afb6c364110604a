#include "python_bridge/interop/bytes.h"

#include "libs/contracts/keys.h"
#include "python_bridge/call/call.h"
#include "python_bridge/interop/asarray.h"

namespace keyrail::python {

PyRef RowMajorBytes(State& state, PyObject* tensor, PyObject* may_share) {
  const uint64_t autograd = keys::kAutograd.mask() | keys::kAutogradViews.mask();
  if (!IsTensor(state, tensor)) Fail(KR_ERROR_TYPE, "expected a tensor, not ", Quote(tensor));
  const KrTensor* x = TensorIn(tensor);
  PyRef read;
  if (((api->keys_active() | x->keys | x->storage->keys) & ~autograd) != 0 || !HasData(x)) {
    read = Call(state, "read_data"_op, x);  // A mode has to see it, and may hold the values itself.
    x = TensorIn(read);
  }
  const Py_ssize_t size = (Size(x->numel) * x->itemsize).raw();
  const bool is_mutable = may_share == Py_True;
  if (is_mutable && !read && size > 0 && IsHost(x->device) && IsContiguous(x)) {
    const SizeVector shape = {size};
    const KrLayout layout = MakeLayout(KR_DTYPE_UINT8, shape, {}, x->layout.offset * x->itemsize);
    return Wrap(state, NewView(x, layout, x->flags & KR_TENSOR_READ_ONLY));
  }

  PyRef bytes = PyRef::Adopt(is_mutable ? PyByteArray_FromStringAndSize(nullptr, size)
                                        : PyBytes_FromStringAndSize(nullptr, size));
  if (size == 0) return bytes;
  const DLTensor memory = {
      is_mutable ? PyByteArray_AsString(bytes.get()) : PyBytes_AsString(bytes.get()),
      {kDLCPU, 0},
      RankOf(x),
      ToDLDataType(DTypeOf(x)),
      const_cast<int64_t*>(x->layout.shape),
      nullptr,
      0};
  Tensor destination;
  Check(api->dlpack_import(&memory, 0, nullptr, nullptr, destination.Out()));
  const ExcludeScope no_modes(~uint64_t{0});
  Call(state, "copy_"_op, destination.get(), x);
  return bytes;
}

PyRef AdoptBytes(State& state, PyObject* bytearray) {
  if (!PyByteArray_CheckExact(bytearray) || api->keys_active() != 0) return None();
  std::optional<Imported> imported = ImportBuffer(state, bytearray, Copy::kNever);
  if (!imported) return None();
  TensorIn(imported->tensor)->storage->flags &= ~KR_STORAGE_IMPORTED;
  return std::move(imported->tensor);
}

}  // namespace keyrail::python
