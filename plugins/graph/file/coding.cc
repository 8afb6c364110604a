#include "plugins/graph/file/coding.h"

#include <cstring>

#include "absl/strings/escaping.h"

namespace keyrail::graph {

void Corrupted(std::string_view why) { Fail(KR_ERROR_VALUE, "the graph file is corrupted: ", why); }

std::string Printable(std::string_view text) {
  constexpr size_t kLongest = 400;
  return absl::CHexEscape(text.substr(0, kLongest)) + (text.size() > kLongest ? "..." : "");
}

void Encoder::Number(uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes_ += static_cast<char>(number | 0x80);
  bytes_ += static_cast<char>(number);
}

void Encoder::Signed(int64_t number) {
  Number((static_cast<uint64_t>(number) << 1) ^ static_cast<uint64_t>(number >> 63));
}

void Encoder::Float(double number) {
  bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

void Encoder::String(std::string_view text) {
  Number(text.size());
  bytes_ += text;
}

std::string_view Decoder::Take(uint64_t count) {
  if (count > rest_.size()) Corrupted("its program ends too soon");
  const std::string_view taken = rest_.substr(0, count);
  rest_.remove_prefix(count);
  return taken;
}

uint64_t Decoder::Number() {
  uint64_t number = 0;
  for (int shift = 0;; shift += 7) {
    const uint64_t byte = static_cast<uint8_t>(Take(1)[0]);
    if (shift == 63 && byte > 1) Corrupted("a number has more than 64 bits");
    number |= (byte & 0x7f) << shift;
    if (byte < 0x80) return number;
  }
}

int64_t Decoder::Signed() {
  const uint64_t folded = Number();
  return static_cast<int64_t>((folded >> 1) ^ -(folded & 1));
}

double Decoder::Float() {
  double number = 0;
  std::memcpy(&number, Take(sizeof(number)).data(), sizeof(number));
  return number;
}

std::string_view Decoder::String() { return Take(Length()); }

int32_t Decoder::Index(size_t count, const char* what) {
  const uint64_t index = Number();
  if (index >= count || index > INT32_MAX) Corrupted(Concat("there is no ", what, " ", index));
  return static_cast<int32_t>(index);
}

uint32_t Decoder::Length() {
  const uint64_t length = Number();
  if (length > unclaimed_ || length > INT32_MAX) {
    Corrupted(Concat("it is too small to hold ", length, " more items"));
  }
  unclaimed_ -= length;
  return static_cast<uint32_t>(length);
}

}  // namespace keyrail::graph
