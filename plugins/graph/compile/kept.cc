#include "plugins/graph/compile/kept.h"

namespace keyrail::graph {

Tensor KeptValue::PlainCopy(const KrTensor* tensor) const {
  KrLayout layout = tensor->layout;
  layout.offset = 0;
  Tensor plain = NewTensor(tensor->device, layout);
  Ref<KrStream> stream;
  if (is_asynchronous) {
    Check(api->stream_current(tensor->device, stream.Out()));
    // Copying no bytes tells the host that the stream is about to use the storage.
    Check(api->storage_copy(plain->storage, 0, plain->storage, 0, 0));
  }
  Check(restore(data, tensor, plain.get(), stream ? stream->handle : nullptr));
  return plain;
}

void KeptValue::Restore(const KrTensor* tensor) const {
  if (tensor->numel == 0) return;
  const Tensor plain = PlainCopy(tensor);
  Check(api->storage_copy(tensor->storage, tensor->layout.offset * tensor->itemsize, plain->storage,
                          0, plain->storage->nbytes));
}

}  // namespace keyrail::graph
