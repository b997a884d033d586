#include "runtime/fork/thread_locals.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>

#include <cfenv>
#include <cstdint>

#include "runtime/autocast_state.h"

// These are weak, because PyTorch can be built without torch.distributed.
namespace torch::distributed::autograd {
class TORCH_API DistAutogradContainer {
 public:
  [[gnu::weak]] static std::int64_t currentContextId();
  [[gnu::weak]] static void forceCurrentContextId(std::int64_t id);
};
}  // namespace torch::distributed::autograd

namespace slipstream::runtime {
namespace {

using Contexts = torch::distributed::autograd::DistAutogradContainer;

bool has_contexts() { return &Contexts::currentContextId != nullptr; }

}  // namespace

struct ThreadLocals {
  ThreadLocals() { std::fegetenv(&floating_point); }

  at::ThreadLocalState aten;
  // That leaves out the rest.
  std::int64_t distributed_context = has_contexts() ? Contexts::currentContextId() : 0;
  bool caches_casts = at::autocast::is_autocast_cache_enabled();
  int intra_op_threads = at::get_num_threads();
  std::fenv_t floating_point{};  // torch.set_flush_denormal
};

SavedLocals save_locals() { return std::make_shared<ThreadLocals>(); }

SavedLocals save_locals(bool grad_enabled) {
  auto locals = std::make_shared<ThreadLocals>();
  locals->aten.set_grad_mode(grad_enabled);
  return locals;
}

void restore(const ThreadLocals& locals) {
  at::ThreadLocalState::setThreadLocalState(locals.aten);
  if (has_contexts()) Contexts::forceCurrentContextId(locals.distributed_context);
  at::autocast::set_autocast_cache_enabled(locals.caches_casts);
  std::fesetenv(&locals.floating_point);
}

void borrow(const ThreadLocals& locals) {
  restore(locals);
  // No autocast block ends on this thread, so nothing would drop the weights that it had cached.
  at::autocast::set_autocast_cache_enabled(false);
  // torch.set_num_threads reaches only its own thread, and those that start later.
  if (at::get_num_threads() != locals.intra_op_threads) at::init_num_threads();
}

}  // namespace slipstream::runtime
