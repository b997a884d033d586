#include "runtime/autocast.h"

#include <torch/library.h>

#include <optional>

#include "runtime/autocast_state.h"

namespace slipstream::runtime {
namespace {

at::Tensor cached_cast(const at::Tensor& weight, c10::ScalarType dtype, bool /*non_blocking*/,
                       bool /*copy*/, std::optional<c10::MemoryFormat> /*format*/) {
  const AutocastScope scope({dtype, true});
  return at::autocast::cached_cast(dtype, weight, at::kCPU);
}

TORCH_LIBRARY_FRAGMENT(slipstream, library) {
  library.def(
      "cached_cast.dtype(Tensor self, ScalarType dtype, bool non_blocking, bool copy, "
      "MemoryFormat? memory_format) -> Tensor",
      &cached_cast);
}

}  // namespace

ops::Operator cached_cast_operator() {
  static const ops::Operator op(
      c10::Dispatcher::singleton().findSchemaOrThrow("slipstream::cached_cast", "dtype"));
  return op;
}

AutocastScope::AutocastScope(ops::Autocast autocast)
    : was_on_(at::autocast::is_autocast_enabled(at::kCPU)),
      cached_(at::autocast::is_autocast_cache_enabled()),
      dtype_(at::autocast::get_autocast_dtype(at::kCPU)) {
  // A cast that was made beneath autograd would give a later user no gradient.
  const bool is_bare = c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  at::autocast::set_autocast_dtype(at::kCPU, autocast.dtype);
  at::autocast::set_autocast_cache_enabled(cached_ && autocast.caches && !is_bare);
}

AutocastScope::~AutocastScope() {
  at::autocast::set_autocast_enabled(at::kCPU, was_on_);
  at::autocast::set_autocast_dtype(at::kCPU, dtype_);
  at::autocast::set_autocast_cache_enabled(cached_);
}

ops::Autocast current_autocast() {
  if (!at::autocast::is_autocast_enabled(at::kCPU)) return {};
  return {at::autocast::get_autocast_dtype(at::kCPU), at::autocast::is_autocast_cache_enabled()};
}

}  // namespace slipstream::runtime
