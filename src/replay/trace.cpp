#include "replay/trace.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "backends/backend.h"
#include "bridge/torch_objects.h"
#include "ir/hash.h"
#include "replay/segments.h"
#include "runtime/autocast.h"

namespace slipstream::replay {
namespace {

Tier choose_tier(Recording& recording, const ir::Graph& graph, backends::Backend* backend) {
  if (recording.epochs[0].state.warns_always) return {.boxed = true};  // our kernels give none
  const auto is_deterministic = [](const Epoch& each) { return each.state.deterministic; };
  const auto calls = [](const ir::Node& node) { return node.op.has_value(); };
  if (std::ranges::none_of(recording.epochs, is_deterministic) ||
      std::ranges::none_of(graph.nodes, calls))
    return {.backend = backend};
  // The recorded call and each fallback run eager's kernels, so only those give equal bits every
  // time.
  recording.notes.push_back({trace::Reason::Deterministic, "", 0});
  return {.boxed = true};
}

std::int64_t work_of(const ir::Graph& graph, const ir::Node& node) {
  if (node.is(ops::View) || node.effect == ir::Effect::Backward) return 0;
  std::int64_t work = trace::cost::kOperator * trace::cost::kElementsPerNanosecond;
  const auto add = [&](ir::ValueId id) {
    work += std::min<std::int64_t>(graph[id].type.numel(), INT32_MAX);
  };
  node.for_each_read(graph, add);
  ir::for_each_result(graph, node, add);
  return work;
}

std::unique_ptr<Original> original_of(const Recording& recording) {
  const auto needs_python = [](const Barrier& barrier) {
    return barrier.epoch != 0 && !(barrier.call && barrier.call->is_cut);
  };
  if (std::ranges::any_of(recording.barriers, needs_python) || recording.differentiates ||
      (recording.junction && recording.junction->heads_loop()) ||
      recording.work->graph.nodes.size() > Original::kMaxNodes)
    return nullptr;
  auto original =
      std::make_unique<Original>(Original{.work = recording.work, .result = recording.result});
  for (const Epoch& epoch : recording.epochs)
    original->epochs.push_back({epoch.given, epoch.taken});
  for (const Barrier& barrier : recording.barriers)
    original->barriers.push_back({barrier.first_node, barrier.site, barrier.commit, barrier.call});
  return original;
}

}  // namespace

Trace::Trace(Recording recording) : recording_(std::move(recording)) {}

bool Trace::compile(backends::Backend* backend, std::shared_ptr<runtime::Freezer> freezer) {
  original_ = original_of(recording_);
  const std::shared_ptr<ir::TensorWork> work = std::move(recording_.work);
  // The original outlives this, and `swap_tensors` refuses a tensor with a weak reference.
  const auto let_go = c10::make_scope_exit([&] { work->survivors.clear(); });
  ir::insist_on_soundness(work->graph);
  const runtime::WithoutAutocast as_nodes;
  Tier tier = choose_tier(recording_, work->graph, backend);
  // A recorded pass is fused with its forward, or else must find the graph that it was recorded on.
  tier.tuning = {.freezer = std::move(freezer),
                 .fuses_histories = std::ranges::count(work->graph.nodes, ir::Effect::Backward,
                                                       &ir::Node::effect) == 0};
  build_segments(*this, *work, tier);
  if (!segments_.empty() && !segments_[0].program) return false;
  if (tier.backend != nullptr) tier.backend->compile_waiting(*work);
  trees_.resize(recording_.epochs.size());
  if (segments_.size() == 1 && tier.backend == nullptr) cycle_ = find_cycle(recording_);
  find_dynamic_slots();
  list_operators(*work);
  return true;
}

const Barrier* Trace::impassable_barrier() const {
  for (std::size_t index = 0; index < segments_.size();) {
    const Segment& segment = segments_[index];
    if (!segment.transaction && segment.barrier != nullptr && !segment.barrier->resumes)
      return segment.barrier;
    index = segment.transaction ? segment.transaction->end_segment : index + 1;
  }
  return nullptr;
}

void Trace::find_dynamic_slots() {
  const Epoch& epoch = recording_.epochs[0];
  std::vector<bool> is_dynamic(epoch.guards.slots);
  for (const guards::Step& step : epoch.guards.steps) {
    if (step.test == guards::Test::Tensor && step.detail->tensor->dynamic)
      is_dynamic[step.from] = true;
  }
  for (const auto& [held, slot] : epoch.taken) {
    if (is_dynamic[slot]) dynamic_slots_.push_back(slot);
  }
}

std::uint64_t Trace::hash_sizes(PyObject* const* slots) const {
  std::uint64_t hash = 1;
  for (const guards::Slot slot : dynamic_slots_) {
    for (const std::int64_t size : bridge::unwrap(slots[slot]).sizes()) hash = ir::mix(hash, size);
  }
  for (const auto& [number, slot] : recording_.epochs[0].numbers) {
    PyObject* object = slots[slot];
    if (PyList_Check(object)) hash = ir::mix(hash, PyList_GET_SIZE(object));
    if (PyLong_CheckExact(object)) hash = ir::mix(hash, PyObject_Hash(object));
  }
  return hash;
}

void Trace::list_operators(const ir::TensorWork& work) {
  std::size_t transaction_end = 0;
  for (std::size_t index = 0; index < segments_.size(); ++index) {
    const Segment& segment = segments_[index];
    if (segment.transaction && !segment.transaction->autograd.builds_graph)
      transaction_end = segment.transaction->end_segment;
    for (std::size_t at = segment.first_node; at < segment.end_node; ++at) {
      const ir::Node& node = work.graph.nodes[at];
      const bool differentiated = index >= transaction_end &&
                                  ir::is_differentiated(work.graph, node) &&
                                  !compile::has_derivative(node);
      if (node.op)
        operators_.push_back({node.op->name(), node.site, differentiated, node.derivable,
                              work_of(work.graph, node)});
      if (node.effect != ir::Effect::Backward) continue;
      for (const ir::Node& part : node.parts) {
        if (part.op)
          operators_.push_back(
              {part.op->name(), node.site, false, part.derivable, work_of(work.graph, part)});
      }
    }
  }
}

Trace::~Trace() = default;

guards::Tree& Trace::guards_of(std::size_t epoch) const {
  if (!trees_[epoch]) {
    trees_[epoch] = std::make_unique<guards::Tree>();
    trees_[epoch]->insert(recording_.epochs[epoch].guards, wanted_slots(recording_.epochs[epoch]),
                          0, true);
  }
  return *trees_[epoch];
}

std::vector<runtime::KernelText> Trace::kernels() const {
  std::vector<runtime::KernelText> all;
  if (recording_.lost_an_operator()) return all;
  for (std::size_t index = 0; index < segments_.size();) {
    const Segment& segment = segments_[index];
    const runtime::Program& program =
        segment.transaction ? *segment.transaction->program : *segment.program;
    std::ranges::move(program.kernels(), std::back_inserter(all));
    index = segment.transaction ? segment.transaction->end_segment : index + 1;
  }
  return all;
}

std::string Trace::describe() const {
  if (recording_.lost_an_operator()) return "one of its operators has been deregistered\n";
  std::string text;
  for (const Segment& segment : segments_) {
    if (segment.transaction) {
      text += "transaction over the next " +
              std::to_string(&segments_[segment.transaction->end_segment - 1] - &segment + 1) +
              " segments, taken " + std::to_string(segment.transaction->taken) + " times:\n" +
              segment.transaction->program->describe();
    }
    if (segment.barrier != nullptr && segment.barrier->call) {
      text += "real call, line " + std::to_string(recording_.sites[segment.barrier->site].line()) +
              "\n";
      continue;
    }
    text += segment.barrier != nullptr ? "barrier:\n" : "stretch:\n";
    text += segment.program->describe();
  }
  if (const std::optional<trace::Junction>& end = recording_.junction)
    text += "junction, line " + std::to_string(Site{end->code, end->unit}.line()) + "\n";
  return text;
}

}  // namespace slipstream::replay
