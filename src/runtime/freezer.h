// What one compiled callable has made of its weights, under the option `freezing`.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/program.h"

namespace slipstream::runtime {

// Any number of threads may use one. It keeps no weight alive.
class Freezer {
 public:
  // Equal words stand for equal work.
  using Recipe = std::span<const std::int64_t>;

  // What `make` gave for this recipe and these weights, unless one has had a write that raised its
  // version. If it gives an undefined tensor, that is not kept.
  at::Tensor recall(Recipe recipe, std::span<const at::Tensor* const> weights,
                    c10::function_ref<at::Tensor()> make);

 private:
  using Words = std::vector<std::int64_t>;
  struct Hash {
    std::size_t operator()(const Words& words) const;
  };
  struct Entry {
    // A weak reference also keeps the address, which is in the key, from being reused.
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> sources;
    Words stamps;
    at::Tensor made;
  };

  std::unordered_map<Words, Entry, Hash> entries_;
};

// So many floats, in huge pages as far as they fill any.
at::Tensor room_for_packing(std::int64_t floats);

// Work on weights alone, which gives one tensor.
struct Fold {
  std::unique_ptr<Program> program;
  std::vector<std::size_t> weights;  // their positions among the inputs
  std::vector<std::int64_t> recipe;
};

// `rest` takes so many inputs, and then the result of each fold.
std::unique_ptr<Program> make_folded(std::vector<Fold> folds, std::unique_ptr<Program> rest,
                                     std::size_t inputs, std::shared_ptr<Freezer> freezer);

}  // namespace slipstream::runtime
