#include "bridge/thread_state.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/anomaly_mode.h>

// ATen/autocast_mode.h would include every operator for this one function.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace slipstream::bridge {

ThreadState ThreadState::current() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  ThreadState state{
      .included_keys = keys.included_.raw_repr(),
      .excluded_keys = keys.excluded_.raw_repr(),
      .default_dtype = static_cast<std::int8_t>(c10::get_default_dtype_as_scalartype()),
      .grad_enabled = autograd.get_grad_mode(),
      .inference_mode = autograd.get_inference_mode(),
      .autocast = !keys.excluded_.isSupersetOf(c10::autocast_dispatch_keyset)};
  if (state.autocast) {
    state.cpu_autocast_dtype = static_cast<std::int8_t>(at::autocast::get_autocast_dtype(at::kCPU));
    state.cuda_autocast_dtype =
        static_cast<std::int8_t>(at::autocast::get_autocast_dtype(at::kCUDA));
  }
  state.hooked = !c10::default_included_set.isSupersetOf(keys.included_) ||
                 at::impl::PythonTorchFunctionTLS::stack_len() != 0 ||
                 at::SavedTensorDefaultHooks::get_hooks().has_value() ||
                 torch::autograd::AnomalyMode::is_enabled();
  return state;
}

}  // namespace slipstream::bridge
