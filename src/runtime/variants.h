// The plans of one dynamic graph, for each set of sizes that it has met.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/boxed.h"
#include "runtime/specialisation.h"

namespace slipstream::runtime {

// For the whole process. Past it, the plans that have gone unused for longest are dropped.
inline constexpr std::size_t kMostPlanBytes = std::size_t{32} << 20;

struct Variant : Specialisation {
  using Key = c10::SmallVector<std::int64_t, 32>;

  Key key;
  // The numbers that decide no size, but that the plan has as constants.
  std::vector<std::pair<ir::NumberId, ir::Number>> assumed;
  std::vector<ir::NumberId> computed;  // those that a run gives
  bool is_settled = false;             // all its outputs' sizes and its numbers are known
};

// Any number of threads may use one.
class Variants {
 public:
  // The graph's numbers count from zero, and `decides_sizes` has an entry for each. Without a
  // specialiser it makes no plans.
  Variants(ir::Graph graph, std::vector<bool> decides_sizes, Specialiser specialiser,
           Foresight foresight);
  Variants(const Variants&) = delete;
  Variants& operator=(const Variants&) = delete;
  ~Variants();

  [[nodiscard]] const ir::Graph& graph() const { return boxed_.graph(); }
  [[nodiscard]] const Program& boxed() const { return boxed_; }
  // The numbers that it reads and does not compute.
  [[nodiscard]] std::span<const ir::NumberId> older_numbers() const { return older_; }

  // Plans, if need be. A variant without a plan is for `run` all the same.
  std::shared_ptr<const Variant> choose(std::span<const Shape> inputs,
                                        std::span<const ir::Number> numbers, Host& host);
  // As Program::run, on the inputs and numbers that the variant was chosen for.
  bool run(const Variant& variant, std::span<const Shape> shapes, const at::Tensor* const* inputs,
           at::Tensor* outputs, Host& host);

  // The most recently used first.
  [[nodiscard]] std::vector<std::shared_ptr<const Variant>> all() const;

 private:
  struct Kept {
    Variants* owner;
    std::uint64_t hash;
    std::size_t bytes;
    std::shared_ptr<const Variant> variant;
  };
  struct Store;

  // Of the key for these.
  template <class Visit>
  void for_each_word(std::span<const Shape> inputs, std::span<const ir::Number> numbers,
                     Visit visit) const;
  [[nodiscard]] Variant::Key key_for(std::span<const Shape> inputs,
                                     std::span<const ir::Number> numbers) const;
  std::shared_ptr<const Variant> find(std::span<const Shape> inputs,
                                      std::span<const ir::Number> numbers);
  bool has_recurred(const Variant::Key& key);
  std::shared_ptr<const Variant> make(std::span<const Shape> inputs,
                                      std::span<const ir::Number> numbers,
                                      const Observations* seen);
  void keep(std::shared_ptr<const Variant> variant);

  BoxedProgram boxed_;
  std::vector<bool> decides_sizes_;
  Specialiser specialiser_;
  Foresight foresight_;
  std::vector<std::size_t> dynamic_inputs_;
  std::vector<ir::NumberId> older_;
  std::int64_t operators_ = 0;
  std::shared_ptr<Variant> unplanned_;
  std::shared_ptr<Variant> to_observe_;

  // One mutex guards the rest, for all graphs.
  std::shared_ptr<Store> store_;
  std::unordered_map<std::uint64_t, std::list<Kept>::iterator> kept_;
  std::vector<bool> free_;  // for each number, whether it has been seen to change by itself
  std::unordered_map<std::uint64_t, std::uint64_t> sightings_;
  std::uint64_t observed_ = 0;
};

}  // namespace slipstream::runtime
