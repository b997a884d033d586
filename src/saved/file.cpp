#include "saved/file.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>
#include <system_error>
#include <utility>

#include "saved/checksum.h"
#include "saved/errors.h"

namespace slipstream::saved {
namespace {

constexpr std::pair<std::string_view, c10::ScalarType> kDtypes[] = {
    {"F64", at::kDouble},    {"F32", at::kFloat},        {"F16", at::kHalf},
    {"BF16", at::kBFloat16}, {"I64", at::kLong},         {"I32", at::kInt},
    {"I16", at::kShort},     {"I8", at::kChar},          {"U8", at::kByte},
    {"BOOL", at::kBool},     {"C64", at::kComplexFloat}, {"C128", at::kComplexDouble}};

// The header starts with this, and then the checksum of all that follows it.
constexpr std::string_view kOpening = R"({"__metadata__":{"slipstream_crc32":")";
constexpr std::size_t kChecksumDigits = 8;
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

struct Mapping {
  std::shared_ptr<char> data;
  std::size_t size = 0;
};

Mapping map_file(const std::string& path) {
  const auto check = [&](bool has_worked) {
    if (!has_worked) throw std::system_error(errno, std::generic_category(), path);
  };
  // Opening a pipe would otherwise wait for its writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  check(descriptor >= 0);
  const auto close_it = c10::make_scope_exit([&] { close(descriptor); });
  struct stat status{};
  check(fstat(descriptor, &status) == 0);
  const auto size = static_cast<std::size_t>(status.st_size);
  insist(S_ISREG(status.st_mode), "it is not a regular file");
  insist(size >= kLengthBytes + kOpening.size() + kChecksumDigits, "it has only ", size, " bytes");
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor, 0);
  check(data != MAP_FAILED);
  return {{static_cast<char*>(data), [size](char* start) { munmap(start, size); }}, size};
}

at::Tensor tensor_in(const Mapping& mapping, std::size_t data_start, const Json& entry) {
  const c10::ScalarType dtype = dtype_named(entry["dtype"].text());
  const c10::DimVector sizes = read_dims(entry["shape"]);
  const auto item = static_cast<std::int64_t>(c10::elementSize(dtype));
  checked_span(sizes, c10::DimVector(sizes.size()));
  const std::int64_t bytes = c10::multiply_integers(sizes) * item;
  const Json::Array& offsets = entry["data_offsets"].items();
  insist(offsets.size() == 2, "a tensor has not two offsets");
  const std::int64_t begin = offsets[0].integer(0);
  const std::int64_t end = offsets[1].integer(begin);
  insist(std::cmp_less_equal(end, mapping.size - data_start),
         "it is truncated: a tensor ends at byte ", data_start + end, " of ", mapping.size);
  insist(end - begin == bytes && (data_start + begin) % item == 0,
         "a tensor's bytes do not fit its type");
  char* data = mapping.data.get() + data_start + begin;
  insist(dtype != at::kBool ||
             std::all_of(data, data + bytes, [](char each) { return (each & ~1) == 0; }),
         "a tensor of truths has another number");
  return at::from_blob(data, sizes, [owner = mapping.data](void*) {}, dtype);
}

}  // namespace

File read_file(const std::string& path) {
  const Mapping mapping = map_file(path);
  const std::string_view all(mapping.data.get(), mapping.size);
  insist(all.substr(kLengthBytes).starts_with(kOpening), "it is not a saved Slipstream program");
  std::uint64_t length = 0;
  std::memcpy(&length, mapping.data.get(), kLengthBytes);
  insist(length <= kMaxHeaderBytes, "its header has ", length, " bytes, and the limit is ",
         kMaxHeaderBytes);
  insist(length <= all.size() - kLengthBytes, "it is truncated within its header");

  const Json header = Json::parse(all.substr(kLengthBytes, length));
  const Json& metadata = header["__metadata__"];
  const std::int64_t version = Json::parse(metadata["slipstream_version"].text()).integer(1);
  insist(version <= kVersion, "it has format ", version,
         ", and this Slipstream reads formats up to ", kVersion, "; upgrade Slipstream to load it");
  File file;
  for (const auto& [name, entry] : header.members()) {
    if (&entry != &metadata) file.tensors[name] = tensor_in(mapping, kLengthBytes + length, entry);
  }
  const char* digits = mapping.data.get() + kLengthBytes + kOpening.size();
  std::uint32_t stated = 0;
  std::from_chars(digits, digits + kChecksumDigits, stated, 16);
  insist(stated == crc32_of(all.substr(kLengthBytes + kOpening.size() + kChecksumDigits)),
         "it is damaged: its checksum is wrong");
  file.program = Json::parse(metadata["slipstream_program"].text());
  return file;
}

c10::ScalarType dtype_named(std::string_view name) {
  for (const auto& [each, dtype] : kDtypes) {
    if (each == name) return dtype;
  }
  refuse("it has the unknown dtype \"", name, "\"");
}

std::string_view name_of(c10::ScalarType dtype) {
  for (const auto& [name, each] : kDtypes) {
    if (each == dtype) return name;
  }
  return "";
}

c10::DimVector read_dims(const Json& json) {
  insist(std::ssize(json.items()) <= kMaxRank, "a tensor has more than ", kMaxRank, " dimensions");
  c10::DimVector dims;
  for (const Json& each : json.items()) dims.push_back(each.integer(0, kMaxElements));
  return dims;
}

std::int64_t checked_span(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  insist(sizes.size() == strides.size(), "a tensor has not one stride for each size");
  double count = 1;
  double span = 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    const auto size = static_cast<double>(std::max<std::int64_t>(sizes[dim], 1));
    count *= size;
    span += (size - 1) * static_cast<double>(strides[dim]);
  }
  insist(std::max(count, span) <= kMaxElements, "a tensor has more than ", kMaxElements,
         " elements");
  return std::ranges::count(sizes, 0) != 0 ? 0 : static_cast<std::int64_t>(span);
}

}  // namespace slipstream::saved
