// What other plugins ask of autograd.
#pragma once

#include "libs/contracts/contract.h"
#include "libs/contracts/keys.h"

namespace keyrail::contracts {

inline constinit const Contract<bool(const KrTensor*)> kRequiresGrad("autograd::requires_grad",
                                                                     {"x"},
                                                                     "Whether x has a history.");

inline constinit const Contract<bool(const KrTensor*)> kIsLeaf(
    "autograd::is_leaf", {"x"}, "Whether no recorded call gave x its value.");

inline constinit const Contract<void(TensorList, TensorList, TensorList, std::string_view)>
    kRecordOpaque(
        "autograd::record_opaque", {"results", "written", "inputs", "reason"},
        "Says that unrecorded work made the results and wrote to the others, from the inputs. A "
        "gradient that has to pass through it is an error, with this reason.");

inline constinit const Contract<void(KrTensor*)> kNoteExport(
    "autograd::note_export", {"x"},
    "Says that another library is about to get x's memory. A backward pass then fails if it "
    "needs elements that have changed.");

inline constinit const Contract<Value(const KrOp*, KrValue, KrValue, KrValue, KrValue)>
    kBuiltInDerivative("autograd::derivative", {"op", "args", "results", "grads", "needed"},
                       "The attribute `derivative` of the built-in operators.");

// Autograd's bit if this thread records calls, and otherwise 0.
inline uint64_t RecordingKey() { return keys::kAutograd.mask() & ~api->keys_exclude(0, 0); }

// Whether autograd would record a call that takes the tensor.
inline bool IsRecorded(const KrTensor* x) {
  const uint64_t key = (x->keys | x->storage->keys) & keys::kAutograd.mask();
  return key != 0 && RecordingKey() != 0 && kRequiresGrad(x);
}

}  // namespace keyrail::contracts
