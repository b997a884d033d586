// The outside of a saved program: a safetensors file, with a checksum. docs/shipping.md has the
// format.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "saved/json.h"

namespace slipstream::saved {

inline constexpr std::int64_t kVersion = 1;
inline constexpr std::size_t kMaxHeaderBytes = std::size_t{32} << 20;
inline constexpr std::int64_t kMaxRank = 16;
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 32;  // of one tensor, and its span

struct File {
  Json program;
  // They lie in a private mapping of the file, which lasts as long as any of them.
  std::unordered_map<std::string, at::Tensor> tensors;
};

// It throws std::system_error if the file cannot be read.
File read_file(const std::string& path);

// By safetensors' names. The name is empty for a type that has none.
c10::ScalarType dtype_named(std::string_view name);
std::string_view name_of(c10::ScalarType dtype);

// Sizes or strides, each within the limits.
c10::DimVector read_dims(const Json& json);
// From the first element to the last, which with their count must be within the limit.
std::int64_t checked_span(c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace slipstream::saved
