#include "plugins/codegen/runtime/launch.h"

#include <bit>

namespace keyrail::codegen {

void Queue::Require(KrDType dtype) const {
  if (dialect().Has(dtype)) return;
  Fail(KR_ERROR_DECLINED, target_->device()->label, " has no ", DTypeName(dtype));
}

Place::Place(const KrTensor* tensor, int64_t after) {
  if (tensor == nullptr || tensor->numel == 0) return;
  handle = tensor->storage->data;
  offset = static_cast<int64_t>(tensor->dl.byte_offset) + after;
  // Only another library's memory can start at an odd address.
  const uint64_t first = tensor->storage->address + tensor->dl.byte_offset;
  alignment_bits = first + after;
  if (first % tensor->itemsize != 0) {
    Fail(KR_ERROR_DECLINED, tensor->device->type, " needs ", DTypeName(DTypeOf(tensor)),
         " aligned to its whole size");
  }
}

Launch::Launch(const Queue& queue, const char* function,
               std::initializer_list<TemplateArgument> arguments, int64_t work)
    : queue_(queue) {
  call_.function = function;
  call_.threads = queue.dialect().threads;
  call_.is_specialized = queue.Specializes(work);
  call_.arguments = arguments;
}

Launch& Launch::Define(std::string_view definitions) {
  call_.definitions = definitions;
  return *this;
}

Launch& Launch::Threads(int threads) {
  call_.threads = std::min(call_.threads, threads);
  return *this;
}

Launch& Launch::Add(const char* name, Parameter::Kind kind, bool is_array, size_t count,
                    int detail) {
  call_.parameters.push_back({name, kind, static_cast<uint8_t>(is_array),
                              static_cast<int16_t>(detail), static_cast<int32_t>(count)});
  return *this;
}

Launch& Launch::Buffer(const char* name, Place place) {
  Buffers(name, {&place, 1}).call_.parameters.back().is_array = 0;
  return *this;
}

Launch& Launch::Buffers(const char* name, std::span<const Place> places) {
  for (const Place& place : places) {
    call_.buffers.push_back(place.handle);
    call_.numbers.push_back(place.offset);
  }
  return Add(name, Parameter::Kind::kBuffer, true, places.size());
}

Launch& Launch::Number(const char* name, int64_t number) {
  call_.numbers.push_back(number);
  return Add(name, Parameter::Kind::kNumber, false, 1);
}

Launch& Launch::Numbers(const char* name, std::span<const int64_t> numbers) {
  call_.numbers.insert(call_.numbers.end(), numbers.begin(), numbers.end());
  return Add(name, Parameter::Kind::kNumber, true, numbers.size());
}

Launch& Launch::Hint(const char* name, int64_t number) {
  if (!call_.is_specialized) return Number(name, number);
  call_.constants.push_back(number);
  return Add(name, Parameter::Kind::kConstant, false, 1);
}

Launch& Launch::Hints(const char* name, std::span<const int64_t> numbers) {
  if (!call_.is_specialized) return Numbers(name, numbers);
  call_.constants.insert(call_.constants.end(), numbers.begin(), numbers.end());
  return Add(name, Parameter::Kind::kConstant, true, numbers.size());
}

Launch& Launch::DType(const char* name, KrDType dtype) {
  queue_.Require(dtype);
  return Hint(name, dtype);
}

Launch& Launch::DType(const char* name, const KrTensor* tensor) {
  return DType(name, tensor != nullptr ? DTypeOf(tensor) : KrDType{KR_DTYPE_NONE});
}

Launch& Launch::Element(const char* name, const KrValue& number, Type type) {
  int64_t words[2] = {};
  StoreElement(number, type.dtype, words);
  call_.numbers.insert(call_.numbers.end(), std::begin(words), std::end(words));
  return Add(name, Parameter::Kind::kElement, false, 1, type.dtype);
}

Launch& Launch::Shared(const char* name, int nbytes) {
  return Add(name, Parameter::Kind::kShared, false, std::max(nbytes, 1));
}

Launch& Launch::Check(const char* name, Describe describe) {
  describe_ = std::move(describe);
  fault_buffer_ = call_.buffers.size();
  fault_number_ = call_.numbers.size();
  call_.buffers.push_back(nullptr);
  call_.numbers.resize(fault_number_ + 2);
  return Add(name, Parameter::Kind::kFault, false, 1);
}

int64_t* Launch::AddLoops(const char* name, int rank, int64_t count, int operands) {
  if (rank > kMaxRank) {
    Fail(KR_ERROR_DECLINED, "a generated kernel takes ", kMaxRank, " axes that do not merge, not ",
         rank);
  }
  rank = std::max(rank, 1);
  // A CPU divides quickly enough.
  const bool is_wide = queue_.dialect().is_serial() || (rank > 1 && count > INT32_MAX);
  for (const int64_t hint : {int64_t{rank}, int64_t{is_wide}}) {
    call_.is_specialized ? call_.constants.push_back(hint) : call_.numbers.push_back(hint);
  }
  const int words = (call_.is_specialized ? rank : kMaxRank) * (2 + operands);
  Add(name, Parameter::Kind::kLoops, false, words, call_.is_specialized ? 1 : 0);
  call_.numbers.resize(call_.numbers.size() + words);
  int64_t* axes = call_.numbers.data() + call_.numbers.size() - words;
  axes[0] = 1;  // For a nest with no loop.
  return axes;
}

int64_t Launch::DividingWord(int64_t size) {
  if (size < 1 || size > INT32_MAX) return 0;
  const auto divisor = static_cast<uint64_t>(size);
  const uint64_t shift = std::bit_width(divisor - 1);
  const uint64_t multiplier = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  return static_cast<int64_t>(shift << 32 | multiplier);
}

bool Launch::Fits() const {
  return call_.buffers.size() + call_.numbers.size() <= kMostLaunchWords;
}

Target::Kernel Launch::FindKernel() const {
  constexpr size_t kUsualKeyBytes = 768;
  std::string key;
  key.reserve(kUsualKeyBytes + call_.definitions.size());
  const auto append = [&](const auto& items) {
    const auto* bytes = reinterpret_cast<const char*>(std::data(items));
    key.append(bytes, std::size(items) * sizeof(*std::data(items)));
  };
  const size_t heading[] = {reinterpret_cast<size_t>(call_.function),
                            static_cast<size_t>(call_.threads), call_.is_specialized ? 1U : 0U,
                            call_.arguments.size(), call_.parameters.size()};
  append(heading);
  append(call_.arguments);
  append(call_.parameters);
  append(call_.constants);
  append(call_.definitions);
  return queue_.target().Find(key, [&] { return WriteSource(call_, queue_.dialect()); });
}

void Launch::Run(int64_t groups) {
  if (groups <= 0) return;
  Target& target = queue_.target();
  if (!Fits()) Fail(KR_ERROR_DECLINED, "the kernel ", call_.function, " has too many parameters");
  const Target::Kernel kernel = FindKernel();
  if (kernel.use_count() == 0) {
    Fail(KR_ERROR_DECLINED, "it is computed in float64, which ", target.device()->label, " lacks");
  }
  const KrLaunch launch = {.size = sizeof(launch),
                           .stream = queue_.stream(),
                           .groups = groups,
                           .threads = call_.threads,
                           .num_buffers = static_cast<int32_t>(call_.buffers.size()),
                           .buffers = call_.buffers.data(),
                           .numbers = call_.numbers.data(),
                           .num_numbers = static_cast<int32_t>(call_.numbers.size())};
  const auto start = [&] {
    keyrail::Check(target.backend().compiler.launch(target.device(), kernel.get(), &launch));
    ++target.counts().launches;
  };
  if (describe_ == nullptr) return start();
  RunChecked(target.device(), queue_.stream(), describe_,
             [&](void* block, int64_t offset, int64_t ticket) {
               call_.buffers[fault_buffer_] = block;
               call_.numbers[fault_number_] = offset;
               call_.numbers[fault_number_ + 1] = ticket;
               start();
             });
}

}  // namespace keyrail::codegen
