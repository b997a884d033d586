#include "runtime/dynamic.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <mutex>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <utility>

#include "runtime/boxed.h"

#include "ir/hash.h"

namespace slipstream::runtime {
namespace {

constexpr std::size_t kMaxVariants = 32;
constexpr std::size_t kMaxSightings = 4096;
constexpr int kMaxCaution = 24;
// How often a set of sizes must come before it gets a plan of its own. A plan costs several calls.
constexpr std::uint64_t kSightings = 2;
constexpr std::uint64_t kSightingsBesidePartialPlan = 16;

// A hash for each dynamic input and each older number. In a pattern, kAny matches any.
using Signature = c10::SmallVector<std::uint64_t, 16>;
constexpr std::uint64_t kAny = 0;

// Never kAny.
std::uint64_t mix(std::uint64_t hash, std::uint64_t word) { return ir::mix(hash, word) | 1; }

std::uint64_t hash_of(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  std::uint64_t hash = mix(1, 0);
  for (std::size_t dim = 0; dim < sizes.size(); ++dim)
    hash = mix(mix(hash, sizes[dim]), strides[dim]);
  return hash;
}

std::uint64_t hash_of(const Signature& signature) {
  return std::accumulate(signature.begin(), signature.end(), std::uint64_t{1}, mix);
}

std::size_t gaps_in(const Signature& pattern) { return std::ranges::count(pattern, kAny); }

struct Variant : Specialisation {
  Observations observations;
  Signature pattern;
  std::size_t gaps = 0;
  std::uint64_t last_used = 0;  // the mutex guards this alone; the rest never changes
};

class DynamicProgram final : public Program {
 public:
  DynamicProgram(ir::Graph graph, Specialiser specialiser)
      : specialiser_(std::move(specialiser)),
        boxed_(std::move(graph), false),
        graph_(boxed_.graph()) {
    for (std::size_t position = 0; position < graph_.inputs.size(); ++position) {
      if (graph_[graph_.inputs[position]].type.dynamic) dynamic_inputs_.push_back(position);
    }
    std::vector<bool> met(graph_.values.size());
    for (const ir::Node& node : graph_.nodes) {
      node.for_each_read(graph_, [&](ir::ValueId id) {
        if (graph_[id].number != ir::kNoNumber && !met[id]) older_numbers_.push_back(id);
        met[id] = true;
      });
      for (const ir::ValueId id : node.outputs) met[id] = true;
    }
  }

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    const Choice choice = choose(sign(inputs, host));
    const Variant* variant = choice.variant.get();
    const bool planned = variant != nullptr && variant->plan && fits(*variant, inputs, host);
    if (planned) {
      for (const auto& [id, number] : variant->presets) host.numbers[id] = number;
      if (variant->plan->run(inputs, outputs, host)) return true;
      if (host.interrupted) return false;
      host.regain_interpreter();  // it may only have guessed a size or a number wrong
    } else if (!choice.lesson) {
      return boxed_.run(inputs, outputs, host);
    }
    Observations seen(graph_.values.size());
    if (!boxed_.observe(inputs, outputs, host, &seen)) return false;
    if (planned) {
      Observations wider = variant->observations;
      const bool explained = join(wider, seen);
      publish(std::move(wider), explained, variant);
    } else {
      learn(*choice.lesson, std::move(seen));
    }
    return true;
  }

  [[nodiscard]] std::string describe() const override {
    std::string text = boxed_.describe();
    const std::scoped_lock lock(mutex_);
    for (const auto& variant : variants_) {
      if (variant->plan) text += variant->plan->describe();
    }
    return text;
  }

  // Those of the plan that ran last.
  [[nodiscard]] std::vector<KernelText> kernels() const override {
    const std::scoped_lock lock(mutex_);
    const auto latest = std::ranges::max_element(variants_, {}, &Variant::last_used);
    if (latest == variants_.end() || !(*latest)->plan) return {};
    return (*latest)->plan->kernels();
  }

 private:
  // A pattern that deserves a plan.
  struct Lesson {
    std::uint64_t pattern = 0;
    bool has_gaps = false;
  };
  struct Choice {
    std::shared_ptr<const Variant> variant;
    std::optional<Lesson> lesson;
  };

  Signature sign(const at::Tensor* const* inputs, const Host& host) const {
    Signature signature;
    for (const std::size_t position : dynamic_inputs_) {
      signature.push_back(hash_of(inputs[position]->sizes(), inputs[position]->strides()));
    }
    for (const ir::ValueId id : older_numbers_) {
      signature.push_back(mix(1, host.numbers[graph_[id].number].bits));
    }
    return signature;
  }

  [[nodiscard]] Signature pattern_of(const Observations& observations) const {
    Signature pattern;
    for (const std::size_t position : dynamic_inputs_) {
      const Observation& seen = observations[graph_.inputs[position]];
      pattern.push_back(seen.varies ? kAny : hash_of(seen.type.sizes, seen.type.strides));
    }
    for (const ir::ValueId id : older_numbers_) {
      pattern.push_back(observations[id].varies ? kAny : mix(1, observations[id].number.bits));
    }
    return pattern;
  }

  // Hashes only choose a variant. This is what makes it right.
  bool fits(const Variant& variant, const at::Tensor* const* inputs, const Host& host) const {
    const auto input_fits = [&](std::size_t position) {
      const Observation& seen = variant.observations[graph_.inputs[position]];
      return seen.varies || seen.type.matches(*inputs[position]);
    };
    const auto number_fits = [&](ir::ValueId id) {
      const Observation& seen = variant.observations[id];
      return seen.varies || seen.number == host.numbers[graph_[id].number];
    };
    return std::ranges::all_of(dynamic_inputs_, input_fits) &&
           std::ranges::all_of(older_numbers_, number_fits);
  }

  bool has_recurred(std::uint64_t pattern, std::uint64_t times) const {
    if (sightings_.size() >= kMaxSightings) sightings_.clear();
    const int caution =
        static_cast<int>(std::min<std::uint64_t>(evictions_ / kMaxVariants, kMaxCaution));
    return ++sightings_[pattern] >= times << caution;
  }

  Choice choose(Signature signature) const {
    const std::scoped_lock lock(mutex_);
    const auto best = std::ranges::find_if(variants_, [&](const auto& variant) {
      return std::ranges::equal(variant->pattern, signature, [](auto wanted, auto given) {
        return wanted == given || wanted == kAny;
      });
    });
    const bool found = best != variants_.end();
    const std::size_t gaps = found ? (*best)->gaps : std::numeric_limits<std::size_t>::max();
    if (found) (*best)->last_used = ++clock_;
    std::swap(previous_, signature);
    if (gaps == 0) return {*best};

    const std::uint64_t whole = hash_of(previous_);
    if (has_recurred(whole,
                     found && (*best)->mostly_fixed ? kSightingsBesidePartialPlan : kSightings)) {
      sightings_.erase(whole);
      return {.lesson = Lesson{whole}};
    }
    // What this call has in common with the one before.
    for (std::size_t index = 0; index < signature.size(); ++index) {
      if (signature[index] != previous_[index]) signature[index] = kAny;
    }
    const std::size_t own_gaps = gaps_in(signature);
    if (own_gaps != 0 && own_gaps < gaps && has_recurred(hash_of(signature), 1)) {
      return {.lesson = Lesson{hash_of(signature), true}};
    }
    return {found ? *best : nullptr};
  }

  // What varies under a pattern with gaps shows only in two runs.
  void learn(const Lesson& lesson, Observations seen) const {
    if (lesson.has_gaps) {
      const std::scoped_lock lock(mutex_);
      if (std::exchange(pending_pattern_, lesson.pattern) != lesson.pattern) {
        pending_ = std::move(seen);
        return;
      }
      join(seen, std::exchange(pending_, {}));
      pending_pattern_ = 0;
      sightings_.erase(lesson.pattern);
    }
    publish(std::move(seen), true, nullptr);
  }

  void publish(Observations observations, bool with_plan, const Variant* replaced) const {
    auto variant = std::make_shared<Variant>();
    variant->pattern = pattern_of(observations);
    variant->gaps = gaps_in(variant->pattern);
    if (with_plan) static_cast<Specialisation&>(*variant) = specialiser_(graph_, observations);
    variant->observations = std::move(observations);

    const std::scoped_lock lock(mutex_);
    variant->last_used = ++clock_;
    std::erase_if(variants_, [&](const auto& other) { return other.get() == replaced; });
    if (variants_.size() == kMaxVariants) {
      variants_.erase(std::ranges::min_element(variants_, {}, &Variant::last_used));
      ++evictions_;
    }
    const auto place = std::ranges::lower_bound(variants_, variant->gaps, {}, &Variant::gaps);
    variants_.insert(place, std::move(variant));
  }

  Specialiser specialiser_;
  BoxedProgram boxed_;
  const ir::Graph& graph_;
  std::vector<std::size_t> dynamic_inputs_;
  std::vector<ir::ValueId> older_numbers_;  // those that it reads and does not compute

  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<Variant>> variants_;  // those with the fewest gaps first
  mutable std::unordered_map<std::uint64_t, std::uint64_t> sightings_;
  mutable Signature previous_;
  mutable Observations pending_;
  mutable std::uint64_t pending_pattern_ = 0;
  mutable std::uint64_t clock_ = 0;
  mutable std::uint64_t evictions_ = 0;
};

}  // namespace

std::unique_ptr<Program> make_dynamic(ir::Graph graph, Specialiser specialiser) {
  return std::make_unique<DynamicProgram>(std::move(graph), std::move(specialiser));
}

}  // namespace slipstream::runtime
