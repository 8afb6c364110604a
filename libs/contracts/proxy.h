// What other plugins tell a trace, which is `keys::kProxy.top()`, because no operator shows it.
#pragma once

#include "libs/contracts/contract.h"
#include "libs/contracts/keys.h"

namespace keyrail::contracts {

using TensorNote = Contract<void(KrObject*, KrTensor*)>;

inline constinit const TensorNote kNoteLayout(
    "proxy::note_layout", {"trace", "x"},
    "Says that the function has read x's dtype, device or shape.");

inline constinit const TensorNote kNoteStrides("proxy::note_strides", {"trace", "x"},
                                               "Says that the function has read x's strides.");

inline constinit const TensorNote kNoteReadOnly(
    "proxy::note_read_only", {"trace", "x"},
    "Says that the function has read whether x is read-only.");

inline constinit const Contract<void(KrObject*, KrTensor*, KrTensor*)> kNoteOptionalCopy(
    "proxy::note_optional_copy", {"trace", "x", "copy"},
    "Says that eager shares x's memory, and makes no such copy, at sizes for which x is row-major. "
    "The graph guards against those only if the difference could show.");

inline constinit const TensorNote kNoteExposed(
    "proxy::note_exposed", {"trace", "x"},
    "Says that it matters which tensors share x's memory, for a reason that the trace cannot see, "
    "such as a write that a mode holds back.");

// Calls `visit(KrTensor*)` on each argument for which that matters in this call.
template <typename Visit>
void ForEachExposed(const KrCall& call, const KrValue* args, const Visit& visit) {
  if (HasTag(call.op, KR_OP_IN_PLACE_VIEW | KR_OP_USES_OFFSET)) {
    ForEachTensor(ArgsOf(call, args), visit);
  } else {
    ForEachWrittenTensor(*call.op->schema, args, visit);
  }
}

inline constinit const Contract<void(KrObject*)> kNoteDefaultDevice(
    "proxy::note_default_device", {"trace"}, "Says that the function has read the default device.");

inline constinit const Contract<bool(KrObject*, KrTensor*, KrTensor*)> kSharesStorage(
    "proxy::shares_storage", {"trace", "a", "b"},
    "Whether they would share a storage in eager. The graph guards the answer.");

inline constinit const Contract<void(const KrTensor*)> kNoteMapped(
    "proxy::note_mapped", {"x"},
    "Says that x's memory is a read-only mapping, which no trace should page in.");

inline constinit const Contract<void(KrObject*, KrObject*, int64_t)> kNoteVersion(
    "proxy::note_version", {"trace", "storage", "change"},
    "Says that a mode has added this to the storage's version, for writes that it holds back.");

inline constinit const Contract<void(KrObject*, bool)> kSetOpaque(
    "proxy::set_opaque", {"trace", "opaque"},
    "Whether a run of the graph refuses gradients. Autograd's services set it.");

}  // namespace keyrail::contracts
