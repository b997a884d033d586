// The derivatives of views, copies and indexing.
#include <algorithm>
#include <bit>

#include "compile/backward/derivatives.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;

// ---- Views and copies ----

ValueId unchanged(PassWriter& /*w*/, ValueId g) { return g; }
ValueId by_reshape(PassWriter& w, ValueId g) { return w.reshaped(g, w.sizes_of("self")); }
ValueId by_t(PassWriter& w, ValueId g) { return w.call("t", {g}); }
ValueId by_matrix_transpose(PassWriter& w, ValueId g) { return w.call("mT", {g}); }

ValueId by_transpose(PassWriter& w, ValueId g) {
  return w.call("transpose.int", {g, w["dim0"], w["dim1"]});
}

ValueId by_permute(PassWriter& w, ValueId g) {
  const Ints dims = w.constant("dims").toIntVector();
  const std::int64_t rank = std::ssize(dims);
  Ints back(rank);
  for (std::int64_t at = 0; at < rank; ++at) back[(dims[at] + rank) % rank] = at;
  return w.call("permute", {g, w.value(back)});
}

void of_select(PassWriter& w) {
  const std::int64_t dim = dim_of(w, "dim", w.rank("self"));
  const std::int64_t size = w.sizes_of("self")[dim];
  w.give_part(dim, (w.constant("index").toInt() + size) % size,
              w.call("unsqueeze", {w.gradient(), w.value(dim)}));
}

void of_slice(PassWriter& w) {
  const auto bound = [&](std::string_view name, std::int64_t otherwise) {
    return w.has(name) ? w.constant(name).toInt() : otherwise;
  };
  const std::int64_t dim = dim_of(w, "dim", w.rank("self"));
  const Ints sizes = w.sizes_of("self");
  const std::int64_t start = bound("start", 0);
  if (bound("step", 1) == 1)
    return w.give_part(dim, start < 0 ? std::max<std::int64_t>(start + sizes[dim], 0) : start,
                       w.gradient());
  w.give("self", w.call("slice_backward", {w.gradient(), w.value(sizes), w["dim"], w.value(start),
                                           w.value(bound("end", INT64_MAX)), w["step"]}));
}

template <bool IsStack>
void of_join(PassWriter& w) {
  const std::int64_t rank = std::ssize(w.sizes(w.gradient()));
  const std::int64_t dim = dim_of(w, "dim", rank);
  std::int64_t start = 0;
  for (const ValueId item : w.forward()[w.node().inputs[0]].items) {
    const ir::TensorType& type = w.forward()[item].type;
    if (!w.require(std::ssize(type.sizes) == (IsStack ? rank - 1 : rank))) return;
    const std::int64_t length = IsStack ? 1 : type.sizes[dim];
    if (type.requires_grad) {
      w.give(item, IsStack ? w.call("select.int", {w.gradient(), w.value(dim), w.value(start)})
                           : w.call("narrow",
                                    {w.gradient(), w.value(dim), w.value(start), w.value(length)}));
    }
    start += length;
  }
}

ValueId by_flip(PassWriter& w, ValueId g) { return w.call("flip", {g, w["dims"]}); }

ValueId by_roll(PassWriter& w, ValueId g) {
  Ints shifts = w.constant("shifts").toIntVector();
  for (std::int64_t& shift : shifts) shift = -shift;
  return w.call("roll", {g, w.value(shifts), w["dims"]});
}

ValueId by_pixel_shuffle(PassWriter& w, ValueId g) {
  return w.call("pixel_unshuffle", {g, w["upscale_factor"]});
}

// Of padding by a constant, which cuts nothing off.
ValueId by_padding(PassWriter& w, ValueId g) {
  const Ints widths = w.constant("pad").toIntVector();
  w.require((!w.has("mode") || w.constant("mode").toStringRef() == "constant") &&
            std::ranges::none_of(widths, [](std::int64_t width) { return width < 0; }));
  for (std::int64_t pair = 0; pair < std::ssize(widths) / 2; ++pair) {
    const std::int64_t dim = w.rank("self") - 1 - pair;
    g = w.call("narrow",
               {g, w.value(dim), w.value(widths[2 * pair]), w.value(w.sizes_of("self")[dim])});
  }
  return w.call("clone", {g});
}

// Sums the copies that each dimension has been given: whole ones, or those of each element.
template <bool IsElementwise>
ValueId sum_of_copies(PassWriter& w, ValueId g, Ints own) {
  const Ints grown = w.sizes(g);
  const Ints wanted = own;
  own.insert(own.begin(), grown.size() - own.size(), 1);
  Ints sizes;
  Ints dims;
  for (std::size_t dim = 0; dim < own.size(); ++dim) {
    const std::int64_t copies = grown[dim] / own[dim];
    if (IsElementwise) sizes.push_back(own[dim]);
    if (copies != 1) {
      dims.push_back(std::ssize(sizes));
      sizes.push_back(copies);
    }
    if (!IsElementwise) sizes.push_back(own[dim]);
  }
  if (!dims.empty()) g = w.call("sum.dim_IntList", {w.reshaped(g, sizes), w.value(dims)});
  return w.reshaped(g, wanted);
}

ValueId by_repeat(PassWriter& w, ValueId g) {
  return sum_of_copies<false>(w, g, w.sizes_of("self"));
}

// Only by powers of two, with which ATen's arithmetic on positions is exact.
void of_nearest(PassWriter& w) {
  const Ints own = w.sizes_of("input");
  for (std::size_t dim = 2; dim < own.size(); ++dim) {
    const std::int64_t grown = w.sizes(w.gradient())[dim];
    const std::int64_t copies = grown / own[dim];
    w.require(grown % own[dim] == 0 && std::has_single_bit(static_cast<std::uint64_t>(copies)) &&
              (!w.has("scale_factors") || w.constant("scale_factors").toDoubleVector()[dim - 2] ==
                                              static_cast<double>(copies)));
  }
  if (!w.failed()) w.give("input", sum_of_copies<true>(w, w.gradient(), own));
}

// ---- Indexing ----

void of_embedding(PassWriter& w) {
  if (!w.require(!w.constant("sparse").toBool())) return;
  w.give("weight", w.call("embedding_dense_backward",
                          {w.gradient(), w["indices"], w.value(w.sizes_of("weight")[0]),
                           w["padding_idx"], w["scale_grad_by_freq"]}));
}

ValueId by_index_select(PassWriter& w, ValueId g) {
  return w.call("index_select_backward", {g, w.value(w.sizes_of("self")), w["dim"], w["index"]});
}

ValueId by_gather(PassWriter& w, ValueId g) {
  w.require(!w.constant("sparse_grad").toBool());
  return w.call("gather_backward", {g, w["self"], w["dim"], w["index"], w.value(false)});
}

void of_scatter_add(PassWriter& w) {
  w.give("self", w.gradient());
  if (w.wants("src") && w.require(w.sizes_of("src") == w.sizes_of("index")))
    w.give("src", w.call("gather", {w.gradient(), w["dim"], w["index"]}));
}

void of_index_add(PassWriter& w) {
  w.give("self", w.gradient());
  if (!w.wants("source") || !w.require(w.rank("source") > 0 && w.rank("index") == 1)) return;
  w.give("source", scaled(w, w.call("index_select", {w.gradient(), w["dim"], w["index"]}),
                          number_of(w, "alpha")));
}

ValueId by_subscript(PassWriter& w, ValueId g) {
  const ValueId zeros =
      w.call("zeros", {w.value(w.sizes_of("self")), w.value(w.type("self").dtype)});
  return w.call("index_put", {zeros, w["indices"], g, w.value(true)});
}

const DerivativeRow kCopyDerivatives[] = {
    {{"clone", "contiguous", "expand", "alias", "to.dtype", "_to_copy"}, of_unary<unchanged>},
    {{"view", "reshape", "flatten.using_ints", "unflatten.int", "unsqueeze", "squeeze",
      "squeeze.dim"},
     of_unary<by_reshape>},
    {{"t"}, of_unary<by_t>},
    {{"mT"}, of_unary<by_matrix_transpose>},
    {{"transpose.int"}, of_unary<by_transpose>},
    {{"permute"}, of_unary<by_permute>},
    {{"select.int"}, of_select},
    {{"slice.Tensor"}, of_slice},
    {{"cat"}, of_join<false>},
    {{"stack"}, of_join<true>},
    {{"embedding"}, of_embedding},
    {{"index_select"}, of_unary<by_index_select>},
    {{"gather"}, of_unary<by_gather>},
    {{"scatter_add"}, of_scatter_add},
    {{"index_add"}, of_index_add},
    {{"index.Tensor"}, of_unary<by_subscript>},
    {{"flip"}, of_unary<by_flip>},
    {{"roll"}, of_unary<by_roll>},
    {{"pixel_shuffle"}, of_unary<by_pixel_shuffle>},
    {{"pad", "constant_pad_nd"}, of_unary<by_padding>},
    {{"repeat"}, of_unary<by_repeat>},
    {{"upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec"}, of_nearest},
};

}  // namespace

std::span<const DerivativeRow> copy_derivatives() { return kCopyDerivatives; }

}  // namespace slipstream::compile
