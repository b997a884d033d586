// Reductions of rows of adjacent floats, along them or across them.
#pragma once

#include <cstdint>

#include "kernels/per_isa.h"

// A row has the name, the term that is made of each element, how terms are combined, and the
// reduction that finishes the work from the results for equal parts.
#define SLIPSTREAM_REDUCTIONS(X)    \
  X(Sum, Element, Add, Sum)         \
  X(SumOfSquares, Square, Add, Sum) \
  X(Mean, Distance, Add, Mean)      \
  X(Max, Element, Greatest, Max)    \
  X(Min, Element, Least, Min)

namespace slipstream::kernels {

enum class Reduction : std::uint8_t {
#define SLIPSTREAM_ENUMERATOR(name, ...) name,
  SLIPSTREAM_REDUCTIONS(SLIPSTREAM_ENUMERATOR)
#undef SLIPSTREAM_ENUMERATOR
};

struct ReductionInfo {
  // Distances are from the row's first element, and give a mean, which is then exact for equal
  // numbers. A norm would magnify any error in it.
  enum Term : std::uint8_t { Element, Square, Distance };
  // Greatest and Least give NaN for a row that has one.
  enum Combine : std::uint8_t { Add, Greatest, Least };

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

// Calls `kernel.operator()<reduction>()`. Kernels only add terms or pick an element, so a row of
// another kind does not compile until it has kernels of its own.
template <class Kernel>
[[gnu::always_inline]] inline void with_reduction(Reduction reduction, const Kernel& kernel) {
  switch (reduction) {
#define SLIPSTREAM_CASE(name, ...)                                       \
  case Reduction::name:                                                  \
    static_assert(info(Reduction::name).combine == ReductionInfo::Add || \
                  info(Reduction::name).picks());                        \
    return kernel.template operator()<Reduction::name>();
    SLIPSTREAM_REDUCTIONS(SLIPSTREAM_CASE)
#undef SLIPSTREAM_CASE
  }
}

struct Rows {
  const float* data = nullptr;
  std::int64_t count = 0;
  std::int64_t width = 0;   // at least 1
  std::int64_t stride = 0;  // in elements
};

// Writes one float for each row, on this thread.
SLIPSTREAM_DECLARE_PER_ISA(void reduce_rows(Reduction reduction, const Rows& rows, float* out));

inline constexpr std::int64_t kWidestColumns = 512;

// Writes one float for each of at most kWidestColumns columns, on this thread.
SLIPSTREAM_DECLARE_PER_ISA(void reduce_columns(Reduction reduction, const Rows& rows, float* out));

inline void reduce(Isa isa, Reduction reduction, const Rows& rows, float* out) {
  SLIPSTREAM_FOR_ISA(isa, reduce_rows)(reduction, rows, out);
}

}  // namespace slipstream::kernels
