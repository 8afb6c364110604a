// What the motifs of a random program are written with: seeded choices, inputs and calls.
//
// Compilers evaluate a function's arguments in different orders, but braces from left to right. So
// that a seed gives the same program everywhere, draw in at most one argument of any other call.
#pragma once

#include <initializer_list>

#include "conformance/graphs/program.h"

namespace keyrail::conformance {

class Author {
 public:
  explicit Author(uint64_t seed) : choices_(seed) {}

  int64_t Int(int64_t low, int64_t high) { return choices_.Int(low, high); }  // Both inclusive.
  bool OneIn(int count) { return Int(1, count) == 1; }
  template <typename T>
  T Pick(std::initializer_list<T> options) {
    return options.begin()[Int(0, std::ssize(options) - 1)];
  }
  samples::Ints Permutation(int64_t count) { return choices_.Permutation(count); }

  // An activation, in any layout that can be written to.
  samples::Array Input(const samples::Shape& shape, samples::DType dtype,
                       samples::Spread spread = samples::kUsual);
  samples::Array RowMajorInput(const samples::Shape& shape, samples::Spread spread);  // Of float32.
  // Its products of this `depth` keep the size of their inputs.
  samples::Array Weight(const samples::Shape& shape, samples::DType dtype, int64_t depth = 1,
                        samples::Spread spread = samples::kUsual);

  // Each makes the call on the host, and adds it to the program. See Program::Call::rounds.
  samples::Array Call(const char* op, const samples::Args& args);
  samples::Array Exact(const char* op, const samples::Args& args);

  // The floating-point results so far.
  const samples::Arrays& results() const { return results_; }
  void Output(const samples::Array& x);
  Program Finish() { return std::move(program_); }

 private:
  samples::Array Declare(Program::Input input);
  samples::Array Record(const char* op, const samples::Args& args, bool rounds);

  samples::Random choices_;
  Program program_;
  samples::Arrays results_;
};

}  // namespace keyrail::conformance
