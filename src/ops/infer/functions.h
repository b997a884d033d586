// The type functions that the table names, by the file that defines them.
#pragma once

namespace slipstream::ops::infer {

class Call;
using TypeFunction = void(Call& call);

// convolutions.cpp
TypeFunction conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d,
    convolution, convolution_backward;

// copies.cpp
TypeFunction clone, contiguous, to, to_copy, type_as, copy, cat, stack, repeat, tile,
    repeat_interleave, flip, roll, diff, pixel_shuffle, pixel_unshuffle, triangle, diag_embed,
    dropout, feature_dropout, native_dropout, select_backward, slice_backward;

// einsum.cpp
TypeFunction einsum;

// factories.cpp
TypeFunction sized, sized_random, empty, empty_strided, full, scalar_tensor, new_sized, new_full,
    new_empty_strided, like, full_like, random_like, eye, arange, linspace, randint, randperm, fill,
    uniform, normal_in_place, exponential, bernoulli, multinomial;

// foreach.cpp
TypeFunction whole_norm;

// images.cpp
TypeFunction max_pool1d, max_pool2d, max_pool3d, max_pool2d_with_indices, max_pool2d_backward,
    avg_pool1d, avg_pool2d, avg_pool3d, avg_pool2d_backward, adaptive_max_pool1d,
    adaptive_max_pool2d, adaptive_max_pool3d, adaptive_avg_pool2d, adaptive_avg_pool3d,
    adaptive_avg_pool1d, adaptive_avg_pool2d_backward, upsample1d, upsample2d, upsample3d,
    constant_pad, pad;

// indexing.cpp
TypeFunction embedding, embedding_bag, embedding_backward, one_hot, index, index_put, index_select,
    index_select_backward, index_add, index_copy, index_fill, gather, gather_backward, scatter,
    isin, searchsorted, bucketize;

// losses.cpp
TypeFunction mse_loss, smooth_l1_loss, l1_loss, huber_loss, binary_cross_entropy,
    binary_cross_entropy_with_logits, mse_loss_backward, nll_loss, nll_loss_nd, nll_loss_forward,
    nll_loss_backward, cross_entropy;

// norms.cpp
TypeFunction layer_norm, native_layer_norm, layer_norm_backward, rms_norm, batch_norm,
    native_batch_norm, batch_norm_backward, instance_norm, group_norm, native_group_norm,
    group_norm_backward, weight_norm;

// pointwise.cpp
TypeFunction unary, unary_real, unary_number, unary_float, analytic, analytic_real, neg,
    bitwise_not, round, threshold, gelu, celu, hardtanh, log_sigmoid, nan_to_num, normal_area,
    prelu, glu, predicate, isinf, isfinite, add, sub, rsub, binary, binary_real, binary_number,
    binary_float, binary_analytic, bitwise, shift, equality, ordering, logical, div, square, pow,
    addcmul, addcdiv, lerp, clamp, where, masked_fill, gradient, swapped_gradient,
    leaky_relu_backward, elu_backward, gelu_backward, silu_backward;

// products.cpp
TypeFunction dot, mv, mm, bmm, addmv, addmm, baddbmm, matmul, linear, integer_mm, int8_linear,
    int4_linear, outer, cross, attention, flash_attention, flash_attention_backward, inverse, solve;

// recurrent.cpp
TypeFunction lstm_cell, gru_cell, lstm, gru;

// reductions.cpp
TypeFunction sum, mean, extreme, max, argmax, any, count_nonzero, logsumexp, var, var_mean, norm,
    vector_norm, linalg_norm, cosine_similarity, scan, running_extreme, softmax, softmax_kernel,
    softmax_backward, sort, argsort, topk, histc, item, first_item, is_nonzero, equal;

// transformers.cpp
TypeFunction multi_head_attention, encoder_layer;

// views.cpp
TypeFunction alias, itself, lift_fresh, itself_if_real, detach, data, view, unsafe_view, view_as,
    reshape, reshape_as, ravel, flatten, unflatten, as_strided, expand, expand_as,
    broadcast_tensors, permute, movedim, reverse_dims, t, transpose, transpose_matrices, squeeze,
    unsqueeze, select, slice, narrow, split, tensor_split, unsafe_split, chunk, unsafe_chunk,
    unbind, diagonal, unfold;

// The type function of a `_foreach_` operator, from that of what it does to one tensor.
void for_each_tensor(Call& call, TypeFunction* function);
template <TypeFunction* function>
void each(Call& call) {
  for_each_tensor(call, function);
}

}  // namespace slipstream::ops::infer
