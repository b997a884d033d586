#include "saved/program.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "runtime/autocast.h"
#include "saved/errors.h"
#include "saved/file.h"

namespace slipstream::saved {
namespace {

constexpr std::size_t kMaxTraces = 1024;

// Whatever modes the caller has, a program runs as it does with none and no gradients.
class OrdinaryModes {
 public:
  OrdinaryModes() {
    if (c10::InferenceMode::is_enabled()) outside_inference_.emplace(false);
    no_gradients_.emplace();
  }

 private:
  std::optional<c10::InferenceMode> outside_inference_;
  std::optional<c10::NoGradGuard> no_gradients_;
  runtime::WithoutAutocast no_autocast_;
};

// All of a pattern that a flat call cannot say.
std::string skeleton_of(const Tree& tree) {
  if (tree.kind < Tree::Kind::Absent) return tree.is_flat_argument() ? "*" : c10::str(tree.literal);
  std::string text = c10::str(static_cast<int>(tree.kind), '(', c10::Join(",", tree.keys));
  for (const Tree& item : tree.items) text += skeleton_of(item);
  return text + ")";
}

std::size_t flat_arguments_of(const Trace& trace) {
  return std::ranges::count_if(trace.leaves(), &Tree::is_flat_argument);
}

}  // namespace

Program::Program(const std::string& path) {
  const OrdinaryModes modes;
  try {
    const File file = read_file(path);
    read(file.program, file.tensors);
  } catch (const BadFile& error) {
    refuse("cannot load ", path, ": ", error.what());
  } catch (const c10::Error& error) {
    refuse("cannot load ", path, ": ", error.what_without_backtrace());
  }
}

void Program::read(const Json& program,
                   const std::unordered_map<std::string, at::Tensor>& tensors) {
  for (const Json& each : program["weights"].items()) {
    const auto found = tensors.find(each["tensor"].text());
    insist(found != tensors.end(), "it lacks the tensor \"", each["tensor"].text(), "\"");
    const c10::DimVector sizes = read_dims(each["sizes"]);
    const c10::DimVector strides = read_dims(each["strides"]);
    insist(checked_span(sizes, strides) == found->second.numel(),
           "a weight does not fit its tensor");
    weights_.push_back(found->second.as_strided(sizes, strides).variable_data());
  }
  for (const Json& each : program["sites"].items()) sites_.push_back(each.text());
  const Json::Array& traces = program["traces"].items();
  insist(!sites_.empty() && !traces.empty() && traces.size() <= kMaxTraces,
         "it must have a site, and from 1 to ", kMaxTraces, " traces");
  std::vector<bool> is_state(weights_.size());
  for (const Json& each : traces)
    traces_.emplace_back(each, weights_, sites_.size()).note_state(is_state);
  has_state_ = std::ranges::count(is_state, true) != 0;

  const auto freezer = std::make_shared<runtime::Freezer>();
  std::map<std::size_t, std::unordered_set<std::string>> skeletons;
  for (Trace& trace : traces_) {
    trace.prepare(is_state, freezer);
    skeletons[flat_arguments_of(trace)].insert(skeleton_of(trace.arguments()));
  }
  for (const Trace& trace : traces_)
    is_ambiguous_.push_back(skeletons[flat_arguments_of(trace)].size() > 1);
}

template <class FindLeaves>
c10::IValue Program::try_traces(const FindLeaves& find_leaves) {
  const OrdinaryModes modes;
  std::unique_lock lock(using_state_, std::defer_lock);
  if (has_state_) lock.lock();
  const std::size_t first = last_used_.load(std::memory_order_relaxed);
  Miss nearest;
  const Trace* nearest_trace = &traces_[first];
  for (std::size_t tried = 0; tried < traces_.size(); ++tried) {
    const std::size_t index = (first + tried) % traces_.size();
    Leaves leaves;
    c10::IValue result;
    std::optional<Miss> miss = find_leaves(index, leaves);
    if (!miss) miss = traces_[index].run(leaves, weights_, result);
    if (!miss) {
      if (tried != 0) last_used_.store(index, std::memory_order_relaxed);
      return result;
    }
    if (tried != 0 && miss->progress <= nearest.progress) continue;
    nearest = *miss;
    nearest_trace = &traces_[index];
  }
  const Tree* argument = nearest.argument;
  throw NotCovered(c10::str(
      "no saved trace covers this call: ",
      argument != nullptr
          ? argument->name + " must be " + requirement_of(*argument, nearest_trace->graph())
          : "",
      nearest.detail, "\n", sites_[nearest.site]));
}

c10::IValue Program::call(const c10::IValue& arguments) {
  return try_traces([&](std::size_t index, Leaves& leaves) -> std::optional<Miss> {
    const Tree* misfit = take_apart(traces_[index].arguments(), arguments, leaves);
    return misfit != nullptr ? std::optional(Miss{misfit, "", misfit->site}) : std::nullopt;
  });
}

c10::IValue Program::call_flat(std::span<const c10::IValue> arguments) {
  return try_traces([&](std::size_t index, Leaves& leaves) -> std::optional<Miss> {
    std::size_t next = 0;
    for (const Tree* leaf : traces_[index].leaves()) {
      const bool is_given = leaf->is_flat_argument() && next++ < arguments.size();
      leaves.push_back(is_given ? arguments[next - 1] : leaf->literal);
    }
    if (next != arguments.size()) return Miss{nullptr, "it has another number of arguments"};
    if (!is_ambiguous_[index]) return std::nullopt;
    return Miss{nullptr, "traces with so many arguments differ in what only Python can pass", 0, 1};
  });
}

}  // namespace slipstream::saved
