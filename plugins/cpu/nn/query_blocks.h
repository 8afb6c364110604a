// What attention and its gradient share when the operands are ordinary numbers. Both take a block
// of queries at a time, and hold only its scores.
#pragma once

#include <initializer_list>
#include <vector>

#include "libs/loops/scores.h"
#include "plugins/cpu/nn/dense.h"

namespace keyrail::cpu {

// One call, from the arguments of scaled_dot_product_attention.
class AttentionCall {
 public:
  static constexpr int kMostTensors = 10;
  // Places among the tensors. The caller's own follow.
  enum : uint8_t { kQuery, kKey, kValue, kMask, kFirstOwn };

  // A further tensor, or null: a matrix for each head of the queries or keys, or else a vector for
  // each head of the queries. The first has the shape of attention's result.
  struct Other {
    const KrTensor* tensor;
    bool is_like_keys = false;
    bool is_vector = false;
  };
  // A matrix for each tensor. That of a null tensor has no data, and a vector is one row.
  using Head = std::array<Matrix, kMostTensors>;

  AttentionCall(const KrValue* args, KrDType computed, std::initializer_list<Other> others);

  // Whether nothing is empty, and all the masks amount to one that is added.
  bool SuitsBlocks(bool for_gradient) const;

  // The same with only one mask and no fill, and for whole vectors of float32 or a half type.
  bool SuitsFewQueries() const;

  // Heads of keys and values, and the heads of queries that each of them serves.
  int64_t groups() const { return groups_.count(); }
  int64_t members() const { return members_.count(); }
  Head HeadAt(int64_t group, int64_t member) const;

  int64_t queries() const { return first_[kQuery].rows; }
  int64_t keys() const { return first_[kKey].rows; }
  int64_t height() const { return EvenPart(queries(), 64, 16); }  // Of a block.
  int64_t blocks() const { return CeilDiv(queries(), height()); }
  int64_t BlockWork() const {
    return (1 + height() / 8) * keys() * (first_[kKey].cols + first_[kValue].cols + 8);
  }

  KrDType dtype;
  double scale;
  bool is_causal;
  double fill;
  bool adds_fill;
  bool zeroes_blind_rows;
  bool has_bias;  // It takes the mask's place among the tensors, but no fill replaces it.

 private:
  bool has_mask_and_bias_;
  bool has_result_;
  Head first_{};
  Nest<kMostTensors> groups_;
  Nest<kMostTensors> members_;
};

// One thread's scores. Its methods are false if they meet a number that is not finite, or so large
// that a score might not be. It then matters how a score is hidden, and none may be left out.
class BlockScorer {
 public:
  // Finds the products of the block's queries with the keys that can have a weight.
  bool Multiply(const AttentionCall& call, const AttentionCall::Head& head, int64_t block);
  // Turns the products into weights. `log_totals` may have no data.
  bool Weigh(const AttentionCall& call, const Matrix& log_totals);
  bool WeighBy(const Matrix& log_totals);

  Matrix scores;  // A row for each of the first keys.
  // Their rows have room for whole vectors.
  Matrix queries;
  Matrix keys;
  Matrix values;

 private:
  struct StagedMask {
    const std::byte* source = nullptr;
    int64_t block = -1;
    Scratch scratch;
    Matrix added;
    AddedRows rows;
  };

  // Sets what is added to the block's scores, and returns how many keys can have a weight.
  int64_t FindAdded(const AttentionCall& call, const Matrix& mask, int64_t block);
  Matrix AsAdded(const AttentionCall& call, const Matrix& mask, int64_t first);

  Weighing weighing_;
  const std::byte* held_[2] = {};  // Whence `keys` and `values` came.
  Matrix triangle_{};
  std::vector<StagedMask> masks_;
  Scratch queries_;
  Scratch keys_;
  Scratch values_;
  Scratch columns_;
  Scratch scores_;
  Scratch triangle_scratch_;
  Scratch staged_[2];
};

// A copy in `dtype` whose rows are close together and have room for whole vectors, unless `from` is
// like that already.
Matrix StageRows(const Matrix& from, KrDType dtype, Scratch& scratch);
Matrix TransposedPanel(const Matrix& from, Scratch& scratch);
// So small that no sum of products of two such numbers overflows.
inline bool IsModest(const Matrix& matrix) { return IsWithin(matrix, 0x1p30); }
// to = a b, for a `to` of any dtype and strides.
void MultiplyInto(const Matrix& to, const Matrix& a, const Matrix& b, Scratch& scratch);

// The first two results of attention_with_log_totals; the second may be null. False if the call
// does not suit, and then the results hold garbage.
bool AttendByBlocks(const KrValue* args, const KrTensor* out, const KrTensor* log_totals);

}  // namespace keyrail::cpu
