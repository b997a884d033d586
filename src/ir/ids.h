// The names that other layers use for parts of a graph. Including this costs no PyTorch header.
#pragma once

#include <cstdint>

namespace slipstream::ops {
struct TensorType;
}

namespace slipstream::ir {

using ops::TensorType;

using ValueId = std::int32_t;
using SiteId = std::int32_t;
// One tensor object. In-place operators give it several values in the graph.
using TensorId = std::int32_t;

enum class Effect : std::uint8_t {
  Pure,      // running it twice, or not at all, shows only in its results and its errors
  Writes,    // changes the tensors in Node::writes
  Draws,     // advances a random number generator, and may write too
  Backward,  // a run of the autograd engine, which frees what the graph has saved
  Custom,    // a custom operator: it may do anything, and may run Python
};

}  // namespace slipstream::ir
