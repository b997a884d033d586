// The strides of `einsum`'s result come from the steps that it takes, so this takes them too:
// it gives every operand one dimension for each label, and then multiplies them in pairs.
#include <algorithm>
#include <array>
#include <bit>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

// Letters come first, in the order of their codes, and then the dimensions of an ellipsis.
constexpr int kLetters = 52;
constexpr int kMostLabels = 64;
using Labels = c10::SmallVector<std::int8_t, 8>;

struct Equation {
  c10::SmallVector<Labels, 3> inputs;
  Labels order;  // the result's labels, and then those that are summed over
  std::size_t kept = 0;
};

// False if the term is not valid. An ellipsis is -1.
bool parse_term(std::string_view term, Labels& labels) {
  for (std::size_t at = 0; at < term.size(); ++at) {
    const char letter = term[at];
    if (letter >= 'A' && letter <= 'Z') {
      labels.push_back(static_cast<std::int8_t>(letter - 'A'));
    } else if (letter >= 'a' && letter <= 'z') {
      labels.push_back(static_cast<std::int8_t>(letter - 'a' + 26));
    } else if (term.substr(at, 3) == "..." && std::ranges::count(labels, -1) == 0) {
      labels.push_back(-1);
      at += 2;
    } else if (letter != ' ') {
      return false;
    }
  }
  return true;
}

void open_ellipsis(Labels& labels, std::int64_t width) {
  auto* at = std::ranges::find(labels, -1);
  if (at == labels.end()) return;
  at = labels.erase(at);
  for (std::int64_t dim = width - 1; dim >= 0; --dim)
    at = labels.insert(at, static_cast<std::int8_t>(kLetters + dim));
}

// Nothing if it is not valid, or if its ellipses differ in width.
std::optional<Equation> parse_equation(const Call& call) {
  const std::string_view text = call.text(0);
  const std::size_t arrow = text.find("->");
  const std::string_view left = text.substr(0, arrow);
  Equation equation;
  std::array<std::int8_t, kMostLabels> uses{};
  std::uint64_t used = 0;
  std::optional<std::int64_t> width;
  for (std::size_t start = 0; start <= left.size();) {
    const std::size_t end = std::min(left.find(',', start), left.size());
    if (equation.inputs.size() == call.count(1)) return std::nullopt;
    const std::int64_t rank = call.item(1, equation.inputs.size()).rank();
    Labels& labels = equation.inputs.emplace_back();
    if (!parse_term(left.substr(start, end - start), labels)) return std::nullopt;
    if (std::ranges::count(labels, -1) != 0) {
      const std::int64_t own = rank + 1 - std::ssize(labels);
      if (own < 0 || own > kMostLabels - kLetters || width.value_or(own) != own)
        return std::nullopt;
      open_ellipsis(labels, *(width = own));
    }
    if (std::ssize(labels) != rank) return std::nullopt;
    for (const std::int8_t label : labels) {
      uses[label] = static_cast<std::int8_t>(std::min(uses[label] + 1, 2));
      used |= std::uint64_t{1} << label;
    }
    start = end + 1;
  }
  if (equation.inputs.size() != call.count(1)) return std::nullopt;

  Labels& order = equation.order;
  if (arrow == std::string_view::npos) {
    order.push_back(-1);
    for (std::int8_t label = 0; label < kLetters; ++label) {
      if (uses[label] == 1) order.push_back(label);
    }
  } else if (!parse_term(text.substr(arrow + 2), order)) {
    return std::nullopt;
  }
  open_ellipsis(order, width.value_or(0));
  equation.kept = order.size();
  for (const std::int8_t label : order) {
    if ((used >> label & 1) == 0) return std::nullopt;
    used &= ~(std::uint64_t{1} << label);
  }
  // An ellipsis that is summed over comes before the letters that are.
  for (std::uint64_t rest = std::rotr(used, kLetters); rest != 0; rest &= rest - 1)
    order.push_back(static_cast<std::int8_t>((std::countr_zero(rest) + kLetters) % kMostLabels));
  return equation;
}

// Nothing if a label comes twice, which takes a diagonal.
std::optional<Temporary> aligned(const Strided& x, const Labels& labels, const Labels& order) {
  Temporary result{Dims(order.size(), 1), Dims(order.size(), 1), x.dtype};
  std::uint64_t seen = 0;
  for (std::size_t dim = 0; dim < labels.size(); ++dim) {
    const auto place = std::ranges::find(order, labels[dim]) - order.begin();
    if ((seen >> place & 1) != 0) return std::nullopt;
    seen |= std::uint64_t{1} << place;
    result.sizes[place] = x.sizes[dim];
    result.strides[place] = x.strides[dim];
  }
  return result;
}

void sum_over(Temporary& x, std::uint64_t dims) {
  if (dims == 0) return;
  for (; dims != 0; dims &= dims - 1) x.sizes[std::countr_zero(dims)] = 1;
  set_strides(x.strides, x.sizes);
}

// A batched product, whose result holds the shared dimensions and then those of each factor.
Temporary contracted(const Temporary& a, const Temporary& b, std::uint64_t summed) {
  if (summed == 0) return iterated(a.dtype, {a, b});
  std::uint64_t shared = 0;
  std::uint64_t left = 0;
  std::uint64_t right = 0;
  Temporary result = a;
  for (std::size_t dim = 0; dim < a.sizes.size(); ++dim) {
    const std::uint64_t bit = std::uint64_t{1} << dim;
    const bool is_summed = (summed & bit) != 0;
    result.sizes[dim] = is_summed ? 1 : std::max(a.sizes[dim], b.sizes[dim]);
    if (!is_summed) (a.sizes[dim] == 1 ? right : b.sizes[dim] == 1 ? left : shared) |= bit;
  }
  // The factors change places if that leaves the dimensions in order.
  if (left != 0 && right != 0 && std::bit_floor(right) < (left & -left)) std::swap(left, right);
  std::int64_t stride = 1;
  for (std::uint64_t group : {right, summed, left, shared}) {
    for (; group != 0; group -= std::bit_floor(group)) {
      const auto dim = std::bit_width(group) - 1;
      result.strides[dim] = stride;
      stride *= result.sizes[dim];
    }
  }
  return result;
}

using Factors = c10::SmallVector<Temporary, 3>;

// Takes two factors out, and gives their product, summed over the labels that no other has.
Temporary take_product(Factors& factors, std::int64_t first, std::int64_t second,
                       std::size_t kept) {
  Temporary b = std::move(factors[second]);
  factors.erase(factors.begin() + second);
  Temporary a = std::move(factors[first]);
  factors.erase(factors.begin() + first);
  std::uint64_t in_a = 0;
  std::uint64_t in_b = 0;
  for (std::size_t dim = kept; dim < a.sizes.size(); ++dim) {
    if (std::ranges::any_of(factors, [&](const Temporary& x) { return x.sizes[dim] != 1; }))
      continue;
    if (a.sizes[dim] != 1) in_a |= std::uint64_t{1} << dim;
    if (b.sizes[dim] != 1) in_b |= std::uint64_t{1} << dim;
  }
  sum_over(a, in_a & ~in_b);
  sum_over(b, in_b & ~in_a);
  return contracted(a, b, in_a & in_b);
}

}  // namespace

void einsum(Call& call) {
  const std::optional<Equation> equation = parse_equation(call);
  if (!equation) return call.unknown();
  const Dtype dtype = call.item(1, 0).dtype;
  call.expect(dtype, kInexact | set_of(c10::kLong));
  Factors factors;
  Dims sizes;
  for (std::size_t index = 0; index < call.count(1); ++index) {
    const Operand x = call.item(1, index);
    std::optional<Temporary> factor = aligned(x, equation->inputs[index], equation->order);
    if (!factor || x.dtype != dtype || x.numel() == 0) return call.unknown();
    if (!broadcast_with(sizes, factor->sizes)) return call.raises();
    factors.push_back(std::move(*factor));
  }
  sizes.resize(equation->kept);
  const bool sums = equation->kept < equation->order.size();
  const Dims path = call.integers(2);
  if (call.has(2) && (factors.size() == 1 || path.size() != 2 * (factors.size() - 1)))
    return call.unknown();
  if (factors.size() == 1) {
    TensorType& type = (sums ? call.fresh(dtype, sizes) : call.view(1, 0)).type;
    if (sums) return;
    type.sizes = sizes;
    type.strides = factors[0].strides;
    return;
  }
  for (std::size_t step = 0; factors.size() > 1; step += 2) {
    const std::int64_t first = call.has(2) ? std::min(path[step], path[step + 1]) : 0;
    const std::int64_t second = call.has(2) ? std::max(path[step], path[step + 1]) : 1;
    if (first < 0 || first == second || second >= std::ssize(factors)) return call.unknown();
    Temporary product = take_product(factors, first, second, equation->kept);
    factors.insert(call.has(2) ? factors.end() : factors.begin(), std::move(product));
  }
  call.fresh(sums ? reshaped(factors[0], sizes) : factors[0]);
}

}  // namespace slipstream::ops::infer
