#include "runtime/transaction.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "runtime/draws.h"

namespace slipstream::runtime {
namespace {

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
    return committed = committed || (!warned_ && outer_.commit() && (!draws_ || draws_->commit()));
  }

  bool committed = false;

 private:
  Host& outer_;
  std::optional<Draws> draws_;
  bool warned_ = false;
};

class TransactionProgram final : public Program {
 public:
  TransactionProgram(std::unique_ptr<Program> plan, std::vector<TransactionInput> inputs,
                     bool draws)
      : plan_(std::move(plan)), inputs_(std::move(inputs)), draws_(draws) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    if (overlap(inputs)) return false;
    Attempt attempt(host, draws_);
    try {
      const c10::WarningUtils::WarningHandlerGuard listen(&attempt);
      if (!plan_->run(inputs, outputs, attempt) || !attempt.commit()) {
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
      const TransactionInput* input;
    };
    c10::SmallVector<Span, 64> spans;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].bytes == 0) continue;
      const c10::TensorImpl& impl = *inputs[i]->unsafeGetTensorImpl();
      const auto data = reinterpret_cast<std::uintptr_t>(impl.storage().data());
      spans.push_back({data + (impl.storage_offset() * impl.dtype().itemsize()), &inputs_[i]});
    }
    std::ranges::sort(spans, {}, &Span::begin);
    std::uintptr_t end_of_any = 0;
    std::uintptr_t end_of_written = 0;
    for (const auto& [begin, input] : spans) {
      if (begin < (input->written ? end_of_any : end_of_written)) return true;
      end_of_any = std::max<std::uintptr_t>(end_of_any, begin + input->bytes);
      if (input->written) end_of_written = end_of_any;
    }
    return false;
  }

  std::unique_ptr<Program> plan_;
  std::vector<TransactionInput> inputs_;
  bool draws_;
};

}  // namespace

std::unique_ptr<Program> make_transaction(std::unique_ptr<Program> plan,
                                          std::vector<TransactionInput> inputs, bool draws) {
  return std::make_unique<TransactionProgram>(std::move(plan), std::move(inputs), draws);
}

}  // namespace slipstream::runtime
