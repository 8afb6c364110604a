// DLPack import and export.
#pragma once

#include "keyrail/sdk/object.h"

namespace keyrail::core {

Tensor ImportDLTensor(const DLTensor& source, uint32_t flags, void (*release)(void*),
                      void* context);
// Null unless we made `managed`.
Tensor RecognizeExport(const void* managed, bool versioned);
DLManagedTensorVersioned* ExportVersioned(const KrTensor* tensor, uint64_t flags);
DLManagedTensor* ExportLegacy(const KrTensor* tensor);

}  // namespace keyrail::core
