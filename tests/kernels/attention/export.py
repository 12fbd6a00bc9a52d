"""Writes the HLO files beside it, which are attention as different people spell it. Needs JAX."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def case(*arguments):
    """Each argument is a type and then dimensions."""

    def export(function):
        shapes = [jax.ShapeDtypeStruct(dims, dtype) for dtype, *dims in arguments]
        text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text(dialect="hlo")
        text = re.sub(r"(?<=\])\{[\d,]*\}", "", text)  # Layouts.
        Path(__file__).with_name(f"{function.__name__}.hlo").write_text(text.rstrip() + "\n")
        return function

    return export


def gradients(attend, *arguments):
    output, pull_back = jax.vjp(attend, *arguments[:-1])
    return output, *pull_back(arguments[-1])


@case(*[(BF16, 1, 530, 2, 40)] * 3)
def textbook(q, k, v):
    length = q.shape[1]
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(F32) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


@case((BF16, 1, 300, 4, 128), *[(BF16, 1, 300, 2, 128)] * 2)
def library_grouped(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


@case(*[(F16, 2, 2, 150, 64)] * 3, (F16, 2, 150, 150), (bool, 2, 150))
def biased_and_padded(q, k, v, bias, present):
    scores = (q / 8) @ k.swapaxes(-1, -2) + bias + jnp.where(present, 0, -jnp.inf).astype(F16)[:, None, None]
    return jax.nn.softmax(scores) @ v


@case((F32, 2, 45, 24), (F32, 2, 24, 210), (F32, 2, 210, 12))
def normalised_last(q, k, v):
    scores = q @ k / jnp.sqrt(24.0)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


@case(*[(BF16, 2, 610, 32)] * 3)
def capped_window(q, k, v):
    """Keys come first in its scores, which have a linear bias for each head."""
    distance = jnp.arange(610) - jnp.arange(610)[:, None]
    scores = 20 * jnp.tanh(jnp.einsum("hkd,hqd->hkq", k, q, preferred_element_type=F32) / 100)
    scores -= 2.0 ** -jnp.arange(3, 5)[:, None, None] * distance
    scores = jnp.where((distance < 0) | (distance >= 70), -1e30, scores)
    return jnp.einsum("hkq,hkd->hqd", jax.nn.softmax(scores, axis=1).astype(BF16), v)


@case(*[(BF16, 6, 70, 12)] * 3)
def reshaped_between(q, k, v):
    scores = jnp.einsum("bqd,bkd->bqk", q, k).reshape(2, 3, 70, 70).transpose(0, 2, 1, 3)
    return jnp.einsum("bqhk,bhkd->bqhd", jax.nn.softmax(scores * 0.25), v.reshape(2, 3, 70, 12))


@case((BF16, 2, 1, 4, 64), *[(BF16, 2, 1, 1040, 64)] * 2, (jnp.int32, 2))
def decoding(q, keys, values, lengths):
    scores = jnp.einsum("bkgd,bktd->bkgt", q, keys).astype(F32) / 8
    scores = jnp.where(jnp.arange(1040) < lengths[:, None, None, None], scores, -jnp.inf)
    return jnp.einsum("bkgt,bktd->bkgd", jax.nn.softmax(scores).astype(BF16), values)


@case((BF16, 4, 80, 16), *[(BF16, 2, 80, 16)] * 2)
def repeated_heads(q, k, v):
    k, v = jnp.repeat(k, 2, 0), jnp.repeat(v, 2, 0)
    return jax.nn.softmax(q @ k.mT / 4 + jnp.triu(jnp.full((80, 80), -1e9, BF16), 1)) @ v


@case(*[(BF16, 2, 80, 16)] * 3, (bool, 80, 80))
def masked_softmax(q, k, v, mask):
    return jax.nn.softmax((q @ k.mT).astype(F32) / 4, where=mask).astype(BF16) @ v


@case(*[(BF16, 2, 80, 16)] * 3)
def through_logarithm(q, k, v):
    return jnp.exp(jax.nn.log_softmax((q @ k.mT).astype(F32) / 4)).astype(BF16) @ v


@case(*[(BF16, 2, 80, 16)] * 3)
def logsumexp_returned(q, k, v):
    scores = (q @ k.mT).astype(F32) / 4
    normaliser = jax.nn.logsumexp(scores, -1, keepdims=True)
    return jnp.exp(scores - normaliser).astype(BF16) @ v, normaliser


@case(*[(BF16, 2, 140, 16)] * 3, (jnp.int32,))
def finite_fill(q, k, v, offset):
    scores = jnp.einsum("hqd,hkd->hqk", q, k).astype(F32) / 4
    scores = jnp.where(jnp.arange(140) <= jnp.arange(140)[:, None] + offset, scores, jnp.finfo(F32).min)
    return jax.nn.softmax(scores).astype(BF16) @ v


@case(*[(BF16, 2, 90, 16)] * 3, (bool, 2, 90, 90))
def dropout(q, k, v, kept):
    weights = jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k).astype(F32) / 4)
    return jnp.where(kept, weights / 0.9, 0).astype(BF16) @ v


def masked(q, k, v, mask, fill):
    return jax.nn.softmax(jnp.where(mask, (q @ k.T).astype(F32) / 4, fill)).astype(BF16) @ v


@case(*[(BF16, 320, 16)] * 3, (bool, 320))
def float_mask(q, k, v, present):
    """Positions and data are combined into a mask of floats. An absent query has a row that is masked throughout."""
    return masked(q, k, v, (jnp.tri(320, dtype=bool) & present[:, None]).astype(F32), jnp.finfo(F32).min)


@case(*[(BF16, 512, 16)] * 3)
def float_mask_of_positions(q, k, v):
    return masked(q, k, v, jnp.tri(512, dtype=bool).astype(F32), jnp.finfo(F32).min)


@case(*[(BF16, 128, 16)] * 3, (jnp.int32, 128))
def integer_mask(q, k, v, present):
    """Its window is longer than the sequence."""
    return masked(q, k, v, jnp.where(jnp.arange(128)[:, None] - jnp.arange(128) < 4096, present, 0), -jnp.inf)


@case(*[(BF16, 320, 16)] * 3, (bool, 320, 320))
def causal_dropout(q, k, v, kept):
    weights = jax.nn.softmax(jnp.where(jnp.tri(320, dtype=bool), (q @ k.T).astype(F32) / 4, -1e9))
    return jnp.where(kept, weights / 0.9, 0).astype(BF16) @ v


@case(*[(BF16, 2, 40, 16)] * 3)
def difference(q, k, v):
    return jax.nn.softmax(q @ k.mT / 4) @ v - jax.nn.softmax(q @ v.mT / 4) @ k


@case(*[(BF16, 1, 270, 2, 64)] * 4)
def backward(*arguments):
    return gradients(textbook, *arguments)


@case((BF16, 1, 140, 4, 24), *[(BF16, 1, 140, 2, 24)] * 2, (BF16, 1, 140, 4, 24))
def backward_grouped(*arguments):
    return gradients(library_grouped, *arguments)


@case(*[(F32, 2, 75, 16)] * 4, (bool, 2, 75, 75))
def backward_dropout(q, k, v, cotangent, kept):
    def attend(q, k, v):
        return jnp.where(kept, jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 4) / 0.9, 0) @ v

    return gradients(attend, q, k, v, cotangent)


@case(*[(BF16, 2, 3, 70, 16)] * 4, (BF16, 3))
def backward_head_mask(q, k, v, cotangent, heads):
    def attend(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 4)
        return jnp.einsum("...hqk,h->...hqk", weights, heads) @ v

    return gradients(attend, q, k, v, cotangent)


@case(*[(BF16, 1, 200, 16)] * 4, (jnp.int32,))
def backward_offset(q, k, v, cotangent, offset):
    def attend(q, k, v):
        scores = jnp.einsum("hqd,hkd->hqk", q, k).astype(F32) / 4
        scores = jnp.where(jnp.arange(200) <= jnp.arange(200)[:, None] + offset, scores, -jnp.inf)
        return jax.nn.softmax(scores).astype(BF16) @ v

    return gradients(attend, q, k, v, cotangent)


@case(*[(BF16, 2, 40, 16)] * 3)
def weights_returned(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k).astype(F32) / 4).astype(BF16)
    return weights @ v, weights


@case(*[(BF16, 2, 40, 16)] * 3)
def over_heads(q, k, v):
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k).astype(F32) / 4, axis=0).astype(BF16) @ v


@case(*[(BF16, 2, 40, 16)] * 3)
def over_queries(q, k, v):
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k).astype(F32) / 4, axis=1).astype(BF16) @ v


def unguarded(q, k, v, mask, sinks=None):
    """As MaxText: the gradient runs through the maximum, the division comes last, and sinks are one more column."""
    scores = jnp.where(mask, jnp.einsum("hqd,hkd->hqk", q, k) / 4, -0.7 * jnp.finfo(BF16).max).astype(F32)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))], -1)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights[..., : k.shape[1]].astype(v.dtype) @ v / weights.sum(-1, keepdims=True).astype(v.dtype)


@case(*[(BF16, 2, 70, 16)] * 4)
def backward_through_maximum(*arguments):
    return gradients(lambda q, k, v: unguarded(q, k, v, jnp.tri(70, dtype=bool)), *arguments)


@case(*[(BF16, 2, 70, 16)] * 4)
def maximum_in_the_loss(*arguments):
    def attend(q, k, v):
        scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=F32) / 3
        top = scores.max(-1, keepdims=True)
        return (jnp.exp(scores - top).astype(BF16) @ v + top).astype(BF16)

    return gradients(attend, *arguments)


@case(*[(F32, 2, 70, 16)] * 3, (F32, 2), (F32, 2, 70, 16))
def backward_sinks(*arguments):
    return gradients(lambda q, k, v, sinks: unguarded(q, k, v, jnp.tri(70, dtype=bool), sinks), *arguments)


@case(*[(BF16, 2, 70, 16)] * 3, (F32, 2, 3), (bool, 70, 70))
def leading_sinks(q, k, v, sinks, mask):
    scores = jnp.where(mask, (q @ k.mT).astype(F32) / 4, -jnp.inf)
    scores = jnp.concatenate([jnp.broadcast_to(sinks[:, None], (2, 70, 3)), scores], -1)
    return jax.nn.softmax(scores)[..., 3:].astype(BF16) @ v


@case(*[(BF16, 3, 40, 2, 16)] * 3, (F32, 1, 2, 40, 40), (BF16, 3, 40, 2, 16))
def backward_bias(*arguments):
    return gradients(jax.nn.dot_product_attention, *arguments)


@case(*[(BF16, 2, 70, 16)] * 3, (F32, 2, 1, 1), (F32, 70), (BF16, 2, 70, 16))
def backward_temperature(*arguments):
    def attend(q, k, v, scale, key_bias):
        return jax.nn.softmax((q @ k.mT).astype(F32) * scale / 4 + key_bias).astype(BF16) @ v

    return gradients(attend, *arguments)


@case(*[(BF16, 2, 70, 16)] * 4, (jnp.uint32, 2))
def backward_random_dropout(q, k, v, cotangent, key):
    def attend(q, k, v):
        weights = jax.nn.softmax((q @ k.mT).astype(F32) / 4)
        return jnp.where(jax.random.bernoulli(key, 0.9, weights.shape), weights / 0.9, 0).astype(BF16) @ v

    return gradients(attend, q, k, v, cotangent)


@case((BF16, 2, 4, 64), (F32, 2, 300), (F32, 2, 300), *[(jnp.int8, 2, 300, 64)] * 2)
def int8_cache(q, key_scales, value_scales, k, v):
    scores = jnp.einsum("hgd,hkd->hgk", q, k.astype(BF16), preferred_element_type=F32) * key_scales[:, None] / 999
    return jax.nn.softmax(scores).astype(BF16) @ (v * value_scales[..., None]).astype(BF16)


@case((BF16, 1, 512, 2, 16), *[(BF16, 1, 512, 1, 16)] * 2, (BF16, 1, 512, 2, 16), (jnp.int32, 512))
def backward_segments(q, k, v, cotangent, segments):
    """Segment 0 is padding, whose rows are masked throughout."""
    mask = (segments[:, None] == segments) & (segments > 0)
    return gradients(lambda *x: jax.nn.dot_product_attention(*x, mask=mask), q, k, v, cotangent)


@case(*[(BF16, 640, 16)] * 3, (F32, 640, 640))
def added_mask(q, k, v, mask):
    return jax.nn.softmax((q @ k.T).astype(F32) / 4 + mask).astype(BF16) @ v
