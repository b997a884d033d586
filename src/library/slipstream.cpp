// No exception may leave these functions.
#include "library/slipstream.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string>

#include "saved/errors.h"
#include "saved/file.h"
#include "saved/program.h"

// NOLINTBEGIN(readability-identifier-naming)
struct slipstream_program : slipstream::saved::Program {
  using Program::Program;
};

struct slipstream_results {
  c10::SmallVector<at::Tensor, 4> tensors;
  c10::SmallVector<slipstream_value, 4> values;
};
// NOLINTEND(readability-identifier-naming)

namespace slipstream::library {
namespace {

// In the order of slipstream_dtype.
constexpr c10::ScalarType kDtypes[] = {
    at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong,         at::kInt,
    at::kShort, at::kChar,   at::kByte, at::kBool,     at::kComplexFloat, at::kComplexDouble};

thread_local std::string last_error;

template <class Make>
auto or_null(const Make& make) noexcept -> decltype(make()) {
  try {
    return make();
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return nullptr;
}

c10::IValue number_from(const void* data, c10::ScalarType dtype) {
  if (dtype == at::kDouble) return *static_cast<const double*>(data);
  if (dtype == at::kLong) return *static_cast<const std::int64_t*>(data);
  saved::insist(dtype == at::kBool, "a number must be FLOAT64, INT64 or BOOL");
  return *static_cast<const bool*>(data);
}

c10::IValue argument_from(const slipstream_value& value) {
  saved::insist(static_cast<std::size_t>(value.dtype) < std::size(kDtypes) &&
                    value.rank >= SLIPSTREAM_NUMBER && value.rank <= saved::kMaxRank &&
                    (value.rank <= 0 || value.sizes != nullptr),
                "an argument has no valid dtype, rank or sizes");
  const c10::ScalarType dtype = kDtypes[value.dtype];
  const c10::IntArrayRef sizes(value.sizes, std::max(value.rank, 0));
  const std::size_t bytes =
      at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  saved::insist(std::ranges::none_of(sizes, [](std::int64_t size) { return size < 0; }) &&
                    (value.data != nullptr || bytes == 0),
                "an argument has a negative size, or no data");
  if (value.rank == SLIPSTREAM_NUMBER) return number_from(value.data, dtype);
  // `from_blob` takes longer than a small program does.
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(value.data, c10::kCPU));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

void add_results(const c10::IValue& result, slipstream_results& results) {
  if (result.isTuple()) {
    for (const c10::IValue& item : result.toTupleRef().elements()) add_results(item, results);
  } else if (result.isList()) {
    for (const c10::IValue& item : result.toListRef()) add_results(item, results);
  } else if (result.isGenericDict()) {
    for (const auto& entry : result.toGenericDict()) add_results(entry.value(), results);
  } else if (result.isTensor() || result.isScalar()) {
    const at::Tensor& tensor =
        results.tensors.emplace_back(result.isTensor() ? result.toTensor().contiguous()
                                                       : at::scalar_to_tensor(result.toScalar()));
    const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type());
    results.values.push_back(
        {tensor.data_ptr(), static_cast<slipstream_dtype>(dtype - kDtypes),
         result.isTensor() ? static_cast<std::int32_t>(tensor.dim()) : SLIPSTREAM_NUMBER,
         tensor.sizes().data()});
  }
}

}  // namespace
}  // namespace slipstream::library

slipstream_program* slipstream_load(const char* path) {
  return slipstream::library::or_null([&] {
    slipstream::saved::insist(path != nullptr, "the path is null");
    return new slipstream_program(path);
  });
}

void slipstream_free_program(slipstream_program* program) { delete program; }

slipstream_results* slipstream_call(slipstream_program* program, const slipstream_value* arguments,
                                    size_t count) {
  return slipstream::library::or_null([&] {
    slipstream::saved::insist(program != nullptr && (arguments != nullptr || count == 0),
                              "the program or the arguments are null");
    c10::SmallVector<c10::IValue, 8> given;
    for (const slipstream_value& each : std::span(arguments, count))
      given.push_back(slipstream::library::argument_from(each));
    auto results = std::make_unique<slipstream_results>();
    slipstream::library::add_results(program->call_flat(given), *results);
    return results.release();
  });
}

const slipstream_value* slipstream_values(const slipstream_results* results, size_t* count) {
  if (count != nullptr) *count = results != nullptr ? results->values.size() : 0;
  return results != nullptr ? results->values.data() : nullptr;
}

void slipstream_free_results(slipstream_results* results) { delete results; }

const char* slipstream_error() { return slipstream::library::last_error.c_str(); }
