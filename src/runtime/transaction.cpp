#include "runtime/transaction.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "runtime/draws.h"

namespace slipstream::runtime {
namespace {

// The inputs whose new data a plan gives as outputs, with the bytes that they had before it ran.
class Shadows {
 public:
  [[nodiscard]] bool add(const at::Tensor& input) {
    if (input.numel() > kSmallShadow || !input.is_non_overlapping_and_dense()) return false;
    const std::span bytes(static_cast<char*>(input.mutable_data_ptr()), input.nbytes());
    inputs_.push_back(bytes);
    before_.append(bytes.data(), bytes.size());
    return true;
  }

  [[nodiscard]] bool are_unchanged() const {
    const char* old = before_.data();
    return std::ranges::all_of(inputs_, [&](std::span<char> bytes) {
      return std::equal(bytes.begin(), bytes.end(), std::exchange(old, old + bytes.size()));
    });
  }

  void copy_back(const at::Tensor* shadows) const {
    for (const std::span<char> bytes : inputs_)
      std::copy_n(static_cast<const char*>(shadows++->const_data_ptr()), bytes.size(),
                  bytes.data());
  }

  [[nodiscard]] std::size_t size() const { return inputs_.size(); }

 private:
  std::vector<std::span<char>> inputs_;
  std::string before_;
};

// The host of one run.
class Attempt final : public Host, public c10::WarningHandler {
 public:
  Attempt(Host& outer, bool draws) : outer_(outer) {
    numbers = outer.numbers;
    profiled = outer.profiled;
    alarm = outer.alarm;
    is_thrifty = outer.is_thrifty;
    if (draws) generator = &draws_.emplace().generator();
  }

  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  ~Attempt() override {
    outer_.planned += planned;
    outer_.unplanned += unplanned;
  }

  void process(const c10::Warning& /*warning*/) override { warned_ = true; }
  void release_interpreter() override { outer_.release_interpreter(); }
  bool attend() override { return committed || outer_.attend(); }
  bool commit() override {
    return committed = committed || (!warned_ && outer_.commit() && shadows.are_unchanged() &&
                                     (!draws_ || draws_->commit()));
  }

  Shadows shadows;
  bool committed = false;

 private:
  Host& outer_;
  std::optional<Draws> draws_;
  bool warned_ = false;
};

class TransactionProgram final : public Program {
 public:
  TransactionProgram(std::unique_ptr<Program> plan, std::vector<TransactionInput> inputs,
                     std::size_t outputs, bool draws)
      : plan_(std::move(plan)), inputs_(std::move(inputs)), outputs_(outputs), draws_(draws) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    if (overlap(inputs)) return false;
    Attempt attempt(host, draws_);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].is_shadowed && !attempt.shadows.add(*inputs[i])) return false;
    }
    std::vector<at::Tensor> with_shadows(
        attempt.shadows.size() == 0 ? 0 : outputs_ + attempt.shadows.size());
    try {
      const c10::WarningUtils::WarningHandlerGuard listen(&attempt);
      if (!plan_->run(inputs, with_shadows.empty() ? outputs : with_shadows.data(), attempt) ||
          !attempt.commit()) {
        host.strayed = attempt.strayed && !attempt.mistyped;
        host.misfit = attempt.misfit;
        if (host.strayed) host.site = attempt.site;
        return false;
      }
    } catch (const std::exception&) {
      if (attempt.committed) throw;
      ++host.exceptions;
      return false;
    }
    if (!with_shadows.empty()) {
      attempt.shadows.copy_back(with_shadows.data() + outputs_);
      std::move(with_shadows.data(), with_shadows.data() + outputs_, outputs);
    }
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].versions == 0 || inputs[i]->is_inference()) continue;
      for (int count = 0; count < inputs_[i].versions; ++count)
        inputs[i]->unsafeGetTensorImpl()->bump_version();
    }
    return true;
  }

  [[nodiscard]] std::string describe() const override { return plan_->describe(); }
  [[nodiscard]] std::vector<KernelText> kernels() const override { return plan_->kernels(); }

 private:
  bool overlap(const at::Tensor* const* inputs) const {
    struct Span {
      std::uintptr_t begin;
      std::size_t bytes;
      bool written;
    };
    c10::SmallVector<Span, 64> spans;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const c10::TensorImpl& impl = *inputs[i]->unsafeGetTensorImpl();
      const std::size_t item_size = impl.dtype().itemsize();
      const std::size_t bytes = inputs_[i].is_dynamic ? at::detail::computeStorageNbytes(
                                                            impl.sizes(), impl.strides(), item_size)
                                                      : inputs_[i].bytes;
      if (bytes == 0) continue;
      const auto data = reinterpret_cast<std::uintptr_t>(impl.storage().data());
      spans.push_back({data + (impl.storage_offset() * item_size), bytes, inputs_[i].written});
    }
    std::ranges::sort(spans, {}, &Span::begin);
    std::uintptr_t end_of_any = 0;
    std::uintptr_t end_of_written = 0;
    for (const auto& [begin, bytes, written] : spans) {
      if (begin < (written ? end_of_any : end_of_written)) return true;
      end_of_any = std::max(end_of_any, begin + bytes);
      if (written) end_of_written = end_of_any;
    }
    return false;
  }

  std::unique_ptr<Program> plan_;
  std::vector<TransactionInput> inputs_;
  std::size_t outputs_;
  bool draws_;
};

}  // namespace

std::unique_ptr<Program> make_transaction(std::unique_ptr<Program> plan,
                                          std::vector<TransactionInput> inputs, std::size_t outputs,
                                          bool draws) {
  return std::make_unique<TransactionProgram>(std::move(plan), std::move(inputs), outputs, draws);
}

}  // namespace slipstream::runtime
