// Reductions along the middle dimension of an array, in any domain.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/format.h"
#include "kernels/per_isa.h"

// A row has the name, the term that is made of each element, how terms are combined, and the
// reduction that finishes the work from the results for equal parts.
#define SLIPSTREAM_REDUCTIONS(X)         \
  X(Sum, Element, Add, Sum)              \
  X(SumOfSquares, Square, Add, Sum)      \
  X(Mean, Distance, Add, Mean)           \
  X(Product, Element, Multiply, Product) \
  X(Max, Element, Greatest, Max)         \
  X(Min, Element, Least, Min)

namespace slipstream::kernels {

enum class Reduction : std::uint8_t {
#define SLIPSTREAM_ENUMERATOR(name, ...) name,
  SLIPSTREAM_REDUCTIONS(SLIPSTREAM_ENUMERATOR)
#undef SLIPSTREAM_ENUMERATOR
};

struct ReductionInfo {
  // Distances are from the line's first element, and give a mean, which is then exact for equal
  // numbers. A norm would magnify any error in it. Integers have only the first kind of term.
  enum Term : std::uint8_t { Element, Square, Distance };
  // Greatest and Least give NaN for a line that has one.
  enum Combine : std::uint8_t { Add, Multiply, Greatest, Least };

  const char* name;
  Term term;
  Combine combine;
  Reduction of_parts;

  // Whether the result is one of the elements.
  [[nodiscard]] constexpr bool picks() const {
    return term == Element && (combine == Greatest || combine == Least);
  }
};

inline constexpr ReductionInfo kReductions[] = {
#define SLIPSTREAM_ROW(name, term, combine, of_parts) \
  {#name, ReductionInfo::term, ReductionInfo::combine, Reduction::of_parts},
    SLIPSTREAM_REDUCTIONS(SLIPSTREAM_ROW)
#undef SLIPSTREAM_ROW
};

constexpr const ReductionInfo& info(Reduction reduction) {
  return kReductions[static_cast<int>(reduction)];
}

// A dense array [outer, length, inner] of a domain's numbers, worked on along its length.
struct Lines {
  Format format = Format::Float;
  std::int64_t outer = 1;
  std::int64_t length = 1;
  std::int64_t inner = 1;
};

// From lines to a dense [outer, inner].
struct ReduceShape {
  enum class Result : std::uint8_t {
    Value,
    Position,   // of a Max or a Min, as an int64: that of the first NaN, or else the first extreme
    Variance,   // about a Mean, worked out in float64
    Deviation,  // its root
  };

  Reduction reduction = Reduction::Sum;
  Lines lines;
  std::int64_t stride =
      0;  // the elements from one outer position to the next, which may leave gaps
  Result result = Result::Value;
  double divisor = 1;  // of a variance

  [[nodiscard]] std::int64_t results() const { return lines.outer * lines.inner; }
};

// Writes the results from `begin` to `end`, on this thread. None depends on the range.
SLIPSTREAM_DECLARE_PER_ISA(void reduce(const ReduceShape& shape, const std::byte* from,
                                       std::byte* to, std::int64_t begin, std::int64_t end));

inline void reduce(Isa isa, const ReduceShape& shape, const std::byte* from, std::byte* to,
                   std::int64_t begin, std::int64_t end) {
  SLIPSTREAM_FOR_ISA(isa, reduce)(shape, from, to, begin, end);
}

}  // namespace slipstream::kernels
