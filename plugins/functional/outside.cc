// The part of the mode that handles the memory of inputs and captured tensors.
#include <cstring>
#include <iterator>

#include "plugins/functional/mode.h"

namespace keyrail::functional {
namespace {

bool HaveSameBits(const Tensor& a, const Tensor& b) {
  const Tensor first = "read_data"_op(a);
  const Tensor second = "read_data"_op(b);
  return first->numel == 0 || std::memcmp(kr_tensor_data(first.get()), kr_tensor_data(second.get()),
                                          first->numel * first->itemsize) == 0;
}

// Whether a write to the region can be made on the source's value, and copied back from there.
bool Carries(Source& source, const Region& region) {
  const Region& all = source.region();
  return Same(all, region) || (IsNested(all) && Holds(all, region));
}

}  // namespace

// A graph guards which of its sources overlap, so the present size will do.
Span SpanOf(const KrStorage* storage) {
  const auto start = static_cast<int64_t>(storage->address);
  if (start == 0) return {0, INT64_MAX};
  return {start, start + std::max<int64_t>(Size(storage->nbytes).Hint().value_or(0), 1)};
}

// What the source held when the function was called.
Tensor Mode::ValueOf(Source& source) {
  if (source.is_as_found()) return source.tensor;
  if (!std::exchange(source.is_impersonated, true)) {
    Impersonate(source.as_found.get(), source.tensor.get(), Neighbours());
  }
  return source.as_found;
}

void Mode::NoteOffset(Source& source) { "note_offset"_op.Invoke(ValueOf(source)); }

// What the span held when the function was called.
Piece Mode::Load(Source& source, Span span) {
  const Region frame = source.Covering(span.Shifted(-source.start()));
  const Piece all{source.region(), ValueOf(source)};
  const bool fills =
      IsNested(all.frame) && all.frame.numel() == frame.numel() && Holds(all.frame, frame);
  return {Shifted(frame, source.start()),
          fills ? Extract(all, frame, ops_) : AsStrided(all.value, frame, ops_)};
}

const void* Mode::SpaceOf(const KrStorage* storage) const {
  if (storage->address == 0) return storage;
  // A twin has the address of its original, but is the same memory only while all are fake.
  const bool apart = !all_fake_ && (storage->flags & KR_STORAGE_NO_DATA) != 0;
  return apart ? static_cast<const void*>(storage->device->label) : storage->device;
}

// Or the end, if no block meets the span.
Mode::Blocks::iterator Mode::LastBlockIn(const KrStorage* storage, Span span) {
  const void* space = SpaceOf(storage);
  const auto next = blocks_.lower_bound({space, span.end});
  if (next == blocks_.begin() || span.size() == 0) return blocks_.end();
  const auto last = std::prev(next);
  return last->first.first == space && last->second.span.end > span.begin ? last : blocks_.end();
}

// Whether nothing has been written to the storage.
bool Mode::IsUntouched(const KrStorage* storage) {
  return blocks_.empty() || LastBlockIn(storage, SpanOf(storage)) == blocks_.end();
}

// The blocks that meet the span, once each has a frame.
Mode::BlockRange Mode::BlocksIn(const KrStorage* storage, Span span) {
  BlockRange found{blocks_.end(), blocks_.end()};
  for (Span rest = span; rest.size() > 0;) {
    const auto at = LastBlockIn(storage, rest);
    if (at == blocks_.end()) break;
    Block& block = at->second;
    if (block.symbolic_frame) {
      block.Specialize();
      Source& source = *block.source;
      const Piece piece{Shifted(block.piece.frame, source.start()), block.piece.value};
      blocks_.erase(at);
      source.written = piece.frame.numel() != 0;
      if (source.written) AddBlock(source, piece.frame.span(), piece);
      return BlocksIn(storage, span);
    }
    found = {at, found.empty() ? std::next(at) : found.end()};
    rest.end = block.span.begin;
  }
  return found;
}

bool Mode::MeetsBlock(const KrStorage* storage, const Region& region) {
  return !blocks_.empty() &&
         !BlocksIn(storage, region.span().Shifted(static_cast<int64_t>(storage->address))).empty();
}

Block& Mode::AddBlock(Source& source, Span span, Piece piece) {
  Block& block = blocks_[{SpaceOf(source.storage()), span.begin}];
  block.piece = std::move(piece);
  block.span = span;
  block.source = &source;
  return block;
}

void Mode::EraseBlocks(BlockRange blocks) {
  for (auto& [address, block] : blocks) block.ForgetReaders();
  blocks_.erase(blocks.begin(), blocks.end());
}

// Makes one flat block of the span, which is in the source's storage and holds the region that is
// `placed` there, and of the blocks that it meets.
Block& Mode::Merge(Source& source, const Region& placed, Span span) {
  const BlockRange old = BlocksIn(source.storage(), span);
  Span whole = span;
  CommonUnit unit(DTypeOf(source.as_found.get()), source.start());
  unit.Add(placed);
  for (const auto& [address, block] : old) {
    whole = Hull(whole, block.span);
    unit.Add(block.piece.frame);
  }

  const auto load = [&](Source& from, Span part) -> Piece {
    const Region frame = Region::Flat(unit.dtype(), part);
    return {frame, Extract(Load(from, part), frame, ops_)};
  };
  Piece flat;
  if (source.reach().Shifted(source.start()).Contains(whole)) {
    flat = load(source, whole);
  } else {
    // Separate imports: no one storage has all the bytes.
    flat = Blank(unit.dtype(), whole, source.storage()->device);
    Overlay(flat, load(source, span), ops_);
    for (const auto& [address, block] : old) {
      const Region& frame = block.piece.frame;
      const bool has_gaps = frame.numel() * frame.itemsize() < block.span.size();
      if (has_gaps) Overlay(flat, load(*block.source, block.span), ops_);
    }
  }
  for (const auto& [address, block] : old) Overlay(flat, block.piece, ops_);

  EraseBlocks(old);
  Block& block = AddBlock(source, whole, std::move(flat));
  block.merged = true;
  return block;
}

Tensor Mode::ReadUnwritten(TensorState& state) {
  Source& source = *state.source;
  const Piece all{source.region(), ValueOf(source)};
  if (Tensor value = Derive(all, nullptr, state)) return value;
  const Region placed = Shifted(state.region(), source.start());
  Remember(nullptr, state,
           placed.dtype == all.frame.dtype ? AsStrided(all.value, state.region(), ops_)
                                           : Extract(Load(source, placed.span()), placed, ops_));
  return state.value;
}

// Of a region that meets a block. Also gives the block.
std::pair<Tensor, Block*> Mode::ReadWritten(Source& source, const Region& region) {
  const Region placed = Shifted(region, source.start());
  Block* block = &BlocksIn(source.storage(), placed.span()).front().second;
  // The keys below may never see this source, but what they do see relies on where it lies.
  if (block->source != &source && !source.written) NoteOffset(source);
  if (Tensor value = Extract(block->piece, placed, ops_)) return {std::move(value), block};
  block = &Merge(source, placed, placed.span());
  return {Extract(block->piece, placed, ops_), block};
}

Block& Mode::WriteOutside(Source& source, const Region& region, const KrValue& operand,
                          bool spare) {
  const Region placed = Shifted(region, source.start());
  Span span = placed.span();
  const BlockRange blocks = BlocksIn(source.storage(), span);
  Block* block = blocks.empty() ? nullptr : &blocks.front().second;
  if (block != nullptr && !Insert(block->piece, placed, operand, spare, ops_)) block = nullptr;
  // The common case: another write to a source that overlaps nothing.
  if (block != nullptr && block->source == &source && !block->merged) return *block;

  const bool carried = Carries(source, region);
  if (carried) span = source.region().span().Shifted(source.start());
  if (block == nullptr && carried && BlocksIn(source.storage(), span).empty()) {
    Piece piece{Shifted(source.region(), source.start()), ValueOf(source)};
    if (Insert(piece, placed, operand, spare, ops_)) {
      block = &AddBlock(source, span, std::move(piece));
    }
  }
  if (block == nullptr) {
    block = &Merge(source, placed, span);
    Insert(block->piece, placed, operand, spare, ops_);
  }
  if (carried) {
    source.written = true;
  } else {
    source.AddStrays(region.span());
  }
  return *block;
}

// The storage itself grows at once, since the program's views need the room. The keys below hear of
// it only at the end, so one block takes over all of it, and nothing is loaded from it again.
void Mode::GrowOutside(KrTensor* tensor, int64_t nbytes) {
  Source& source = *StateOf(tensor).source;
  KrStorage* storage = source.storage();
  NoteOffset(source);
  const Piece before = ReadStorage(tensor);
  CommonUnit unit(before.frame.dtype, 0);
  unit.Add(nbytes);
  Piece grown = Blank(unit.dtype(), {0, nbytes}, storage->device);
  Overlay(grown, before, ops_);

  const BlockRange old = BlocksIn(storage, before.frame.span().Shifted(source.start()));
  if (api->mode_top(functional_key) != nullptr) {
    // The memory is about to move under the instance around this one too.
    GrowStorageOf(ValueOf(source), nbytes);
  } else {
    Check(api->storage_grow(storage, nbytes));
  }
  EraseBlocks(old);
  grown.frame.address = source.start();
  const Span span = grown.frame.span();
  AddBlock(source, span, std::move(grown)).merged = true;
  source.grew_storage = true;
  source.AddStrays({before.frame.span().end, nbytes});
}

// From its first write on, the mode has its own value for the source, and writes all of that back.
void Mode::WatchOthers(Source& source) {
  const KrTensor* found = source.as_found.get();
  if (source.others_version || !HasData(found)) return;
  // Other threads may work on the rest of the storage, so only the elements can tell.
  const bool is_part = found->numel * found->itemsize < found->storage->nbytes;
  if (is_part && (api->keys_active() & ~functional_key->mask) != 0) return;
  source.others_version = versions_->OfOthers(found->storage);
  if (is_part) source.before = "copy"_op(ValueOf(source));
}

bool Mode::HasStorageChanged(const Source& source) {
  return source.others_version && source.others_version != versions_->OfOthers(source.storage());
}

bool Mode::HaveOthersWritten(Source& source) {
  if (!HasStorageChanged(source)) return false;
  return !source.before || source.strays || !HaveSameBits(source.before, source.tensor);
}

}  // namespace keyrail::functional
