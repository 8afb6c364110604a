// What other plugins ask of autocast.
#pragma once

#include "libs/contracts/contract.h"
#include "libs/contracts/keys.h"

namespace keyrail::contracts {

inline constinit const Contract<std::optional<KrDType>()> kAutocastDType(
    "autocast::current_dtype", {},
    "The half type of this thread's matrix products, or none if it casts nothing.");

}  // namespace keyrail::contracts
