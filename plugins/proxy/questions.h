// What a traced function has asked about tensors without calling an operator, such as `x.stride()`.
// The answers are built into the graph, so its guards have to cover them.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "libs/hash_table/hash_table.h"
#include "plugins/proxy/graph_names.h"

namespace keyrail::proxy {

// A source as it was when the trace first met it.
struct Origin {
  Tensor original;  // The program's tensor.
  Tensor as_found;  // A view like the one that calls see, which in fake mode is a twin.
  int64_t storage_bytes;
  WeakRef<KrTensor> seen;    // The very tensor that calls see.
  bool had_history = false;  // An input's, before the function.
  bool has_history = false;  // After it, other than a leaf's.
};

// It has a lock of its own, since Python may ask while the trace holds its lock. It leaves the
// graph alone until the end, when it is known which of the tensors were only temporaries.
class Questions {
 public:
  // Any question about a tensor needs the guards on its dtype, device, shape and strides.
  void NoteLayout(KrObject* trace, KrObject* fake_mode, KrTensor* tensor);
  // Those guards leave these two free.
  void NoteStrides(KrObject* trace, KrTensor* tensor);
  void NoteReadOnly(KrObject* trace, KrTensor* tensor);
  void NoteSharing(KrObject* trace, KrTensor* a, KrTensor* b);

  // Adds the guards, before the graph is sealed, and forgets the questions.
  void Answer(KrObject* trace, Graph& graph, std::span<const Origin> origins);

 private:
  // The trace knows no value for what functional mode hands the program, but a view has its base's
  // storage in every mode.
  struct Subject {
    ValueId value;
    WeakRef<KrStorage> storage;
  };
  // A tensor from outside the trace, which perhaps no call will be given.
  struct Stranger {
    WeakRef<KrTensor> tensor;
    WeakRef<KrStorage> twin_storage;
    Tensor as_found;  // With no data.
    bool read_only;
  };
  class Answerer;

  static Subject SubjectOf(KrObject* trace, KrTensor* tensor);

  std::mutex mutex_;
  std::vector<Stranger> strangers_;
  HashMap<const KrTensor*, size_t> stranger_index_;
  std::vector<Subject> strides_;
  std::vector<Subject> read_only_;
  std::vector<std::pair<Subject, Subject>> sharing_;
  std::vector<Tensor> kept_;
};

}  // namespace keyrail::proxy
