// One trace of a saved program.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/freezer.h"
#include "runtime/program.h"
#include "saved/signature.h"

namespace slipstream::saved {

// Why a trace is not for a call. Words are dear, and are found only if no other trace is.
struct Miss {
  const Tree* argument = nullptr;  // that does not fit; with none, a check has failed
  const char* detail = "";
  ir::SiteId site = 0;
  std::size_t progress = 0;  // the further a call has come, the more this cause counts
};

class Trace {
 public:
  Trace(const Json& json, std::span<const at::Tensor> weights, std::size_t sites);

  // Marks the weights that it writes or replaces.
  void note_state(std::vector<bool>& is_state) const;
  // Call it once, with the marks of all traces. Plans are made by the first call of each size.
  void prepare(const std::vector<bool>& is_state, std::shared_ptr<runtime::Freezer> freezer);

  [[nodiscard]] const Tree& arguments() const { return arguments_; }
  [[nodiscard]] std::span<const Tree* const> leaves() const { return leaves_; }
  [[nodiscard]] const ir::Graph& graph() const { return graph_; }

  // `given` has one item for each leaf. A miss has had no effect.
  std::optional<Miss> run(std::span<const c10::IValue> given, std::span<at::Tensor> weights,
                          c10::IValue& result) const;

 private:
  class Call;

  void connect(std::span<const at::Tensor> weights);

  ir::Graph graph_;
  std::size_t values_;
  Tree arguments_;  // a pair: the positional ones, and the keywords
  Tree result_;
  std::vector<const Tree*> leaves_;
  std::vector<std::size_t> handed_back_;  // leaves
  // Each has a weight, and then a value.
  std::vector<std::pair<std::int32_t, ir::ValueId>> weights_;
  std::vector<std::pair<std::int32_t, ir::ValueId>> updates_;
  std::vector<ir::ValueId> distinct_;
  // For each tensor that a call holds, its position among the graph's inputs and then its outputs.
  std::vector<std::int32_t> places_;
  std::vector<std::size_t> written_;  // inputs
  std::size_t numbers_ = 0;
  bool writes_argument_ = false;
  bool draws_ = false;
  bool has_state_ = false;
  std::unique_ptr<runtime::Program> program_;
};

}  // namespace slipstream::saved
