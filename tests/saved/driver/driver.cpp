// Calls a saved program on some threads. Each line of its input is a count of values, and each line
// of its output is a result. A value is a dtype, a rank, the sizes and the elements.
#include <slipstream.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iostream>
#include <list>
#include <numeric>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace {

using Call = std::vector<slipstream_value>;

template <class Visit>
void for_each_element(const slipstream_value& value, Visit visit) {
  const std::span sizes(value.sizes, std::max(value.rank, 0));
  const std::int64_t count =
      std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
  for (std::int64_t index = 0; index < count; ++index) {
    if (value.dtype == SLIPSTREAM_FLOAT32) visit(static_cast<float*>(value.data)[index]);
    if (value.dtype == SLIPSTREAM_FLOAT64) visit(static_cast<double*>(value.data)[index]);
    if (value.dtype == SLIPSTREAM_INT64) visit(static_cast<std::int64_t*>(value.data)[index]);
  }
}

slipstream_value read_value(std::list<std::vector<std::int64_t>>& memory) {
  int dtype = 0;
  std::int32_t rank = 0;
  std::cin >> dtype >> rank;
  std::size_t count = 1;
  std::vector<std::int64_t>& sizes = memory.emplace_back(std::max(rank, 0));
  for (std::int64_t& size : sizes) {
    std::cin >> size;
    count *= size;
  }
  const slipstream_value value{memory.emplace_back(count).data(),
                               static_cast<slipstream_dtype>(dtype), rank, sizes.data()};
  for_each_element(value, [](auto& element) { std::cin >> element; });
  return value;
}

std::string serve(slipstream_program* program, const std::vector<Call>& calls) {
  std::ostringstream out;
  for (const Call& call : calls) {
    slipstream_results* results = slipstream_call(program, call.data(), call.size());
    if (results == nullptr) return slipstream_error();
    std::size_t count = 0;
    const slipstream_value* values = slipstream_values(results, &count);
    for (const slipstream_value& value : std::span(values, count)) {
      out << value.dtype << ' ' << value.rank << ' ';
      for (std::int32_t dim = 0; dim < value.rank; ++dim) out << value.sizes[dim] << ' ';
      for_each_element(value, [&](auto element) { out << element << ' '; });
    }
    out << '\n';
    slipstream_free_results(results);
  }
  return out.str();
}

}  // namespace

int main(int count, char** arguments) {
  slipstream_program* program = slipstream_load(count == 3 ? arguments[1] : nullptr);
  if (program == nullptr) {
    std::cerr << slipstream_error();
    return 1;
  }
  std::list<std::vector<std::int64_t>> memory;
  std::vector<Call> calls;
  for (std::size_t values = 0; std::cin >> values;) {
    for (slipstream_value& value : calls.emplace_back(values)) value = read_value(memory);
  }
  std::vector<std::string> outputs(std::stoi(arguments[2]));
  {
    std::vector<std::jthread> threads;
    threads.reserve(outputs.size());
    for (std::string& output : outputs)
      threads.emplace_back([&] { output = serve(program, calls); });
  }
  for (const std::string& output : outputs) std::cout << output;
  slipstream_free_program(program);
}
