// What a type function reads its operands from, and gives its results to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ops/infer/functions.h"
#include "ops/infer/layout.h"
#include "ops/inference.h"

namespace slipstream::ops::infer {

inline constexpr c10::DispatchKeySet kInferenceKeys{c10::DispatchKey::CPU,
                                                    c10::DispatchKey::AutocastCPU};
inline constexpr c10::DispatchKeySet kNormalKeys =
    kInferenceKeys |
    c10::DispatchKeySet{c10::DispatchKey::AutogradCPU, c10::DispatchKey::ADInplaceOrView};

// A type function sees only ordinary CPU tensors, and the value of every integer that is no
// `Scalar`. For an operator that works in place, it describes the result as if that were new, and
// the call then checks that the first operand can take it.
//
// The first `raises` or `unknown` stands, whatever follows. So rule out what is unknown first.
class Call {
 public:
  Call(const Operator& op, std::span<const Operand> operands, const Modes& modes, Results& results)
      : op_(op), operands_(operands), modes_(modes), results_(results), first_(results.size()) {}

  Verdict run(TypeFunction* function);
  // Calls `function` on other operands, as a `_foreach_` operator does for each of its tensors.
  void delegate(TypeFunction* function, std::span<const Operand> operands);

  [[nodiscard]] const Modes& modes() const { return modes_; }
  [[nodiscard]] std::string_view overload() const { return op_.schema().overload_name(); }
  [[nodiscard]] bool in_place() const { return op_.is(InPlace); }
  // Whether autograd notes the call.
  [[nodiscard]] bool is_differentiated() const { return differentiated_; }

  // Operands, by position. Past the last one they are None.
  [[nodiscard]] std::size_t size() const { return operands_.size(); }
  const Operand& operator[](std::size_t position) const {
    return position < operands_.size() ? operands_[position] : kNone;
  }
  [[nodiscard]] bool has(std::size_t position) const { return !(*this)[position].is_none(); }
  [[nodiscard]] bool is_list(std::size_t position) const;
  [[nodiscard]] std::size_t count(std::size_t position) const;
  [[nodiscard]] Operand item(std::size_t position, std::size_t index) const;
  [[nodiscard]] std::int64_t integer(std::size_t position, std::int64_t if_none = 0) const {
    return has(position) ? operands_[position].integer : if_none;
  }
  [[nodiscard]] bool flag(std::size_t position) const { return integer(position) != 0; }
  [[nodiscard]] std::string_view text(std::size_t position) const;
  [[nodiscard]] Format format(std::size_t position, Format if_none) const {
    return static_cast<Format>(integer(position, static_cast<std::int64_t>(if_none)));
  }
  // These may give a verdict. What they return is then harmless.
  double real(const Operand& number);
  double real(std::size_t position) { return real((*this)[position]); }
  Dtype dtype(std::size_t position, Dtype if_none);
  // The dtype among four options: dtype, layout, device and pinning. Others than the CPU's
  // defaults are unknown.
  Dtype options(std::size_t first, Dtype if_none);
  void expect_cpu(std::size_t position);
  Dims integers(std::size_t position);  // of None there are none, and of one integer there is one
  // A dimension that may count from the end. A tensor of rank 0 has the dimension 0.
  std::int64_t wrap(std::int64_t dim, std::int64_t rank);
  std::int64_t dim(std::size_t position, std::int64_t rank) {
    return wrap(integer(position), rank);
  }
  // A bit for each dimension in a list. It raises if one is there twice.
  std::uint64_t dim_set(std::size_t position, std::int64_t rank);

  // Verdicts.
  void raises() { settle(Verdict::Raises); }
  void unknown() { settle(Verdict::Unknown); }
  [[nodiscard]] bool failed() const { return verdict_ != Verdict::Known; }
  // Which other dtypes a kernel has changes between releases, so those are unknown.
  void expect(Dtype dtype, Dtypes supported) {
    if (!is_in(dtype, supported)) unknown();
  }
  // The number at that position, if there is one, is converted with a check for overflow.
  void converts(std::size_t position, Dtype dtype) {
    if ((*this)[position].is_number && !fits_in(operands_[position], dtype)) unknown();
  }

  // Results, in order. A reference lasts until the next one is added.
  Result& fresh(Dtype dtype);  // the caller sets its sizes and strides
  Result& fresh(Dtype dtype, Ints sizes, Format format = Format::Contiguous);
  Result& fresh(const Strided& layout);
  Result& fresh_like(const Strided& x, Dtype dtype, Format format = Format::Preserve);
  Result& view(std::size_t position = 0, std::size_t index = 0);  // it starts as a plain alias
  // It shares memory, but autograd does not take it for a view.
  Result& untracked_view(std::size_t position = 0);
  Result& same(std::size_t position = 0, std::size_t index = 0);
  void undefined() { results_.emplace_back().kind = Result::Kind::Undefined; }
  void number(Dtype kind);

  // No gradient flows to the results that follow, or only from one operand.
  void cut_history() { differentiated_ = false; }
  void follow_history_of(std::size_t position) {
    differentiated_ &= (*this)[position].requires_grad;
  }

  // How an operator that works in place treats memory that is shared.
  enum class Overlap : std::uint8_t {
    Doubtful,     // the verdict is unknown
    Elementwise,  // it raises on an expanded target, and on an operand that partly overlaps that
    Harmless,     // the target may be expanded
  };
  void writes_nothing() { writes_ = false; }
  void set_overlap(Overlap overlap) { overlap_ = overlap; }

 private:
  static constexpr Operand kNone{};

  void settle(Verdict verdict) {
    if (!failed()) verdict_ = verdict;
  }
  bool survey();
  Result& alias(Result::Kind kind, const Operand& x, std::size_t position, std::size_t index);
  void check_overlap(const Operand& other);
  void write_first_operand();

  const Operator& op_;
  std::span<const Operand> operands_;
  const Modes& modes_;
  Results& results_;
  std::size_t first_;  // of its own results
  Verdict verdict_ = Verdict::Known;
  Overlap overlap_ = Overlap::Doubtful;
  bool differentiated_ = false;
  bool writes_ = true;
};

}  // namespace slipstream::ops::infer
