// Cuts a graph into pieces that are graphs themselves, with registers for the tensors in between.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ir/graph.h"

namespace slipstream::compile {

struct Split {
  struct Piece {
    // Its values and its storages are numbered in the order of their first use.
    ir::Graph graph;
    std::vector<std::int32_t> inputs;  // registers
    std::int32_t first_output = 0;     // its outputs are consecutive registers
  };

  std::vector<Piece> pieces;
  std::vector<std::int32_t> outputs;  // registers; the graph's inputs take the first ones
  // For each register, the pieces that read it, and one more if it must outlast them.
  std::vector<std::int32_t> readers;
};

// A piece begins at each of these nodes, which are in rising order.
Split split(const ir::Graph& graph, std::span<const std::size_t> starts);

}  // namespace slipstream::compile
