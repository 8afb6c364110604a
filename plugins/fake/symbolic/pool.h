// Makes and keeps the nodes of one owner, each expression once. It simplifies nothing.
#pragma once

#include <deque>
#include <string>
#include <tuple>
#include <unordered_map>

#include "absl/hash/hash.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/fake/symbolic/node.h"

namespace keyrail::fake {

class Pool {
 public:
  struct Parts {
    KrSymOp op;
    KrValue a;
    KrValue b;
  };

  explicit Pool(KrSym head) : head_(head) {}

  Node* NewVariable(std::string name, KrValue hint, Interval range);
  // A number if it is constant.
  KrValue Sum(const Polynomial& polynomial);
  Node* Binary(KrTag tag, KrSymOp op, const KrValue& a, const KrValue& b);

  // As a person would write it: `n - 4 * (n // 4)` is `n % 4`.
  Parts Explain(const Node& node);
  // Python's notation, cut short if it is very long.
  std::string Describe(const KrValue& value);
  // The first few variables in it that depend on data.
  std::vector<Node*> UnknownsIn(const KrValue& value);

 private:
  Node& Add(KrTag tag, KrValue hint, int depth);
  Parts ExplainSum(const Polynomial& sum);
  std::string Describe(const KrValue& value, int least_precedence, int& budget);

  const KrSym head_;
  std::deque<Node> nodes_;
  std::deque<Variable> variables_;
  std::unordered_map<Polynomial, Node*, absl::Hash<Polynomial>> sums_;
  HashMap<std::tuple<uint64_t, uint64_t, uint64_t>, Node*> binaries_;
};

// The operation and the tags of its operands, in one word.
inline uint64_t Signature(KrSymOp op, const KrValue& a, const KrValue& b) {
  return static_cast<uint32_t>(op) | (uint64_t{a.tag} << 32) | (uint64_t{b.tag} << 48);
}

// If the polynomial is `k * (a % b) + rest`, with a shorter rest, gives `k * (a % b)`.
std::optional<Polynomial> RemainderIn(const Polynomial& polynomial);

}  // namespace keyrail::fake
