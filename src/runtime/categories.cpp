// PyTorch lets the categories race. Each draws an exponential time, and the one whose probability
// over that time is greatest wins. It takes a dozen operators to do so.
#include "runtime/categories.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <span>

namespace slipstream::runtime {
namespace {

constexpr std::int64_t kMostCategories = 1 << 24;

bool is_distribution(std::span<const float> row) {
  const auto is_chance = [](float each) { return each >= 0 && std::isfinite(each); };
  const auto is_possible = [](float each) { return std::isnormal(each); };
  return std::ranges::all_of(row, is_chance) && std::ranges::any_of(row, is_possible);
}

// The first NaN wins, as it does in `argmax`.
std::int64_t winner_of(std::span<const float> row, at::CPUGeneratorImpl& generator) {
  constexpr std::uint64_t kFraction = (std::uint64_t{1} << 53) - 1;
  std::int64_t winner = 0;
  float best = 0;
  for (std::int64_t index = 0; index < std::ssize(row); ++index) {
    const std::uint64_t bits = generator.random64() & kFraction;
    if ((row[index] == 0 && bits != 0) || std::isnan(best)) continue;
    const auto time = static_cast<float>(-std::log1p(-0x1p-53 * static_cast<double>(bits)));
    if (const float score = row[index] / time; !(score <= best)) {
      best = score;
      winner = index;
    }
  }
  return winner;
}

}  // namespace

bool draw_categories(torch::jit::Stack& stack) {
  const at::Tensor& chances = stack[0].toTensor();
  const at::Generator generator =
      stack[3].isNone() ? at::detail::getDefaultCPUGenerator() : stack[3].toGenerator();
  if (stack[1].toInt() != 1 || !chances.is_cpu() || !generator.device().is_cpu() ||
      chances.scalar_type() != at::kFloat || chances.is_neg() || !chances.is_contiguous() ||
      chances.dim() < 1 || chances.dim() > 2 || chances.numel() == 0 ||
      chances.size(-1) > kMostCategories ||
      std::cmp_less(chances.storage().nbytes(),
                    (chances.storage_offset() + chances.numel()) * sizeof(float)))
    return false;
  const std::int64_t width = chances.size(-1);
  const std::int64_t rows = chances.numel() / width;
  const auto row_at = [&](std::int64_t row) {
    return std::span(chances.const_data_ptr<float>() + (row * width), width);
  };
  for (std::int64_t row = 0; row < rows; ++row) {
    if (!is_distribution(row_at(row))) return false;
  }
  const at::Tensor winners = chances.dim() == 1 ? at::detail::empty_cpu({1}, at::kLong)
                                                : at::detail::empty_cpu({rows, 1}, at::kLong);
  auto& source = *static_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
  const std::scoped_lock lock(source.mutex_);
  for (std::int64_t row = 0; row < rows; ++row)
    winners.mutable_data_ptr<std::int64_t>()[row] = winner_of(row_at(row), source);
  stack = {winners};
  return true;
}

}  // namespace slipstream::runtime
