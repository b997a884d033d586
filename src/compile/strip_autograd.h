// Copies a run of segments into one graph, in which autograd sees only what leads to a tensor that
// leaves with a graph that can still be used.
#pragma once

#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "compile/slicer.h"
#include "ir/history.h"

namespace slipstream::compile {

// What a replay must still do, or look out for, where autograd does not run.
struct AutogradDuties {
  // An output that leaves with an autograd graph that would have been used up.
  struct Spent {
    std::size_t output = 0;  // a position, as the ancestors are
    std::string name;        // of its `grad_fn`
    std::vector<std::size_t> input_ancestors;
    std::vector<std::size_t> output_ancestors;
  };

  std::vector<Spent> spent;
  // Positions of inputs. Were one of each kind views of the same base, autograd would object.
  std::vector<std::size_t> written_early;
  std::vector<std::size_t> saved;
  bool accumulates = false;          // it sets or adds to a `grad`
  std::vector<ir::TensorId> leaves;  // the older tensors whose `grad` that is
  bool builds_graph = false;
};

class AutogradStripper {
 public:
  // `outputs` are the tensors that leave.
  AutogradStripper(const ir::TensorWork& work, std::span<const ir::Node> nodes,
                   std::span<const ir::TensorId> outputs);

  // False if only autograd itself can run it.
  bool add(const ir::Node& node, std::size_t segment);

  // A node that the pass depends on and that is not known part by part, or null.
  [[nodiscard]] const ir::Node* unknown_to(const ir::Node& pass) const;

  // Once all nodes are added.
  [[nodiscard]] AutogradDuties duties() const;

  Slicer slicer;
  std::vector<ir::TensorType> input_types;                      // as they really are
  std::vector<std::size_t> input_segments;                      // where each is first read
  std::unordered_map<ir::SiteId, std::size_t> segment_of_site;  // the last, if it has two

 private:
  using Storages = std::unordered_set<std::int32_t>;

  void study();
  [[nodiscard]] bool leaves_spent(ir::ValueId id) const;
  [[nodiscard]] bool leaves_part_unspent(const ir::Families& spends) const;
  [[nodiscard]] bool gives_history_to_older(const ir::Node& node) const;
  [[nodiscard]] bool has_fixed_operands(const ir::Node& node) const;
  [[nodiscard]] std::vector<const ir::Node*> forward_of(const ir::Node& pass,
                                                        const ir::Families& families) const;
  [[nodiscard]] bool is_among(ir::ValueId id, const ir::Families& families) const;
  [[nodiscard]] bool has_graph_of(const ir::Node& pass) const;
  void add_one(ir::Node node, ir::SiteId site, bool bare);
  void add_stand_ins(AutogradDuties& duties) const;
  [[nodiscard]] std::vector<std::size_t> inputs_in(const Storages& storages) const;

  const ir::TensorWork& work_;
  const ir::Graph& graph_;
  std::span<const ir::Node> nodes_;
  ir::History history_;
  std::vector<ir::ValueId> inputs_;
  std::vector<ir::ValueId> outputs_;
  std::unordered_set<ir::ValueId> defined_;
  std::unordered_set<ir::ValueId> wrapped_;
  ir::Families differentiated_;  // a backward pass runs through them
  ir::Families spent_;
  ir::Families kept_;  // autograd must see them
  Storages written_;
  Storages written_early_;  // before a backward pass
  Storages saved_;          // for a backward pass, here or later
  bool builds_graph_ = false;
  bool needs_engine_ = false;
};

}  // namespace slipstream::compile
