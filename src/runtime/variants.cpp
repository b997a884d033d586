#include "runtime/variants.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <utility>

#include "ir/hash.h"

namespace slipstream::runtime {
namespace {

// An observed graph goes to a back end, which may take seconds. So its sizes must have come twice,
// and twice as often again after each so many plans.
constexpr std::uint64_t kPlansBeforeCaution = 32;
constexpr std::uint64_t kMostCaution = 24;
constexpr std::size_t kMostSightings = 4096;

// For every store.
std::mutex keeping;
[[maybe_unused]] const int guarding_forks =
    pthread_atfork([] { keeping.lock(); }, [] { keeping.unlock(); }, [] { keeping.unlock(); });

std::uint64_t hash_of(const Variant::Key& key) {
  return std::accumulate(key.begin(), key.end(), std::uint64_t{1}, ir::mix);
}

}  // namespace

struct Variants::Store {
  std::list<Kept> kept;  // the most recently used first
  std::size_t bytes = 0;

  // A back end's plans are dear, and only a thread that has the GIL may end them. So they stay
  // with their graph.
  static std::shared_ptr<Store> to_suit(Foresight foresight) {
    static const auto* const shared = new std::shared_ptr(std::make_shared<Store>());
    return foresight == Foresight::Derive ? *shared : std::make_shared<Store>();
  }

  // The caller destroys `dropped` once it has let go of the mutex.
  void drop(std::list<Kept>::iterator place, std::list<Kept>& dropped) {
    bytes -= place->bytes;
    dropped.splice(dropped.end(), kept, place);
  }
};

Variants::Variants(ir::Graph graph, std::vector<bool> decides_sizes, Specialiser specialiser,
                   Foresight foresight)
    : boxed_(std::move(graph), false),
      decides_sizes_(std::move(decides_sizes)),
      specialiser_(std::move(specialiser)),
      foresight_(foresight),
      unplanned_(std::make_shared<Variant>()),
      to_observe_(std::make_shared<Variant>()),
      store_(Store::to_suit(foresight)),
      free_(decides_sizes_.size()) {
  const ir::Graph& own = boxed_.graph();
  for (std::size_t position = 0; position < own.inputs.size(); ++position) {
    if (own[own.inputs[position]].type.dynamic) dynamic_inputs_.push_back(position);
  }
  std::vector<bool> is_computed(decides_sizes_.size());
  for (const ir::Node& node : own.nodes) {
    operators_ += node.op ? 1 : 0;
    for (const ir::ValueId id : node.outputs) {
      if (own[id].number != ir::kNoNumber) is_computed[own[id].number] = true;
    }
  }
  for (ir::NumberId number = 0; number < std::ssize(is_computed); ++number)
    (is_computed[number] ? unplanned_->computed : older_).push_back(number);
  to_observe_->computed = unplanned_->computed;
}

Variants::~Variants() {
  std::list<Kept> dropped;
  const std::scoped_lock lock(keeping);
  for (const auto& [hash, place] : kept_) store_->drop(place, dropped);
}

template <class Visit>
void Variants::for_each_word(std::span<const Shape> inputs, std::span<const ir::Number> numbers,
                             Visit visit) const {
  for (const std::size_t position : dynamic_inputs_) {
    for (const std::int64_t size : inputs[position].sizes) visit(size);
    for (const std::int64_t stride : inputs[position].strides) visit(stride);
  }
  for (const ir::NumberId number : older_) {
    visit(static_cast<std::int64_t>(numbers[number].kind));
    if (decides_sizes_[number]) visit(numbers[number].bits);
  }
}

Variant::Key Variants::key_for(std::span<const Shape> inputs,
                               std::span<const ir::Number> numbers) const {
  Variant::Key key;
  for_each_word(inputs, numbers, [&](std::int64_t word) { key.push_back(word); });
  return key;
}

std::shared_ptr<const Variant> Variants::find(std::span<const Shape> inputs,
                                              std::span<const ir::Number> numbers) {
  const auto has_key = [&](const Kept& kept) {
    const std::int64_t* next = kept.variant->key.begin();
    const std::int64_t* const end = kept.variant->key.end();
    bool is_same = true;
    for_each_word(inputs, numbers, [&](std::int64_t word) {
      is_same &= next != end && *next == word;
      next += next != end ? 1 : 0;
    });
    return is_same;
  };
  const std::scoped_lock lock(keeping);
  // A loop's body, and a model's layers, meet the same sizes many times in a row.
  if (store_->kept.empty() || store_->kept.front().owner != this ||
      !has_key(store_->kept.front())) {
    std::uint64_t hash = 1;
    for_each_word(inputs, numbers, [&](std::int64_t word) { hash = ir::mix(hash, word); });
    const auto found = kept_.find(hash);
    if (found == kept_.end() || !has_key(*found->second)) return nullptr;
    store_->kept.splice(store_->kept.begin(), store_->kept, found->second);
  }
  const std::shared_ptr<const Variant>& variant = store_->kept.front().variant;
  bool fits = true;
  for (const auto& [number, value] : variant->assumed) {
    if (numbers[number] == value) continue;
    free_[number] = true;
    fits = false;
  }
  return fits ? variant : nullptr;
}

bool Variants::has_recurred(const Variant::Key& key) {
  const std::scoped_lock lock(keeping);
  if (sightings_.size() >= kMostSightings) sightings_.clear();
  const std::uint64_t caution = std::min(observed_ / kPlansBeforeCaution, kMostCaution);
  if (++sightings_[hash_of(key)] < std::uint64_t{2} << caution) return false;
  if (foresight_ == Foresight::Observe) ++observed_;
  return true;
}

std::shared_ptr<const Variant> Variants::choose(std::span<const Shape> inputs,
                                                std::span<const ir::Number> numbers, Host& host) {
  if (!specialiser_) return unplanned_;
  if (std::shared_ptr<const Variant> variant = find(inputs, numbers)) return variant;
  if (foresight_ == Foresight::Observe)
    return has_recurred(key_for(inputs, numbers)) ? to_observe_ : unplanned_;
  if (host.is_thrifty && !has_recurred(key_for(inputs, numbers))) {
    host.unplanned += operators_;
    return unplanned_;
  }
  std::shared_ptr<const Variant> variant = make(inputs, numbers, nullptr);
  if (!variant->misfit) host.planned += operators_;
  return variant;
}

std::shared_ptr<const Variant> Variants::make(std::span<const Shape> inputs,
                                              std::span<const ir::Number> numbers,
                                              const Observations* seen) {
  Given given{.inputs = inputs, .numbers = numbers, .seen = seen};
  {
    const std::scoped_lock lock(keeping);
    given.free = free_;
  }
  const auto variant = std::make_shared<Variant>(specialiser_(graph(), given));
  if (variant->misfit) return variant;  // finding that again costs little
  variant->key = key_for(inputs, numbers);
  for (const ir::NumberId number : older_) {
    if (!decides_sizes_[number] && !given.free[number])
      variant->assumed.emplace_back(number, numbers[number]);
  }
  std::vector<bool> is_preset(decides_sizes_.size());
  for (const auto& [number, value] : variant->presets) is_preset[number] = true;
  std::ranges::copy_if(unplanned_->computed, std::back_inserter(variant->computed),
                       [&](ir::NumberId number) { return !is_preset[number]; });
  variant->is_settled = variant->plan && variant->computed.empty() &&
                        std::ranges::none_of(variant->outputs, &ir::TensorType::dynamic);
  keep(variant);
  return variant;
}

void Variants::keep(std::shared_ptr<const Variant> variant) {
  const std::uint64_t hash = hash_of(variant->key);
  const std::size_t bytes = sizeof(Variant) + (variant->plan ? variant->plan->bytes : 0) +
                            (variant->outputs.size() * sizeof(ir::TensorType)) +
                            (variant->presets.size() * sizeof(variant->presets[0]));
  std::list<Kept> dropped;
  const std::scoped_lock lock(keeping);
  store_->kept.push_front({this, hash, bytes, std::move(variant)});
  store_->bytes += bytes;
  const auto [entry, is_new] = kept_.try_emplace(hash, store_->kept.begin());
  if (!is_new) store_->drop(std::exchange(entry->second, store_->kept.begin()), dropped);
  while (store_->bytes > kMostPlanBytes && store_->kept.size() > 1) {
    store_->kept.back().owner->kept_.erase(store_->kept.back().hash);
    store_->drop(std::prev(store_->kept.end()), dropped);
  }
}

bool Variants::run(const Variant& variant, std::span<const Shape> shapes,
                   const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) {
  if (&variant == to_observe_.get()) {
    Observations seen(graph().values.size());
    if (!boxed_.observe(inputs, outputs, host, &seen)) return false;
    make(shapes, {host.numbers, decides_sizes_.size()}, &seen);
    return true;
  }
  if (!variant.plan) return boxed_.run(inputs, outputs, host);
  if (variant.plan->run(inputs, outputs, host)) return true;
  if (host.mistyped) {
    // An operator has given other sizes than were foreseen, so these are left to boxed calls.
    auto unplanned = std::make_shared<Variant>();
    unplanned->key = variant.key;
    unplanned->computed = unplanned_->computed;
    keep(std::move(unplanned));
  }
  return false;
}

std::vector<std::shared_ptr<const Variant>> Variants::all() const {
  std::vector<std::shared_ptr<const Variant>> own;
  const std::scoped_lock lock(keeping);
  for (auto each = store_->kept.begin(); own.size() < kept_.size(); ++each) {
    if (each->owner == this) own.push_back(each->variant);
  }
  return own;
}

}  // namespace slipstream::runtime
