#include "runtime/launch.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/parallel.h"
#include "runtime/memory/arena.h"

namespace slipstream::runtime {
namespace {

// Turns addresses into pointers. Within a band, `block` holds the rows from `first_row` on.
struct Memory {
  std::byte* const* bases;
  std::byte* block = nullptr;
  std::int64_t first_row = 0;

  template <class T = std::byte>
  [[nodiscard]] T* at(const Address& address) const {
    return reinterpret_cast<T*>(address.base == kBlockBase
                                    ? block + (address.offset - first_row * address.row_bytes)
                                    : bases[address.base] + address.offset);
  }

  void find_streams(const BoundLoop& member, std::byte** data) const {
    for (const Address& address : member.streams) *data++ = at(address);
  }
};

bool run_member(kernels::Isa isa, const BandMember& member, const Memory& memory,
                std::int64_t begin, std::int64_t end) {
  if (const auto* loop = std::get_if<BoundLoop>(&member)) {
    std::byte* data[kernels::kMaxStreams];
    memory.find_streams(*loop, data);
    loop->loop(data, begin * loop->elements_per_row, end * loop->elements_per_row);
    return true;
  }
  if (const auto* lookup = std::get_if<BoundLookup>(&member)) {
    kernels::LookupOperands operands{memory.at(lookup->table), memory.at(lookup->dense)};
    for (int i = 0; i < lookup->shape.indices; ++i)
      operands.indices[i] = memory.at(lookup->indices[i]);
    return look_up(isa, lookup->shape, operands, begin * lookup->pieces_per_row,
                   end * lookup->pieces_per_row);
  }
  const auto& reduce = std::get<BoundReduction>(member);
  kernels::reduce(isa, reduce.shape, memory.at(reduce.source), memory.at(reduce.result),
                  begin * reduce.results_per_row, end * reduce.results_per_row);
  return true;
}

// A block holds the rows that the second member has yet to do, and then the first's new ones.
void run_staggered(kernels::Isa isa, const BandStep& step, std::byte* const* bases) {
  const Arena block(step.block_bytes);
  for (std::int64_t row = 0; row < step.rows; row += step.block_rows) {
    const Memory memory{bases, block.data(), row - step.lag};
    const std::int64_t stop = std::min(step.rows, row + step.block_rows);
    run_member(isa, step.members[0], memory, row, stop);
    run_member(isa, step.members[1], memory, std::max<std::int64_t>(row - step.lag, 0),
               stop == step.rows ? stop : stop - step.lag);
    for (const Address& address : step.carried) {
      std::byte* start = block.data() + address.offset;
      std::memcpy(start, start + step.block_rows * address.row_bytes, step.lag * address.row_bytes);
    }
  }
}

struct Epilogue {
  const kernels::Loop* loop;
  const kernels::MatmulShape* shape;
  std::byte* data[kernels::kMaxStreams];

  static void run(void* context, const kernels::MatmulBlock& block) {
    const auto& [loop, shape, data] = *static_cast<const Epilogue*>(context);
    std::int64_t begin = (block.batch * shape->m + block.row) * shape->n + block.column;
    if (block.columns == shape->n) return (*loop)(data, begin, begin + block.rows * shape->n);
    for (std::int64_t row = 0; row < block.rows; ++row, begin += shape->n) {
      (*loop)(data, begin, begin + block.columns);
    }
  }
};

}  // namespace

bool launch(kernels::Isa isa, const BandStep& step, std::byte* const* bases, std::int64_t first_row,
            std::int64_t end_row) {
  const std::int64_t rows = end_row - first_row;
  if (step.members.size() == 1 && rows <= step.thread_rows)
    return run_member(isa, step.members[0], {bases}, first_row, end_row);
  if (step.lag != 0) {
    run_staggered(isa, step, bases);
    return true;
  }
  std::atomic<bool> stands = true;
  kernels::parallel_for(rows, step.thread_rows, [&](std::int64_t begin, std::int64_t end) {
    const Arena block(step.block_bytes);
    begin += first_row;
    end += first_row;
    for (std::int64_t row = begin; row < end; row += step.block_rows) {
      const Memory memory{bases, block.data(), row};
      const std::int64_t stop = std::min(end, row + step.block_rows);
      for (const BandMember& member : step.members) {
        if (!run_member(isa, member, memory, row, stop))
          return stands.store(false, std::memory_order_relaxed);
      }
    }
  });
  return stands.load(std::memory_order_relaxed);
}

void launch(kernels::Isa isa, const AttentionStep& step, std::byte* const* bases) {
  const Memory memory{bases};
  const auto& [query, key, value, mask, result] = step.operands;
  kernels::attention(isa, step.shape,
                     {memory.at<float>(query), memory.at<float>(key), memory.at<float>(value),
                      memory.at(mask), memory.at<float>(result)});
}

void launch(kernels::Isa /*isa*/, const ProductStep& step, std::byte* const* bases) {
  const Memory memory{bases};
  const auto& [a, b, bias, c] = step.operands;
  const kernels::MatmulOperands operands{memory.at<float>(a), memory.at(b), memory.at<float>(bias),
                                         memory.at<float>(c)};
  if (!step.epilogue) return step.matmul(operands);
  Epilogue epilogue{&step.epilogue->loop, &step.matmul.shape()};
  memory.find_streams(*step.epilogue, epilogue.data);
  step.matmul(operands, {Epilogue::run, &epilogue});
}

void launch(kernels::Isa /*isa*/, const ConvolutionStep& step, std::byte* const* bases) {
  const auto at = [&](int operand) { return Memory{bases}.at<float>(step.operands[operand]); };
  step.convolution({at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)});
}

bool exchange(const NumberStep& step, std::byte* const* bases, ir::Number* numbers) {
  const Memory memory{bases};
  ir::Number& number = numbers[step.work.number];
  if (!step.work.from_memory && step.format == kernels::Format::Double) {
    *memory.at<double>(step.element) =
        number.is_float() ? number.real() : static_cast<double>(number.bits);
    return true;
  }
  if (!step.work.from_memory) {
    float& element = *memory.at<float>(step.element);
    element =
        number.is_float() ? static_cast<float>(number.real()) : static_cast<float>(number.bits);
    return !step.work.checked || !std::isfinite(number.real()) ||
           std::abs(number.real()) <= std::numeric_limits<float>::max();
  }
  switch (step.format) {
    case kernels::Format::Float:
      number = ir::Number::of(double{*memory.at<float>(step.element)});
      break;
    case kernels::Format::Double: number = ir::Number::of(*memory.at<double>(step.element)); break;
    case kernels::Format::Bool:
      number = ir::Number::of(*memory.at<std::uint8_t>(step.element) != 0);
      break;
    default: number = ir::Number::of(*memory.at<std::int64_t>(step.element));
  }
  return true;
}

bool attempt(kernels::Isa isa, const RoutineStep& step, std::byte* const* bases) {
  std::byte* operands[kernels::kMaxRoutineOperands];
  std::ranges::transform(step.operands, operands,
                         [&](const Address& address) { return Memory{bases}.at(address); });
  return std::visit([&](const auto& shape) { return kernels::run(isa, shape, operands); },
                    step.routine);
}

}  // namespace slipstream::runtime
