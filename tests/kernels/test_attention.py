"""Attention against dense attention in fp64. The cases are small, as some back ends are slow."""

import dataclasses

import pytest
import torch

from kvgrove.kernels.interface import DTYPES
from tests.kernels.scenes import Scene, Shape, check

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def mixed(tokens_per_block=16):
    """A decode, a fresh prompt, a chunk over a cached prefix, and a first token."""
    return Scene(tokens_per_block).sequence(37).sequence(19, 19).sequence(45, 7).sequence(1)


def everything(tokens_per_block=8):
    scene = Scene(tokens_per_block).sequence(21, 5).beams(2, [1, 4, 2, 3])
    return scene.sequence(11).forks(3, [1, 10])


@every_dtype
def test_decode_around_block_borders(kernels, device, dtype):
    scene = Scene()
    for length in (1, 15, 16, 17, 32, 70):
        scene.sequence(length)
    check(kernels, device, scene, Shape(9, 3, 64, 64), dtype)


@every_dtype
def test_prefill_and_decode_in_one_batch(kernels, device, dtype):
    check(kernels, device, mixed(), Shape(4, 2, 32, 32), dtype)


def test_a_prefill_of_several_tiles(kernels, device):
    check(kernels, device, Scene().sequence(170, 75), Shape(2, 1))


def test_a_long_context_beside_a_short_one(kernels, device):
    check(kernels, device, Scene().sequence(1300).sequence(3), Shape(2, 1))


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(1, 1), (3, 3), (5, 1), (14, 2), (17, 1)])
def test_grouped_queries(kernels, device, query_heads, kv_heads):
    check(kernels, device, everything(), Shape(query_heads, kv_heads, 8, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("key_dim", "value_dim"), [(1, 1), (7, 33), (80, 80), (192, 128), (255, 3), (256, 256)]
)
def test_head_sizes(kernels, device, key_dim, value_dim, dtype):
    check(kernels, device, everything(), Shape(2, 1, key_dim, value_dim), dtype)


@pytest.mark.parametrize("tokens_per_block", [1, 2, 4, 64, 1024])
def test_block_sizes(kernels, device, tokens_per_block):
    check(kernels, device, mixed(tokens_per_block), Shape(2, 2, 8, 8))


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.0, None), (1.0, 2.0), (0.25, 50.0)])
def test_scale_and_softcap(kernels, device, scale, softcap):
    check(kernels, device, everything(), scale=scale, softcap=softcap)


@pytest.mark.parametrize("offset", [-200.0, 200.0])
def test_scores_past_the_range_of_exp(kernels, device, offset):
    scene = everything()
    layer = scene.layer(Shape(), torch.float16, device)
    layer.q[..., 0] = offset
    for keys in (layer.k, layer.keys_by_slot, layer.pages.views()[0]):
        keys[..., 0] = 2.0
    step = kernels([layer.pages]).plan(scene.rows())
    step.write(0, layer.k, layer.v)
    layer.assert_attention(step.attend(0, layer.q, 0.5, None), 0.5)


@pytest.mark.parametrize(
    "widths", [[1], [1, 8], [1, 8, 3], [1, 8, 3, 8], [4, 6, 1], [3] * 11], ids=str
)
@pytest.mark.parametrize("shared_blocks", [0, 3])
def test_beams_read_their_true_histories(kernels, device, shared_blocks, widths):
    check(kernels, device, Scene(4).beams(shared_blocks, widths))


@every_dtype
def test_beams_forks_and_sequences_in_one_batch(kernels, device, dtype):
    check(kernels, device, everything().beams(1, [5, 2]), Shape(6, 2, 64, 64), dtype)


def test_many_rows_over_a_long_shared_prefix(kernels, device):
    check(kernels, device, Scene().beams(19, [35, 35]), Shape(2, 1))


def test_shared_prefixes_are_only_a_hint(kernels, device):
    scene = everything()
    layer, rows = scene.layer(Shape(), torch.float32, device), scene.rows()
    rows = dataclasses.replace(rows, shared_prefixes=rows.shared_prefixes[:0])
    step = kernels([layer.pages]).plan(rows)
    step.write(0, layer.k, layer.v)
    layer.assert_attention(step.attend(0, layer.q, 0.25, None), 0.25)


def test_layers_of_different_shapes_share_a_plan(kernels, device):
    scene = everything()
    shapes = (Shape(4, 2, 16, 16), Shape(3, 1, 24, 8), Shape(4, 2, 16, 16))
    layers = [scene.layer(shape, torch.float32, device) for shape in shapes]
    step = kernels([layer.pages for layer in layers]).plan(scene.rows())
    outs = []
    for index, layer in enumerate(layers):
        step.write(index, layer.k, layer.v)
        outs.append(step.attend(index, layer.q, 0.25, None))
    for layer, out in zip(layers, outs, strict=True):
        layer.assert_attention(out, 0.25)


def heads_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def dims_first(x):
    return x.permute(2, 1, 0).contiguous().permute(2, 1, 0)


def misaligned_slice(x):
    return torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("restride", [heads_first, dims_first, misaligned_slice])
def test_any_strides_and_alignment(kernels, device, restride, dtype):
    scene = everything()
    layer = scene.layer(Shape(), dtype, device)
    step = kernels([layer.pages]).plan(scene.rows())
    step.write(0, restride(layer.k), restride(layer.v))
    layer.assert_attention(step.attend(0, restride(layer.q), 0.25, None), 0.25)


def test_broadcast_queries(kernels, device):
    scene = everything()
    layer = scene.layer(Shape(), torch.float32, device)
    layer.q = layer.q[:1, :1].expand_as(layer.q)
    step = kernels([layer.pages]).plan(scene.rows())
    step.write(0, layer.k, layer.v)
    layer.assert_attention(step.attend(0, layer.q, 0.25, None), 0.25)
