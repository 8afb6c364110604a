// One call of a functionalized function: what each storage holds, as a value of the keys below.
//
// The program's tensors only describe regions of memory, of two kinds. An *own* storage belongs to
// a result computed in the mode; it has no data, and one block stands for all of it. *Outside*
// memory is reached through sources, the inputs and captured tensors, which the mode meets as
// operands. It has no state until it is written; then blocks cover the written parts, by address,
// so that tensors overlap in the mode exactly when they do in memory.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "plugins/functional/piece.h"
#include "plugins/functional/weak_list.h"

namespace keyrail::functional {

inline const KrKey* functional_key = nullptr;

// A tensor from outside, which the keys below know.
struct Source {
  Tensor tensor;
  Tensor as_found;  // An alias that keeps the layout, whatever in-place views do to `tensor`.
  Region region;    // Of `as_found`.
  bool can_stand_in = false;  // The keys below take `as_found` for `tensor`.
  bool written = false;
  std::optional<Span> strays{};  // Covers the writes that `copy_` into the tensor cannot carry.

  // False after an in-place view, this instance's or an inner one's.
  bool has_its_layout() const;
  // The bytes that elements of the tensor's dtype can reach.
  Span reach() const;
  // The least flat region that covers a span of the storage: in the tensor's dtype if possible.
  Region Covering(Span span) const;
};

// Bytes whose contents are one value.
struct Block {
  static constexpr char kTypeName[] = "functional block";

  Piece piece;
  Span span{};
  Source* source = nullptr;  // Its storage has the bytes in the gaps of the frame.
  bool written = false;
  bool merged = false;           // The frame is no longer the source's elements.
  WeakList<KrObject> readers{};  // The TensorStates that have a value taken from this.

  void ForgetReaders();
};

// Attached to a program's tensor once there is something to remember about it.
struct TensorState {
  static constexpr char kTypeName[] = "functional tensor state";

  Source* source;  // The tensor is this one, or a view of it. Null on an own storage.
  Region region;
  int depth = 0;    // How many view operators it took to make.
  Object parent{};  // The state of the view that this is a view of, in a short chain.
  Tensor value{};   // Until the next write to its block.
  bool value_predates_blocks = false;
};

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

  // The tensor's present contents, as a tensor that the keys below know. It may share memory.
  Tensor Read(KrTensor* tensor);
  // The same in new, row-major memory.
  Tensor ReadCopy(KrTensor* tensor);
  // Does what `copy_` would, whose checks have passed. Nothing else uses a `spare` operand.
  void Write(KrTensor* tensor, const KrValue& operand, bool spare);

  // Has `tensor`, alone on a new storage with no data, stand for a new value.
  void AddResult(KrTensor* tensor, Tensor value);
  void AddView(KrTensor* view, KrTensor* base);
  // Gives `tensor` the layout of `view`, which is on the same storage.
  void Relay(KrTensor* tensor, const KrTensor* view);
  // Tells the keys below that the program relies on where the tensor lies in its storage.
  void NoteOffset(KrTensor* tensor);
  // Whether the two are the same elements now, and would be whatever the function's inputs.
  bool AreSame(KrTensor* a, KrTensor* b);

  // Writes back, and makes every tensor that is still alive an ordinary one. Call it once, after
  // the mode has been popped.
  void Finish();

 private:
  using Address = std::pair<const void*, int64_t>;  // An address space, and a place in it.
  using Blocks = std::map<Address, Block>;

  KrObject* self() { return ObjectOf(this); }
  Block* OwnBlock(KrTensor* tensor);
  TensorState* FindState(KrTensor* tensor);
  TensorState& NewState(KrTensor* tensor, TensorState state);
  void MakeView(KrTensor* view, TensorState* base);
  TensorState& StateOf(KrTensor* tensor);
  static void Remember(Block* block, TensorState& state, Tensor value);
  Tensor Derive(const Piece& whole, Block* block, TensorState& view);

  Tensor ReadOwn(Block& block, const Region& region);
  void WriteOwn(Block& block, const Region& region, const KrValue& operand, bool spare);
  void Flatten(Block& block, const Region& region);

  // outside.cc
  Piece PieceOf(Source& source);
  void NoteOffset(Source& source);
  Piece Load(Source& source, Span span);
  const void* SpaceOf(const KrStorage* storage) const;
  std::ranges::subrange<Blocks::iterator> BlocksIn(const KrStorage* storage, Span span);
  Block& Merge(Source& source, const Region& region, Span span);
  Tensor ReadUnwritten(TensorState& state);
  // Of a region that meets a block. Also gives the block.
  std::pair<Tensor, Block*> ReadWritten(Source& source, const Region& region);
  Block& WriteOutside(Source& source, const Region& region, const KrValue& operand, bool spare);

  // finish.cc
  void Impersonate(KrTensor* tensor, KrTensor* original, const Neighbours& keys);
  void Become(KrTensor* tensor, const Tensor& value, const Neighbours& keys);
  void WriteBack();
  Piece Materialize(Block& block, std::span<const Tensor> tensors);
  void SettleStorage(KrStorage* storage, std::span<const Tensor> tensors, const Neighbours& keys);

  const ViewOps& ops_;
  Object outer_;  // The instance that this one was made inside.
  bool all_fake_;
  bool finished_ = false;
  std::mutex mutex_;
  std::deque<Source> sources_;
  Blocks blocks_;  // Of outside memory. Their spans are disjoint.
  WeakList<KrStorage> own_storages_;
  WeakList<KrTensor> tensors_;  // Those that the keys below have never seen.
};

}  // namespace keyrail::functional
