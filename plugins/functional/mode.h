// One call of a functionalized function: what each storage holds, as a value of the keys below.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "plugins/functional/state.h"
#include "plugins/functional/stream_order.h"
#include "plugins/functional/versions.h"

namespace keyrail::functional {

inline const KrKey* functional_key = nullptr;

// The keys on either side of the mode's.
struct Neighbours {
  Neighbours();

  uint64_t above = 0;
  uint64_t below = 0;
  std::vector<KrObject*> instances_below;
};

class Mode {
 public:
  static constexpr char kTypeName[] = "functional mode";

  explicit Mode(bool remove_views);

  // Every other method needs this held.
  std::unique_lock<std::mutex> Lock();

  Versions& versions() { return *versions_; }

  // Comes before any work on the tensor.
  void FollowStreams(KrTensor* tensor);

  // The tensor's present contents, as a tensor that the keys below know. It may share memory.
  Tensor Read(KrTensor* tensor);
  // The same in new, row-major memory.
  Tensor ReadCopy(KrTensor* tensor);
  // The same with the tensor's layout, in a storage that holds all that the tensor's does.
  Tensor ReadInPlace(KrTensor* tensor);
  // Does what `copy_` would, whose checks have passed. Nothing else uses a `spare` operand.
  void Write(KrTensor* tensor, const KrValue& operand, bool spare);

  // Has `tensor`, alone on a new storage with no data, stand for a new value.
  void AddResult(KrTensor* tensor, Tensor value);
  // Notes a view of `base` that the rule of `op` has made.
  void AddView(KrTensor* view, KrTensor* base, const KrOp* op, const KrValue* args);
  // The same for a view with the very layout of `base`.
  void AddAlias(KrTensor* view, KrTensor* base) { AddAlias(view, StateOf(base)); }
  // Makes `tensor` a view of the same elements as `view`.
  void Relay(KrTensor* tensor, KrTensor* view);
  // Gives the tensor the larger layout of `like`, on a new storage that starts with its elements
  // and ends in zeros. False if that could be told from growing its storage. Specialises nothing.
  bool TryEnlarge(KrTensor* tensor, const KrTensor* like);
  // Adds zeros to the tensor's storage.
  void Grow(KrTensor* tensor, int64_t nbytes);
  // Tells the keys below that the program relies on where the tensor lies in its storage.
  void NoteOffset(KrTensor* tensor);
  // Whether it is real, came from outside, and the function has not written to its storage.
  bool IsAsOutside(KrTensor* tensor);
  // Whether the two are the same elements now, and would be whatever the function's inputs.
  bool AreSame(KrTensor* a, KrTensor* b);

  // Writes back, and makes every tensor that is still alive an ordinary one. Call it once, after
  // the mode has been popped.
  void Finish();

 private:
  using Address = std::pair<const void*, int64_t>;  // An address space, and a place in it.
  using Blocks = std::map<Address, Block>;
  using BlockRange = std::ranges::subrange<Blocks::iterator>;

  // mode.cc
  KrObject* self() { return ObjectOf(this); }
  Block* OwnBlock(KrTensor* tensor);
  TensorState* FindState(KrTensor* tensor);
  TensorState& StateOf(KrTensor* tensor);
  void AddAlias(KrTensor* tensor, TensorState& state);
  Tensor Read(TensorState& state);
  void Write(TensorState& state, const KrValue& operand, bool spare);
  Piece ReadStorage(KrTensor* tensor);

  // by_region.cc
  void Remember(Block* block, TensorState& state, Tensor value);
  void ForgetIfOutdated(TensorState& state);
  Tensor Derive(const Piece& whole, Block* block, TensorState& view);
  Tensor ReadRegion(TensorState& state);
  void WriteRegion(TensorState& state, const KrValue& operand, bool spare);
  Tensor ReadOwn(Block& block, const Region& region);
  void WriteOwn(Block& block, const Region& region, const KrValue& operand, bool spare);
  void Flatten(Block& block, const Region& region);

  // by_view_chain.cc
  static Object Extend(TensorState& base, const KrTensor* view, const KrOp* op,
                       const KrValue* args);
  Block* SymbolicBlock(const Source& source);
  Tensor ReadViewChain(TensorState& state);
  void WriteViewChain(TensorState& state, const KrValue& operand, bool spare);
  bool WriteBeforeTranspose(TensorState& state, const KrValue& operand);
  Tensor ReadRoot(TensorState& root);
  void WriteRoot(TensorState& root, const KrValue& operand, bool spare);
  Tensor ReadStrided(TensorState& state, const Tensor& whole);
  void WriteStrided(TensorState& state, const KrValue& operand, bool spare);

  // outside.cc. Regions count from the start of the source's storage; a block's frame and span, and
  // the spans here, are addresses.
  Tensor ValueOf(Source& source);
  void NoteOffset(Source& source);
  Piece Load(Source& source, Span span);
  const void* SpaceOf(const KrStorage* storage) const;
  Blocks::iterator LastBlockIn(const KrStorage* storage, Span span);
  bool IsUntouched(const KrStorage* storage);
  BlockRange BlocksIn(const KrStorage* storage, Span span);
  bool MeetsBlock(const KrStorage* storage, const Region& region);
  Block& AddBlock(Source& source, Span span, Piece piece);
  void EraseBlocks(BlockRange blocks);
  Block& Merge(Source& source, const Region& placed, Span span);
  Tensor ReadUnwritten(TensorState& state);
  std::pair<Tensor, Block*> ReadWritten(Source& source, const Region& region);
  Block& WriteOutside(Source& source, const Region& region, const KrValue& operand, bool spare);
  void GrowOutside(KrTensor* tensor, int64_t nbytes);
  void WatchOthers(Source& source);
  bool HasStorageChanged(const Source& source);
  bool HaveOthersWritten(Source& source);

  // finish.cc
  struct Survivors;
  struct Relayout;
  void Impersonate(KrTensor* tensor, KrTensor* original, const Neighbours& keys);
  void Become(KrTensor* tensor, const Tensor& value, const Neighbours& keys);
  std::vector<Relayout> RestoreSources();
  // Gives a source that it has left alone since another thread wrote to it, or null.
  Tensor WriteBack();
  Piece Materialize(Block& block, const KrStorage* storage, std::span<const Tensor> tensors);
  void SettleStorage(KrStorage* storage, const Survivors& survivors, const Neighbours& keys);

  const ViewOps& ops_;
  Object outer_;  // The instance that this one was made inside.
  std::shared_ptr<Versions> versions_;
  bool all_fake_;
  bool finished_ = false;
  std::mutex mutex_;
  StreamOrder streams_;
  std::deque<Source> sources_;
  Blocks blocks_;  // Of outside memory. Their spans are disjoint.
  WeakList<KrStorage> own_storages_;
  WeakList<KrTensor> tensors_;  // Those that the keys below have never seen.
};

// The addresses of a storage, at the present values of any symbols.
Span SpanOf(const KrStorage* storage);

}  // namespace keyrail::functional
