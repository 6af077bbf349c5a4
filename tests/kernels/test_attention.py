"""Attention against dense attention in fp64. The cases are small, as some back ends are slow."""

import dataclasses

import pytest
import torch

from kvgrove.kernels.backend import DTYPES, FP8
from tests.kernels.conftest import long_run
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


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Shape(6, 2, 512, 512), torch.bfloat16),
        pytest.param(Shape(8, 1, 512, 512, window=13), torch.float32, marks=long_run),
        pytest.param(Shape(4, 2, 512, 512, scales=(0.03, 1.7)), torch.bfloat16, marks=long_run),
        pytest.param(Shape(2, 1, 301, 511), torch.float16, marks=long_run),
    ],
    ids=["bfloat16", "float32", "fp8", "ragged"],
)
def test_heads_wider_than_256(kernels, device, shape, dtype):
    check(kernels, device, everything(), shape, dtype)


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


@pytest.mark.parametrize("gap", [1, 1000])
def test_blocks_that_lie_apart(kernels, device, gap):
    check(kernels, device, everything(), Shape(gap=gap))
    check(kernels, device, everything(), Shape(6, 2, 64, 64, gap=gap), torch.bfloat16)


class TestWindows:
    @pytest.mark.parametrize("sink_tokens", [0, 3, 8, 19])
    @pytest.mark.parametrize("window", [1, 2, 8, 13, 2**31 - 1])
    def test_every_kind_of_row(self, kernels, device, window, sink_tokens):
        check(kernels, device, everything(), Shape(window=window, sink_tokens=sink_tokens))

    @pytest.mark.parametrize("sink_tokens", [0, 4])
    def test_decode_as_the_window_slides(self, kernels, device, sink_tokens):
        scene = Scene(8)
        for length in (3, 19, 20, 21, 23, 24, 25, 28, 29, 44, 45, 300):
            scene.sequence(length)
        shape = Shape(6, 2, 64, 64, window=20, sink_tokens=sink_tokens)
        check(kernels, device, scene, shape, torch.bfloat16)

    @pytest.mark.parametrize(("window", "sink_tokens"), [(5, 0), (40, 2), (110, 0), (7, 130)])
    def test_prefills_longer_than_the_window(self, kernels, device, window, sink_tokens):
        scene = Scene().sequence(150, 150).sequence(330, 70).sequence(200, 3)
        check(kernels, device, scene, Shape(2, 1, window=window, sink_tokens=sink_tokens))

    def test_a_long_window_in_a_longer_context(self, kernels, device):
        scene = Scene().sequence(2500).sequence(3)
        check(kernels, device, scene, Shape(2, 1, window=1100, sink_tokens=4))

    @pytest.mark.parametrize(("window", "sink_tokens"), [(3, 0), (6, 2), (17, 2), (5, 14)])
    def test_beams_that_outgrow_the_window(self, kernels, device, window, sink_tokens):
        scene = Scene(4).beams(3, [1, 5, 2, 4, 4, 3, 5, 4, 3, 3, 4]).beams(0, [2, 3] * 5)
        check(kernels, device, scene, Shape(window=window, sink_tokens=sink_tokens))

    @pytest.mark.parametrize("own_lengths", [[1, 30, 9], [30, 1], [70, 2, 45]], ids=str)
    @pytest.mark.parametrize("sink_tokens", [0, 5])
    def test_rows_that_see_different_parts_of_a_shared_prefix(
        self, kernels, device, own_lengths, sink_tokens
    ):
        scene = Scene(8).forks(9, own_lengths)
        check(kernels, device, scene, Shape(window=50, sink_tokens=sink_tokens))


def forest(tokens_per_block=8):
    """Trees after one plain token, after two, after several and after none, among other rows."""
    scene = Scene(tokens_per_block).sequence(30, 7).drafts([-1, -1, 0, 2, 1, 3]).beams(2, [3, 2])
    scene.sequence(12, 4).drafts([-1, 0]).sequence(9, 3).sequence(26, 9).drafts([-1, 0, -1, 2])
    return scene.sequence(3, 3).drafts([-1, -1, 1]).sequence(17).drafts([-1]).sequence(11)


class TestTrees:
    def test_among_other_rows(self, kernels, device):
        check(kernels, device, forest())
        check(kernels, device, forest(), Shape(6, 2, 64, 64), torch.bfloat16, softcap=2.0)

    @pytest.mark.parametrize(("window", "sink_tokens"), [(1, 0), (2, 3), (5, 0), (13, 2), (3, 25)])
    def test_under_a_window(self, kernels, device, window, sink_tokens):
        shape = Shape(window=window, sink_tokens=sink_tokens)
        check(kernels, device, forest(), shape, sinks=TestLearnedSinks.SINKS)

    def test_with_an_fp8_latent(self, kernels, device):
        shape = Shape(4, 1, 72, 40, 9, 2, is_latent=True, scales=(0.02, 5.0), gap=16)
        check(kernels, device, forest(), shape, torch.bfloat16, softcap=2.0)

    @pytest.mark.parametrize("window", [None, 40])
    def test_the_largest_trees(self, kernels, device, window):
        scene = Scene().sequence(400, 65).drafts(range(-1, 63))
        scene.sequence(140, 135).drafts([draft // 3 - 1 for draft in range(64)])
        check(kernels, device, scene, Shape(2, 1, window=window), sinks=(4.0, 2.0))

    @pytest.mark.parametrize("window", [None, 3])
    def test_drafts_that_earlier_steps_wrote(self, kernels, device, window):
        scene = Scene(8).sequence(21, 2).drafts([-1, -1, -1, 0, 2, -1])
        check(kernels, device, scene.sequence(17).drafts([-1, -1, 0]), Shape(window=window))

    def test_a_draft_in_a_shared_prefix(self, kernels, device):
        check(kernels, device, Scene(8).forks(2, [3] * 17).drafts([-1, -1]).forks(1, [2] * 16))

    @pytest.mark.parametrize("window", [None, 3])
    @pytest.mark.parametrize("poisoned", [4, 5, 6, 8])
    def test_a_nan_reaches_only_the_tokens_that_see_it(self, kernels, device, poisoned, window):
        scene, shape = Scene(8).sequence(20, 9).drafts([-1, -1, 0, 2]), Shape(window=window)
        layer = scene.layer(shape, torch.float32, device)
        layer.k[poisoned] = layer.v[poisoned] = torch.nan
        step = kernels([layer.pages]).plan(scene.rows(shape))
        step.write(0, layer.k, layer.v)
        out, sees = (
            step.attend(0, layer.q, 0.25, None),
            layer.rows[0].visible(shape)[:, 11 + poisoned],
        )
        assert out.cpu()[sees].isnan().all()
        layer.assert_attention(out, 0.25, tokens=~sees)


class TestChunks:
    @pytest.mark.parametrize("chunk", [1, 2, 8, 13, 25, 2**31 - 1])
    def test_every_kind_of_row(self, kernels, device, chunk):
        shape = Shape(window=chunk, is_chunked=True)
        check(kernels, device, everything().beams(3, [1, 5, 2, 4]), shape)
        check(kernels, device, forest(), shape, sinks=TestLearnedSinks.SINKS)

    @pytest.mark.parametrize("chunk", [5, 64, 150])
    def test_prefills_across_chunks(self, kernels, device, chunk):
        scene = Scene().sequence(151, 151).sequence(330, 70).sequence(300, 3).sequence(301)
        check(kernels, device, scene, Shape(6, 2, 64, 64, chunk, is_chunked=True), torch.bfloat16)

    def test_trees_whose_deeper_drafts_lie_in_the_next_chunk(self, kernels, device):
        scene = Scene().sequence(403, 7).drafts([-1, 0, 1, 2, -1, 1])
        scene.sequence(262, 65).drafts([draft // 3 - 1 for draft in range(64)])
        check(kernels, device, scene, Shape(2, 1, window=200, is_chunked=True))

    @pytest.mark.parametrize("own_lengths", [[1, 8] * 8, [1, 9] * 8, [9, 30] * 8], ids=str)
    def test_a_shared_prefix_near_the_end_of_a_chunk(self, kernels, device, own_lengths):
        for chunk in 40, 80:
            shape = Shape(window=chunk, is_chunked=True)
            check(kernels, device, Scene(8).forks(9, own_lengths), shape)


class TestLearnedSinks:
    SINKS = (1.5, -torch.inf, 6.0, -2.0)

    @pytest.mark.parametrize("softcap", [None, 2.0])
    def test_they_are_neither_scaled_nor_capped(self, kernels, device, softcap):
        check(kernels, device, everything(), softcap=softcap, sinks=self.SINKS)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_half_precision(self, kernels, device, dtype):
        check(kernels, device, everything(), Shape(6, 2, 64, 64), dtype, sinks=range(6))

    def test_they_count_once_however_the_work_is_split(self, kernels, device):
        scene = Scene().sequence(1300).beams(19, [5, 5]).sequence(170, 75)
        check(kernels, device, scene, Shape(2, 1), sinks=(7.0, 5.0))

    def test_past_the_range_of_exp(self, kernels, device):
        check(kernels, device, everything(), sinks=(200.0, -200.0, 3e38, -3e38))

    def test_under_a_window(self, kernels, device):
        check(kernels, device, everything(), Shape(window=6, sink_tokens=2), sinks=self.SINKS)


class TestLatents:
    @pytest.mark.parametrize(
        ("heads", "key_dim", "value_dim", "dtype"),
        [
            (16, 576, 512, torch.bfloat16),
            (2, 1024, 1024, torch.float32),
            (3, 301, 37, torch.float16),
            (4, 11, 7, torch.float32),
        ],
        ids=str,
    )
    def test_every_kind_of_row(self, kernels, device, heads, key_dim, value_dim, dtype):
        shape = Shape(heads, 1, key_dim, value_dim, is_latent=True)
        check(kernels, device, everything(), shape, dtype)

    def test_many_heads(self, kernels, device):
        scene = Scene(8).sequence(21).sequence(9, 2)
        check(kernels, device, scene, Shape(128, 1, 576, 512, is_latent=True), torch.bfloat16)

    def test_long_rows(self, kernels, device):
        scene = Scene(8).sequence(1300).sequence(170, 75)
        check(kernels, device, scene, Shape(4, 1, 11, 7, is_latent=True))


class TestFp8:
    @every_dtype
    def test_every_kind_of_row(self, kernels, device, dtype):
        check(kernels, device, everything(), Shape(6, 2, 64, 64, scales=(0.03, 1.7)), dtype)

    def test_odd_sizes_and_saturated_values(self, kernels, device):
        shape = Shape(2, 1, 37, 33, scales=(0.004, 0.003), gap=3)
        check(kernels, device, everything(), shape, softcap=2.0)

    @pytest.mark.parametrize("queries", [1, 30])
    def test_every_code_is_read_exactly(self, kernels, device, queries):
        """Under a window of one token, the result is that token's value."""
        shape = Shape(6, 2, 64, 64, window=1, scales=(1.0, 0.5))
        scene = Scene(8).sequence(40, queries).sequence(40, queries)
        layer = scene.layer(shape, torch.float32, device)
        codes = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0.0)
        values = (0.5 * codes).view(2, 2, 64).repeat(queries, 1, 1)
        step = kernels([layer.pages], torch.float32).plan(scene.rows(shape))
        step.write(0, layer.k, values.to(device))
        out = step.attend(0, layer.q, 0.0, None).cpu()
        torch.testing.assert_close(out, values.repeat_interleave(3, dim=1), atol=0, rtol=1e-6)

    @pytest.mark.parametrize("queries", [1, 30])
    @pytest.mark.parametrize("name", ["k", "v"])
    def test_a_nan_that_is_seen_reaches_the_result(self, kernels, device, name, queries):
        scene = Scene(8).sequence(40, queries)
        layer = scene.layer(Shape(6, 2, 64, 64, scales=(1.0, 1.0)), torch.float32, device)
        getattr(layer, name)[0, 1, 5] = torch.nan
        step = kernels([layer.pages], torch.float32).plan(scene.rows())
        step.write(0, layer.k, layer.v)
        out = step.attend(0, layer.q, 0.125, None)
        assert out[:, 3:, 5].isnan().all()
        assert not out[:, :3].isnan().any()

    @pytest.mark.parametrize("restride", [dims_first, misaligned_slice])
    def test_any_strides_and_alignment(self, kernels, device, restride):
        scene = everything()
        layer = scene.layer(Shape(6, 2, 64, 64, scales=(0.03, 1.7)), torch.bfloat16, device)
        step = kernels([layer.pages], torch.bfloat16).plan(scene.rows())
        step.write(0, restride(layer.k), restride(layer.v))
        layer.assert_attention(step.attend(0, restride(layer.q), 0.125, None), 0.125)

    def test_with_a_latent_a_window_and_sinks(self, kernels, device):
        shape = Shape(4, 1, 72, 40, 9, 2, is_latent=True, scales=(0.02, 5.0), gap=16)
        check(kernels, device, everything(), shape, torch.bfloat16, sinks=TestLearnedSinks.SINKS)
