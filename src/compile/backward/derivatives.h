// What the tables of derivatives share. A rule saves no more than the operator's own node does in
// eager.
#pragma once

#include <initializer_list>
#include <span>
#include <string_view>

#include "compile/backward/pass_writer.h"

namespace slipstream::compile {

struct DerivativeRow {
  std::initializer_list<std::string_view> operators;
  DerivativeRule rule;
};

std::span<const DerivativeRow> pointwise_derivatives();
std::span<const DerivativeRow> reduction_derivatives();
std::span<const DerivativeRow> copy_derivatives();
std::span<const DerivativeRow> layer_derivatives();

// The gradient of the one operand, from that of the result.
template <ir::ValueId (*Formula)(PassWriter&, ir::ValueId)>
void of_unary(PassWriter& w) {
  w.give("self", Formula(w, w.gradient()));
}

// Of a constant argument.
double number_of(PassWriter& w, std::string_view name);
std::int64_t dim_of(PassWriter& w, std::string_view name, std::int64_t rank);

ir::ValueId scaled(PassWriter& w, ir::ValueId x, double factor);

// Channels are the second dimension. These go from one number for each to a tensor, and back.
ir::ValueId along_channels(PassWriter& w, ir::ValueId x, std::int64_t rank);
ir::ValueId channel_totals(PassWriter& w, ir::ValueId x);

}  // namespace slipstream::compile
