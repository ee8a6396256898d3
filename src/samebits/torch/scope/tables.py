"""Which operations the scope lets through, and which it computes. It refuses all others.

A name stands for all overloads of an operation, and for its in-place and `out=` forms. What torch
defines by other operations, such as `reshape` or `einsum`, needs no entry: those are routed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from torch._ops import HigherOrderOperator, OpOverload

Handler: TypeAlias = Callable[..., Any]
"""Takes the arguments of an operation's plain form."""
_H = TypeVar("_H", bound=Handler)

STOCK: Any = NotImplemented
"""What a handler returns to leave these arguments to torch. Below autograd, that must be exact."""


class Unsupported(Exception):
    """A handler refuses these arguments. The message follows the operation's name."""


def name_of(op: OpOverload | HigherOrderOperator) -> str:
    """The name by which the tables, a refusal and `allow` know an operation."""
    if isinstance(op, HigherOrderOperator):
        return f"higher_order::{op.name()}"
    return op._schema.name.removeprefix("aten::")


KERNELS: dict[str, Handler] = {}
"""Handlers that run with the scope off, and so call only our functions and exact operations."""
COMPOSED: dict[str, Handler] = {}
"""Handlers that run with the scope on, so that the operations they call are routed in turn."""
LAYERS: dict[str, Handler] = {}
"""Handlers that run with the scope on and above autograd, which derives their gradients."""
PRECONDITIONS: dict[str, Handler] = {}
"""Checks that run before a handler, on the positional arguments. They raise ValueError."""


def _registering(table: dict[str, Handler]) -> Callable[[str], Callable[[_H], _H]]:
    def register(names: str) -> Callable[[_H], _H]:
        def decorate(handler: _H) -> _H:
            table.update(dict.fromkeys(names.split(), handler))
            return handler

        return decorate

    return register


kernel, composed, layer, precondition = map(
    _registering, (KERNELS, COMPOSED, LAYERS, PRECONDITIONS)
)


def _names(text: str) -> set[str]:
    return set(text.split())


_MAKING = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like
    new_zeros ones ones_like new_ones full full_like new_full scalar_tensor eye fill zero
    _efficientzerotensor _new_zeros_with_same_feature_meta lift_fresh lift_fresh_copy
"""
_MOVING = """
    clone contiguous reshape flatten transpose t squeeze unsqueeze _unsafe_view as_strided detach
    resize resize_as set cat stack repeat flip roll rot90 tril triu diag_embed block_diag
    constant_pad_nd pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle im2col
    index _unsafe_index index_select index_fill gather take embedding where masked_fill
    masked_select masked_scatter masked_scatter_backward select_backward slice_backward
    diagonal_backward select_scatter slice_scatter diagonal_scatter as_strided_scatter unsafe_split
    unsafe_split_with_sizes _chunk_cat split_with_sizes_copy alias_copy as_strided_copy
    diagonal_copy expand_copy narrow_copy permute_copy select_copy slice_copy split_copy
    squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy
    _pack_padded_sequence complex _conj_physical conj_physical _pin_memory record_stream
    _local_scalar_dense
"""
_COMPARING = """
    eq ne lt le gt ge equal isnan isinf isposinf isneginf isin any all count_nonzero
    nonzero nonzero_static logical_and logical_or logical_xor logical_not argmax argmin cummax
    cummin _cummax_helper _cummin_helper searchsorted bucketize unique_consecutive
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d threshold threshold_backward
    is_same_size is_set_to is_pinned _has_same_storage_numel _assert_async _assert_tensor_metadata
    _linalg_check_errors
"""
_ROUNDING_NOTHING = """
    sign floor ceil trunc frac nextafter frexp nan_to_num _amp_update_scale
"""
_SENDING = """
    c10d::monitored_barrier c10d::recv c10d::recv_any_source c10d::send
    c10d::check_for_nan _c10d_functional::all_gather_into_tensor _c10d_functional::broadcast
    _c10d_functional::all_gather_into_tensor_coalesced _c10d_functional::all_to_all_single
    _c10d_functional::all_gather_into_tensor_out _c10d_functional::wait_tensor
    _c10d_functional::_wrap_tensor_autograd fsdp::all_gather_copy_in fsdp::split_with_sizes_copy
    fsdp::chunk_cat fsdp::copy
"""
EXACT = _names(_MAKING + _MOVING + _COMPARING + _ROUNDING_NOTHING + _SENDING)
"""These, and all views, only move or compare numbers, or have a result that needs no rounding."""

MADE_OF_OTHERS = _names("""
    rand randn rand_like randn_like randint randint_like bernoulli uniform normal_functional
    exponential cauchy log_normal geometric random hann_window hamming_window bartlett_window
    blackman_window allclose
    torch_nn::_linear_cross_entropy_batch_chunked
    torch_nn::_linear_cross_entropy_batch_chunked_no_reduction
    transformers::grouped_mm_fallback transformers::grouped_mm_fallback_backward
    _c10d_functional::all_reduce _c10d_functional::all_reduce_
    _c10d_functional::reduce_scatter_tensor
""")
"""Torch's own kernels for these, and for all `_foreach_` forms, do nothing but call others."""

DECOMPOSED = _names("""
    addr dist linalg_cross trace nansum norm renorm linspace logspace heaviside
    deg2rad rad2deg logaddexp2 logit logit_backward sinc xlogy special_xlog1py special_entr
    mvlgamma sigmoid_backward tanh_backward celu elu elu_backward glu glu_backward
    hardshrink softshrink hardtanh_backward hardsigmoid hardsigmoid_backward
    hardswish hardswish_backward leaky_relu leaky_relu_backward log_sigmoid_forward
    log_sigmoid_backward mish mish_backward softplus softplus_backward _prelu_kernel
    _prelu_kernel_backward rrelu_with_noise_backward _safe_softmax native_dropout_backward
    mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss
    smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits nll_loss_forward
    nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    batch_norm_backward col2im unfold_backward max_unpool2d max_unpool3d _unsafe_masked_index
    _unsafe_masked_index_put_accumulate
""")
"""These run by torch's decompositions in Python."""

BY_LAYOUT = _names("""
    add sub rsub mul div neg pow relu clamp _to_copy sqrt rsqrt exp log sin cos sigmoid tanh silu
    gelu sum mean _softmax _log_softmax mm addmm bmm matmul linear layer_norm rms_norm
    scaled_dot_product_attention
""")
"""Frequent operations whose handlers read no value and write to no tensor. See `repeats`."""

TYPED_BY_OUT = _names("arange linspace logspace sum mean prod cumsum cumprod randperm")
"""The `out=` forms that compute in the dtype of `out`."""

NEVER_EXACT = _names("mode _int_mm")
"""Even on integers, these break ties or overflow by device."""
