// Questions about a tensor's type, which run no operator.
#include "bridge/numbers.h"
#include "record/models/tensors.h"

namespace slipstream::record {
namespace {

using cpython::Ref;

// clang-format off
// clang-format off
constexpr std::string_view kMetadata[] = {
    "device", "dim", "dtype", "element_size", "get_device", "is_complex", "is_conj",
    "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_inference", "is_meta",
    "is_mkldnn", "is_mps", "is_neg", "is_nested", "is_quantized", "is_same_size", "is_signed",
    "is_sparse", "is_sparse_csr", "is_xla", "is_xpu", "itemsize", "layout", "nbytes", "ndim",
    "ndimension", "nelement", "numel", "requires_grad", "result_type", "shape", "size", "stride"};

// These are the ones that follow from its sizes and strides.
constexpr std::string_view kLayout[] = {
    "is_contiguous", "is_same_size", "nbytes", "nelement", "numel", "shape", "size", "stride"};
// clang-format on

// What a question about a tensor of dynamic type gives, which in this call is `now`.
Value* measured(Recorder& r, const Args& a, const Ref& now) {
  const auto measure = [&](ir::Compute op, std::int64_t which, PyObject* number) {
    return r.number({bridge::to_number(number).value_or(ir::Number()),
                     r.tape().measure(op, a[0]->tensor, which)});
  };
  const std::string name = name_of(a.callee);
  const bool is_bare = a.size() == 1 && a.keywords.empty();
  if ((name == "shape" || name == "size") && PyTuple_Check(now.get())) {
    Values sizes;
    for (Py_ssize_t dim = 0; dim < PyTuple_GET_SIZE(now.get()); ++dim) {
      sizes.push_back(measure(ir::Compute::Size, dim, PyTuple_GET_ITEM(now.get(), dim)));
    }
    return r.make_size(std::move(sizes));
  }
  Value* dim = name == "size" ? a.find(1, SLIPSTREAM_NAME("dim")) : nullptr;
  if (const auto which = dim != nullptr ? r.index(dim) : std::nullopt)
    return measure(ir::Compute::Size, *which, now.get());
  if (name == "numel" || name == "nelement") return measure(ir::Compute::Numel, 0, now.get());
  if (name == "is_contiguous" && is_bare) return measure(ir::Compute::IsContiguous, 0, now.get());
  if (listed(kLayout, name)) pin_layouts(r, a);
  return r.adopt(now);
}

}  // namespace

bool is_metadata(std::string_view name) { return listed(kMetadata, name); }

Coroutine metadata(Recorder& r, Args a) {
  const RealArgs real = real_arguments(r, a);
  if (r.refused()) return nullptr;
  pin_numbers(r, a);
  const Ref now =
      Ref::steal(Py_IS_TYPE(a.callee, &PyGetSetDescr_Type)
                     ? PyGetSetDescr_Type.tp_descr_get(
                           a.callee, PyTuple_GET_ITEM(real.positional.get(), 0), nullptr)
                     : PyObject_Call(a.callee, real.positional.get(), real.keywords.get()));
  if (now && a.size() != 0 && r.tape().is_dynamic(a[0]->tensor)) return measured(r, a, now);
  if (listed(kLayout, name_of(a.callee))) pin_layouts(r, a);
  return r.adopt(now);
}

}  // namespace slipstream::record
