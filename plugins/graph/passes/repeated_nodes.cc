#include <numeric>
#include <string>

#include "libs/hash_table/hash_table.h"
#include "plugins/graph/passes/effects.h"
#include "plugins/graph/passes/overrides.h"
#include "plugins/graph/passes/passes.h"
#include "plugins/graph/passes/rewriter.h"

namespace keyrail::graph {
namespace {

template <typename T>
void AppendBytes(std::string& key, const T* items, size_t count = 1) {
  if (count > 0) key.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

std::vector<ValueId> ResultsOf(const Node& node) {
  std::vector<ValueId> ids;
  ForEachReference(node.results, [&](ValueId id) { ids.push_back(id); });
  return ids;
}

class Merger {
 public:
  explicit Merger(const Graph& graph)
      : graph_(graph),
        effects_(graph),
        rewriter_(graph),
        first_(graph.values.size()),
        writes_(graph.values.size()) {
    std::iota(first_.begin(), first_.end(), 0);
  }

  Object Run() {
    MergeLiterals();
    for (const Node& node : graph_.nodes) {
      if (!IsCandidate(node) || !TryMerge(node)) rewriter_.Add(node);
      ForEachWrittenValue(node, [&](ValueId id) { ++writes_[effects_.StorageOf(id)]; });
    }
    return rewriter_.Finish();
  }

 private:
  void Merge(ValueId id, ValueId earlier) {
    first_[id] = earlier;
    rewriter_.Replace(id, earlier);
  }

  void MergeLiterals() {
    HashMap<std::string, ValueId> seen;
    for (const Source& source : graph_.sources) {
      const KrTensor* data = source.tensor.get();
      if (source.kind != Source::Kind::kLiteral || data == nullptr || !IsHostBlock(data)) continue;
      std::string key;
      AppendBytes(key, &data->layout.dtype);
      AppendBytes(key, &data->layout.ndim);
      AppendBytes(key, data->layout.shape, RankOf(data));
      AppendBytes(key, DataOf<char>(data), data->numel * data->itemsize);
      Merge(source.value, seen.try_emplace(std::move(key), source.value).first->second);
    }
  }

  bool IsCandidate(const Node& node) {
    if (HasTag(node.op, KR_OP_MUTATES | KR_OP_RANDOM) || HasHiddenEffects(node)) return false;
    bool safe = true;
    ForEachReference(node.args, [&](ValueId id) { safe &= !effects_.On(id).relaid; });
    // Two equal views see the same writes. Two copies would not.
    if (HasTag(node.op, KR_OP_VIEW)) return safe;
    ForEachReference(node.results, [&](ValueId id) { safe &= effects_.On(id).IsFixed(); });
    return safe;
  }

  // Floats count by their bits, and 1 is not 1.0.
  void AppendTerms(std::string& key, std::span<const KrValue> terms, bool reads) const {
    for (const KrValue& term : terms) {
      AppendBytes(key, &term.tag);
      if (term.tag == kReference) {
        const ValueId id = first_[term.as.i];
        AppendBytes(key, &id);
        if (reads) AppendBytes(key, &writes_[effects_.StorageOf(id)]);
      } else if (term.tag == KR_COMPLEX) {
        AppendBytes(key, term.as.parts, 2);
      } else if (term.tag == KR_STRING) {
        AppendBytes(key, &term.count);
        key += StringOf(term);
      } else if (HasItems(term) || IsOpen(term)) {
        AppendBytes(key, &term.count);
        AppendTerms(key, TermsIn(term), reads);
      } else if (term.tag != KR_NONE && term.tag != KR_ELLIPSIS) {
        AppendBytes(key, &term.as.u);
      }
    }
  }

  bool TryMerge(const Node& node) {
    const bool is_view = HasTag(node.op, KR_OP_VIEW);
    std::string key = Concat(node.op->name, "(");
    AppendTerms(key, node.args, /*reads=*/!is_view);
    const auto [entry, added] = seen_.try_emplace(std::move(key), &node);
    if (added) return false;

    if (custom_.Has(graph_, node)) return false;
    const std::vector<ValueId> earlier = ResultsOf(*entry->second);
    const std::vector<ValueId> ids = ResultsOf(node);
    if (ids.size() != earlier.size()) return false;
    // The caller must not get one tensor, or one storage, where the function gave two.
    const auto is_seen = [&](ValueId id) {
      return is_view ? effects_.IsReturned(id) : effects_.On(id).escapes;
    };
    for (size_t i = 0; i < ids.size(); ++i) {
      if (is_seen(ids[i]) && is_seen(earlier[i])) return false;
    }
    for (size_t i = 0; i < ids.size(); ++i) {
      if (effects_.IsReturned(ids[i])) effects_.MarkReturned(earlier[i]);
      effects_.On(earlier[i]).escapes |= effects_.On(ids[i]).escapes;
      Merge(ids[i], earlier[i]);
    }
    rewriter_.NoteChanged(node);
    return true;
  }

  const Graph& graph_;
  // An operator has no effect beyond its schema, and the first call raises what the second would.
  CustomCalls custom_{/*includes_own=*/false};
  Effects effects_;
  Rewriter rewriter_;
  std::vector<ValueId> first_;   // The value that stands for each.
  std::vector<int32_t> writes_;  // So far, by storage.
  HashMap<std::string, const Node*> seen_;
};

}  // namespace

Object MergeRepeatedNodes(const Graph& graph) { return Merger(graph).Run(); }

}  // namespace keyrail::graph
