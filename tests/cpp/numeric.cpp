#include "numeric.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "testing.h"

namespace slipstream::testing {

at::Tensor fenced(const at::Tensor& tensor) {
  std::int64_t span = tensor.numel() > 0 ? 1 : 0;
  for (int d = 0; d < tensor.dim() && span > 0; ++d)
    span += (tensor.size(d) - 1) * tensor.stride(d);
  const std::size_t bytes = span * tensor.element_size();
  const std::size_t page = sysconf(_SC_PAGESIZE);
  const std::size_t usable = (bytes + page - 1) / page * page;
  const std::size_t mapped = usable + 2 * page;
  void* base = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(base != MAP_FAILED);
  char* first = static_cast<char*>(base) + page;
  if (usable > 0) EXPECT_EQ(mprotect(first, usable, PROT_READ | PROT_WRITE), 0);
  std::memset(first, 0xff, usable);

  // The period is prime, so that every operand of a repeated test gets both placements.
  static int calls = 0;
  if (++calls % 7 > 1) first += usable - bytes;
  const at::Tensor copy = at::from_blob(
      first, tensor.sizes(), tensor.strides(), [=](void*) { munmap(base, mapped); },
      tensor.options());
  // A broadcast dimension cannot be written, so copy one slice of it.
  at::Tensor from = tensor;
  at::Tensor to = copy;
  for (int d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) != 0) continue;
    from = from.slice(d, 0, 1);
    to = to.slice(d, 0, 1);
  }
  to.copy_(from);
  return copy;
}

void expect_accurate(const at::Tensor& actual, const at::Tensor& aten, const at::Tensor& exact,
                     double usual_size) {
  EXPECT_EQ(actual.sizes(), exact.sizes());
  const at::Tensor dense[] = {actual.contiguous(), aten.contiguous(), exact.contiguous()};
  const auto* ours = dense[0].const_data_ptr<float>();
  const auto* theirs = dense[1].const_data_ptr<float>();
  const auto* truth = dense[2].const_data_ptr<double>();
  double error = 0;
  double aten_error = 0;
  double largest = usual_size;
  for (std::int64_t i = 0; i < exact.numel(); ++i) {
    if (std::isfinite(truth[i]) && std::isfinite(ours[i])) {
      error = std::max(error, std::abs(ours[i] - truth[i]));
      aten_error = std::max(aten_error, std::abs(theirs[i] - truth[i]));
      largest = std::max(largest, std::abs(truth[i]));
    } else if (!std::isnan(truth[i]) || !std::isnan(ours[i])) {
      const Note note("element ", i);
      EXPECT_EQ(ours[i], truth[i]);
    }
  }
  const double few_ulps = 8 * std::numeric_limits<float>::epsilon() * largest;
  EXPECT_LE(error, std::max(2 * aten_error, few_ulps));
}

}  // namespace slipstream::testing
