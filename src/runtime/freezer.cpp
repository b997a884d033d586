#include "runtime/freezer.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/SmallVector.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <numeric>
#include <utility>

#include "ir/hash.h"

namespace slipstream::runtime {
namespace {

// For every freezer.
std::mutex freezing;
[[maybe_unused]] const int freezing_forks =
    pthread_atfork([] { freezing.lock(); }, [] { freezing.unlock(); }, [] { freezing.unlock(); });

class FoldedProgram final : public Program {
 public:
  FoldedProgram(std::vector<Fold> folds, std::unique_ptr<Program> rest, std::size_t inputs,
                std::shared_ptr<Freezer> freezer)
      : folds_(std::move(folds)),
        rest_(std::move(rest)),
        inputs_(inputs),
        freezer_(std::move(freezer)) {
    work = rest_->work;
    bytes = rest_->bytes;
  }

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    std::vector<at::Tensor> results(folds_.size());
    std::vector<const at::Tensor*> all(inputs, inputs + inputs_);
    for (std::size_t index = 0; index < folds_.size(); ++index) {
      const Fold& fold = folds_[index];
      c10::SmallVector<const at::Tensor*, 4> weights;
      for (const std::size_t position : fold.weights) weights.push_back(inputs[position]);
      results[index] = freezer_->recall(fold.recipe, weights, [&] {
        at::Tensor made;
        return fold.program->run(weights.data(), &made, host) ? made : at::Tensor();
      });
      if (!results[index].defined()) return false;
      all.push_back(&results[index]);
    }
    return rest_->run(all.data(), outputs, host);
  }

  [[nodiscard]] std::string describe() const override {
    return c10::str(folds_.size(), " inputs are folded from weights\n", rest_->describe());
  }
  [[nodiscard]] std::vector<KernelText> kernels() const override { return rest_->kernels(); }

 private:
  std::vector<Fold> folds_;
  std::unique_ptr<Program> rest_;
  std::size_t inputs_;
  std::shared_ptr<Freezer> freezer_;
};

}  // namespace

std::size_t Freezer::Hash::operator()(const Words& words) const {
  return std::accumulate(words.begin(), words.end(), std::uint64_t{1}, ir::mix);
}

at::Tensor Freezer::recall(Recipe recipe, std::span<const at::Tensor* const> weights,
                           c10::function_ref<at::Tensor()> make) {
  Words key(recipe.begin(), recipe.end());
  Entry entry;
  for (const at::Tensor* weight : weights) {
    const c10::Storage& storage = weight->storage();
    key.insert(key.end(), {reinterpret_cast<std::intptr_t>(storage.unsafeGetStorageImpl()),
                           weight->storage_offset() * weight->element_size()});
    entry.stamps.insert(entry.stamps.end(), {reinterpret_cast<std::intptr_t>(storage.data()),
                                             weight->is_inference() ? 0 : weight->_version()});
  }
  {
    const std::scoped_lock lock(freezing);
    const auto known = entries_.find(key);
    if (known != entries_.end() && known->second.stamps == entry.stamps) return known->second.made;
  }
  for (const at::Tensor* weight : weights)
    entry.sources.push_back(weight->storage().getWeakStorageImpl());
  at::Tensor made = entry.made = make();
  if (!made.defined()) return made;
  // To release a tensor may take the GIL, so that waits until the lock is free.
  std::vector<Entry> dropped;
  const std::scoped_lock lock(freezing);
  dropped.push_back(std::exchange(entries_[key], std::move(entry)));
  for (auto each = entries_.begin(); each != entries_.end();) {
    const auto has_died = [](const auto& source) { return source.expired(); };
    if (std::ranges::none_of(each->second.sources, has_died)) {
      ++each;
      continue;
    }
    dropped.push_back(std::move(each->second));
    each = entries_.erase(each);
  }
  return made;
}

at::Tensor room_for_packing(std::int64_t floats) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  constexpr std::size_t kCacheLine = 64;
  const std::size_t bytes = floats * sizeof(float);
  const std::align_val_t alignment{bytes >= kHugePage ? kHugePage : kCacheLine};
  void* data = operator new(bytes, alignment);
  if (bytes >= kHugePage) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return at::from_blob(
      data, {floats}, [alignment](void* each) { operator delete(each, alignment); }, at::kFloat);
}

std::unique_ptr<Program> make_folded(std::vector<Fold> folds, std::unique_ptr<Program> rest,
                                     std::size_t inputs, std::shared_ptr<Freezer> freezer) {
  if (folds.empty()) return rest;
  return std::make_unique<FoldedProgram>(std::move(folds), std::move(rest), inputs,
                                         std::move(freezer));
}

}  // namespace slipstream::runtime
