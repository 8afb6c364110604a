// The part of the mode that handles the memory of inputs and captured tensors.
#include <iterator>

#include "plugins/functional/mode.h"

namespace keyrail::functional {
namespace {

constinit const Op kNoteOffset("note_offset");

int64_t StartOf(const KrStorage* storage) { return static_cast<int64_t>(storage->address); }

// Whether a write to the region can be made on the source's value, and copied back from there.
bool Carries(const Source& source, const Region& region) {
  return Same(source.region, region) || (IsNested(source.region) && Holds(source.region, region));
}

}  // namespace

bool Source::has_its_layout() const {
  return Guard(Equal(ShapeOf(tensor.get()), ShapeOf(as_found.get())) &
               Equal(StridesOf(tensor.get()), StridesOf(as_found.get())) &
               (Size(tensor->layout.offset) == as_found->layout.offset));
}

Span Source::reach() const {
  const int64_t start = StartOf(as_found->storage);
  const int64_t nbytes = Size(as_found->storage->nbytes).Specialize();
  return {start, start + nbytes - nbytes % region.itemsize()};
}

Region Source::Covering(Span span) const {
  if (!reach().Contains(span)) return Region::Flat(KR_DTYPE_UINT8, span);
  const int64_t start = StartOf(as_found->storage);
  const int64_t mask = region.itemsize() - 1;
  return Region::Flat(region.dtype, {start + ((span.begin - start) & ~mask),
                                     start + ((span.end - start + mask) & ~mask)});
}

Piece Mode::PieceOf(Source& source) {
  if (source.has_its_layout()) return {source.region, source.tensor};
  if (!std::exchange(source.can_stand_in, true)) {
    Impersonate(source.as_found.get(), source.tensor.get(), Neighbours());
  }
  return {source.region, source.as_found};
}

void Mode::NoteOffset(Source& source) { kNoteOffset.Invoke(PieceOf(source).value); }

// What the span held when the function was called.
Piece Mode::Load(Source& source, Span span) {
  const Region frame = source.Covering(span);
  const Piece piece = PieceOf(source);
  const bool fills = IsNested(source.region) && Guard(source.region.numel() == frame.numel()) &&
                     Holds(piece.frame, frame);
  return {frame, fills ? Extract(piece, frame, ops_) : AsStrided(piece.value, frame, ops_)};
}

const void* Mode::SpaceOf(const KrStorage* storage) const {
  if (storage->address == 0) return storage;
  // A twin has the address of its original, but is the same memory only while all are fake.
  const bool apart = !all_fake_ && (storage->flags & KR_STORAGE_NO_DATA) != 0;
  return apart ? static_cast<const void*>(storage->device->label) : storage->device;
}

std::ranges::subrange<Mode::Blocks::iterator> Mode::BlocksIn(const KrStorage* storage, Span span) {
  const void* space = SpaceOf(storage);
  const auto last = blocks_.lower_bound({space, span.end});
  auto first = last;
  while (span.size() > 0 && first != blocks_.begin() && std::prev(first)->first.first == space &&
         std::prev(first)->second.span.end > span.begin) {
    --first;
  }
  return {first, last};
}

// Makes one flat block of the span, which is in the source's storage and holds the region, and of
// the blocks that it meets.
Block& Mode::Merge(Source& source, const Region& region, Span span) {
  const KrStorage* storage = source.as_found->storage;
  const auto old = BlocksIn(storage, span);
  Span whole = span;
  CommonUnit unit(source.region.dtype, StartOf(storage));
  unit.Add(region);
  for (const auto& [address, block] : old) {
    whole = Hull(whole, block.span);
    unit.Add(block.piece.frame);
  }

  Piece flat;
  if (source.reach().Contains(whole)) {
    flat.frame = Region::Flat(unit.dtype(), whole);
    flat.value = Extract(Load(source, whole), flat.frame, ops_);
  } else {
    // Separate imports: no one storage has all the bytes.
    flat = Blank(unit.dtype(), whole, storage->device);
    const auto fill = [&](Source& from, Span part) {
      const Region frame = Region::Flat(unit.dtype(), part);
      Overlay(flat, {frame, Extract(Load(from, part), frame, ops_)}, ops_);
    };
    fill(source, span);
    for (const auto& [address, block] : old) {
      const Region& frame = block.piece.frame;
      if (Guard(frame.numel() * frame.itemsize() < block.span.size())) {
        fill(*block.source, block.span);
      }
    }
  }
  for (const auto& [address, block] : old) Overlay(flat, block.piece, ops_);

  for (auto& [address, block] : old) block.ForgetReaders();
  blocks_.erase(old.begin(), old.end());
  Block& block = blocks_[{SpaceOf(storage), whole.begin}];
  block.piece = std::move(flat);
  block.span = whole;
  block.source = &source;
  block.merged = true;
  return block;
}

Tensor Mode::ReadUnwritten(TensorState& state) {
  Source& source = *state.source;
  const Piece piece = PieceOf(source);
  if (Tensor value = Derive(piece, nullptr, state)) return value;
  Remember(nullptr, state,
           state.region.dtype == source.region.dtype
               ? AsStrided(piece.value, state.region, ops_)
               : Extract(Load(source, state.region.span()), state.region, ops_));
  return state.value;
}

std::pair<Tensor, Block*> Mode::ReadWritten(Source& source, const Region& region) {
  Block* block = &BlocksIn(source.as_found->storage, region.span()).front().second;
  // The keys below may never see this source, but what they do see relies on where it lies.
  if (block->source != &source && !source.written) NoteOffset(source);
  if (Tensor value = Extract(block->piece, region, ops_)) return {std::move(value), block};
  block = &Merge(source, region, region.span());
  return {Extract(block->piece, region, ops_), block};
}

Block& Mode::WriteOutside(Source& source, const Region& region, const KrValue& operand,
                          bool spare) {
  const KrStorage* storage = source.as_found->storage;
  Span span = region.span();
  const auto blocks = BlocksIn(storage, span);
  Block* block = blocks.empty() ? nullptr : &blocks.front().second;
  if (block != nullptr && !Insert(block->piece, region, operand, spare, ops_)) block = nullptr;
  // The common case: another write to a source that overlaps nothing.
  if (block != nullptr && block->source == &source && !block->merged) return *block;

  const bool carried = Carries(source, region);
  const Span written = span;
  if (carried) span = source.region.span();
  if (block == nullptr && carried && BlocksIn(storage, span).empty()) {
    Piece piece = PieceOf(source);
    if (Insert(piece, region, operand, spare, ops_)) {
      block = &(blocks_[{SpaceOf(storage), span.begin}] = {std::move(piece), span, &source});
    }
  }
  if (block == nullptr) {
    block = &Merge(source, region, span);
    Insert(block->piece, region, operand, spare, ops_);
  }
  if (carried) {
    source.written = true;
  } else {
    source.strays = Hull(source.strays.value_or(written), written);
  }
  return *block;
}

}  // namespace keyrail::functional
