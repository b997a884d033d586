// Attention written out as products and a softmax, for where its weights are needed.
#pragma once

#include <array>
#include <cmath>

#include "compile/graph_writer.h"

namespace slipstream::compile {

struct AttentionCall {
  ir::ValueId query;
  ir::ValueId key;
  ir::ValueId value;
  ir::ValueId mask;  // or None
  bool is_causal;
  double scale;

  // From the arguments of either of PyTorch's operators, or of the backward of one.
  template <class Arguments>
  static AttentionCall of(Arguments& arguments) {
    const ir::ValueId query = arguments["query"];
    const auto scale = arguments.constant("scale").template toOptional<double>();
    const auto width = static_cast<double>(arguments.sizes(query).back());
    return {query,
            arguments["key"],
            arguments["value"],
            arguments["attn_mask"],
            arguments.constant("is_causal").toBool(),
            scale.value_or(1 / std::sqrt(width))};
  }
};

// From truths to zeros and minus infinities. Any other mask is that already.
ir::ValueId additive_mask(GraphWriter& w, ir::ValueId mask, c10::ScalarType dtype);

// `scores` are scaled already.
ir::ValueId attention_weights(GraphWriter& w, const AttentionCall& call, ir::ValueId scores);

// Those of the query, the key and the value. It computes the weights again, and so refuses a long
// sequence, which PyTorch's own kernel takes a block at a time.
std::array<ir::ValueId, 3> attention_gradients(GraphWriter& w, const AttentionCall& call,
                                               ir::ValueId gradient);

}  // namespace slipstream::compile
