// Attention as a language model calls it for each new token: a few queries, and a cache of keys.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::cpu {

// Takes the arguments of scaled_dot_product_attention. False if the call does not suit or a result
// is not finite, and then `out` holds garbage.
bool AttendWithFewQueries(const KrValue* args, const KrTensor* out);

}  // namespace keyrail::cpu
