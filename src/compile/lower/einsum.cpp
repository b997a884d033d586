// An einsum of two operands, as one batched matrix product.
#include <algorithm>
#include <string>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

// An array, and a letter for each of its dimensions.
struct Labelled {
  Array array;
  std::string labels;

  [[nodiscard]] bool has(char label) const { return labels.find(label) != std::string::npos; }
  [[nodiscard]] std::int64_t size(char label) const { return array.sizes[labels.find(label)]; }

  [[nodiscard]] Array ordered(const std::string& order) const {
    c10::DimVector dims;
    for (const char label : order) dims.push_back(static_cast<std::int64_t>(labels.find(label)));
    return array.permuted(dims);
  }
};

// The dimensions of an ellipsis get digits, counting from the last.
Labelled label(Builder& b, const Array& array, std::string labels) {
  if (const std::size_t dots = labels.find("..."); dots != std::string::npos) {
    std::string digits;
    for (auto left = array.rank() + 3 - std::ssize(labels); left > 0; --left) {
      digits.push_back(static_cast<char>('0' + left));
    }
    labels.replace(dots, 3, digits);
  }
  for (const char letter : labels) b.require(std::ranges::count(labels, letter) == 1);
  return {array, labels};
}

// As [batch, rows, columns]: a view if each group of dimensions can be one, and otherwise a copy.
Array as_matrices(Builder& b, const Labelled& x, const std::string (&groups)[3]) {
  Array matrices = x.array;
  matrices.sizes.clear();
  matrices.strides.clear();
  bool is_view = true;
  for (const std::string& group : groups) {
    Access access;
    std::int64_t size = 1;
    for (std::size_t i = group.size(); i-- > 0;) {
      access.add_outer({x.size(group[i]), x.array.strides[x.labels.find(group[i])]});
      size *= x.size(group[i]);
    }
    is_view &= access.extents.size() <= 1;
    matrices.sizes.push_back(size);
    matrices.strides.push_back(access.extents.empty() ? 0 : access.extents[0].stride);
  }
  if (is_view) return matrices;
  return b.row_major(x.ordered(groups[0] + groups[1] + groups[2])).reshaped(matrices.sizes);
}

}  // namespace

void einsum(Builder& b) {
  std::string equation = b.constant("equation").toStringRef();
  std::erase(equation, ' ');
  const std::vector<Array> arrays = b.inputs("tensors");
  const std::size_t comma = equation.find(',');
  const std::size_t arrow = equation.find("->");
  if (!b.require(arrays.size() == 2 && std::ranges::count(equation, ',') == 1 &&
                 arrow != std::string::npos && b.result().dtype == b.domain() && b.is_real())) {
    return;
  }
  const Labelled left = label(b, arrays[0], equation.substr(0, comma));
  const Labelled right = label(b, arrays[1], equation.substr(comma + 1, arrow - comma - 1));
  const Labelled out = label(b, b.result(), equation.substr(arrow + 2));
  if (!b.require(left.array.dtype == b.domain() && right.array.dtype == b.domain())) return;

  std::string batch;
  std::string rows;
  std::string columns;
  std::string summed;
  for (const char letter : left.labels) {
    b.require(right.has(letter) ? right.size(letter) == left.size(letter) : out.has(letter));
    (!right.has(letter) ? rows : out.has(letter) ? batch : summed).push_back(letter);
  }
  for (const char letter : right.labels) {
    if (!left.has(letter) && b.require(out.has(letter))) columns.push_back(letter);
  }
  if (!b.accepted()) return;
  const Array target = out.ordered(batch + rows + columns);
  if (summed.empty()) {
    Array x = left.ordered(batch + rows);
    Array y = right.ordered(batch + columns);
    while (x.rank() < target.rank()) x = x.unsqueeze(-1);
    while (y.rank() < target.rank()) y = y.unsqueeze(std::ssize(batch));
    return b.copy(b.map(kernels::Op::Mul, {x, y}), target);
  }
  const Array x = as_matrices(b, left, {batch, rows, summed});
  const Array y = as_matrices(b, right, {batch, summed, columns});
  b.copy(multiply_matrices(b, x, y, {}).reshaped(target.sizes), target);
}

}  // namespace slipstream::compile
