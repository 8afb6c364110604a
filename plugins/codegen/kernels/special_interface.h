// What the host and `ComputeSpecial` agree on. It is both C++ and the kernel language.
#pragma once

#include <cstdint>

namespace keyrail::codegen {

enum SpecialFunction : uint8_t {
  kBesselFunction,
  kAiryFunction,
  kZetaFunction,
  kIncompleteGammaFunction,
  kPolynomialFunction,
  kCommonDivisorFunction,
};

// The variant of kBesselFunction is twice one of these, plus the order.
enum BesselKind : uint8_t {
  kBesselJKind,
  kBesselYKind,
  kBesselIKind,
  kScaledBesselIKind,
  kBesselKKind,
  kScaledBesselKKind,
};

// The places in its `settings`. The operands and the result have one dtype.
enum SpecialSetting : uint8_t { kSpecialDTypeSetting, kSpecialVariantSetting };

}  // namespace keyrail::codegen
