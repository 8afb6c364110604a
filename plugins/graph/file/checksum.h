// CRC-32C, with the processor's own instruction where it has one.
#pragma once

#include <cstdint>
#include <string_view>

namespace keyrail::graph {

// Continued from `so_far`.
uint32_t Checksum(std::string_view bytes, uint32_t so_far = 0);

// The checksum of two runs of bytes, one after the other, from that of each.
uint32_t JoinChecksums(uint32_t first, uint32_t second, uint64_t second_bytes);

}  // namespace keyrail::graph
