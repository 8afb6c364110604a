// How far rounding may take one call's results, and a way to imitate that on the CPU.
// docs/reference/watching.md gives the reasons.
#pragma once

#include <cstdint>
#include <random>

#include "plugins/verify/program.h"

namespace keyrail::verify {

// Reads the elements of a host tensor with an inexact dtype.
class Numbers {
 public:
  explicit Numbers(const KrTensor* tensor);
  Number operator[](int64_t position) const { return load_(ElementAt(tensor_, position)); }

 private:
  const KrTensor* tensor_;
  Number (*load_)(const uint8_t* address);
};

// The error that each element of one tensor may have. By default that is none.
struct Leeway {
  bool IsNone() const { return stored.epsilon == 0; }
  double For(Number exact) const;

  double relative = 0;
  double floor = 0;  // An element that is smaller may have the error of one that is this large.
  Precision stored = {};
  double flushed = 0;  // A device may take anything smaller for zero.
};

// Whether the step adds up terms that may cancel, so that its results do not show their size.
bool MayCancel(const Step& step);

Leeway LeewayOf(const Step& step, std::span<const KrValue> args, const KrTensor* result,
                bool may_round);
// For what the step's `invariants` gave.
Leeway LeewayOfInvariant(const Step& step, const KrTensor* invariant);

// Moves elements up or down at random. One seed always gives the same moves.
class Shaker {
 public:
  explicit Shaker(uint64_t seed) : random_(seed) {}

  // By all of their leeway.
  void ShakeResult(const KrTensor* result, const Leeway& leeway);
  // Replaces the operands of a step that MayCancel by copies, moved as rounding may move a term.
  void ShakeOperands(const Step& step, Arguments& args);

 private:
  template <typename Amount>
  void Shake(const KrTensor* tensor, const Amount& amount);

  std::mt19937_64 random_;
};

}  // namespace keyrail::verify
