"""What only the CPU back end has: instruction sets, threads, and a binding that checks indices."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from kvgrove._native import cpu_isas
from kvgrove.errors import InvalidArgumentError
from kvgrove.kernels.backend import DTYPES, FP8
from kvgrove.kernels.cpu import CpuKernels, CpuMover
from tests.kernels.planes import joined, random_bytes, random_planes
from tests.kernels.scenes import Scene, Shape, by_slot, check, nan_pages

CPU = torch.device("cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def random_scene(random):
    scene = Scene(2 ** int(random.integers(11)), seed=int(random.integers(1000)))
    for _ in range(2):
        length = int(random.integers(2, 300))
        scene.sequence(length, int(random.integers(1, min(length, 80)))).sequence(length)
    drafts = int(random.integers(1, 65))
    scene.sequence(length + drafts, drafts + int(random.integers(3)))
    scene.drafts(random.integers(-1, np.arange(drafts)).tolist())
    shared_blocks = 1 + int(random.integers(200)) // scene.tokens_per_block
    scene.beams(shared_blocks, random.integers(1, 9, size=random.integers(1, 24)).tolist())
    return scene.forks(shared_blocks, random.integers(1, 40, size=3).tolist())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("isa", cpu_isas())
def test_random_steps_on_every_instruction_set(isa, dtype, set_threads):
    set_threads(1)
    random = np.random.default_rng(DTYPES.index(dtype))
    for softcap in (None, 3.0) * 3:
        kv_heads, group = random.integers(1, (3, 6)).tolist()
        shape = Shape(kv_heads * group, kv_heads, *random.integers(1, 513, size=2).tolist())
        check(partial(CpuKernels, isa=isa), CPU, random_scene(random), shape, dtype, None, softcap)


def random_shape(random, is_latent, is_fp8):
    kv_heads, group = random.integers(1, (3, 6)).tolist()
    dims = random.integers(1, 257, size=2).tolist()
    if is_latent:
        kv_heads, dims = 1, sorted(random.integers(1, 1025, size=2).tolist(), reverse=True)
    window, sink_tokens = (2 ** random.uniform(0, 8, size=2)).astype(int).tolist()
    scales = tuple(2 ** random.uniform(-8, 2, size=2)) if is_fp8 else None
    gap = int(random.integers(5))
    return Shape(kv_heads * group, kv_heads, *dims, window, sink_tokens - 1, is_latent, scales, gap)


@pytest.mark.parametrize("is_fp8", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize("is_latent", [False, True], ids=["heads", "latent"])
@pytest.mark.parametrize("isa", cpu_isas())
def test_random_windows_on_every_instruction_set(isa, is_latent, is_fp8):
    random = np.random.default_rng([is_latent, is_fp8])
    for dtype in DTYPES:
        shape = random_shape(random, is_latent, is_fp8)
        sinks = random.normal(2, 2, size=shape.query_heads)
        check(partial(CpuKernels, isa=isa), CPU, random_scene(random), shape, dtype, sinks=sinks)


@pytest.mark.parametrize("threads", [2, 64])
@pytest.mark.parametrize("sink_tokens", [0, 5, 300])
def test_windows_and_sinks_in_several_parts(threads, sink_tokens, set_threads):
    scene = Scene().sequence(3000).sequence(1500, 4).sequence(900, 50).beams(60, [9, 9])
    scene.sequence(2000, 6).drafts([-1, 0, -1, 1, 2])
    shape, sinks = Shape(4, 2, 64, 64, 515, sink_tokens), torch.tensor([8.0, 6.0, 0.0, -torch.inf])
    layer = scene.layer(shape, torch.float32, CPU)
    step = CpuKernels([layer.pages]).plan(scene.rows(shape))
    step.write(0, layer.k, layer.v)
    set_threads(threads)
    out = step.attend(0, layer.q, 0.125, None, sinks)
    set_threads(1)
    layer.assert_attention(out, 0.125, None, sinks)


def test_indices_behind_the_window_are_not_even_read():
    scene, shape = Scene(4).beams(50, [3] * 30), Shape(window=6, sink_tokens=2)
    layer, rows = scene.layer(shape, torch.float32, CPU), scene.rows(shape)
    rows.block_table[:, 1:56] = rows.indirection.table[:, :24] = -1
    step = CpuKernels([layer.pages]).plan(rows)
    step.write(0, layer.k, layer.v)
    layer.assert_attention(step.attend(0, layer.q, 0.25, None), 0.25)


@pytest.mark.parametrize("isa", cpu_isas())
@pytest.mark.parametrize("queries", [1, 40])
def test_scores_that_keep_rising(isa, queries):
    scene = Scene().sequence(400, queries)
    layer = scene.layer(Shape(2, 1, 32, 32), torch.float16, CPU)
    history = torch.tensor(layer.rows[0].history)
    layer.q[..., 0] = 4.0
    layer.keys_by_slot[history, 0, 0] = torch.arange(-200.0, 200.0, dtype=torch.float16)
    layer.pages.views()[0][history // 16, history % 16] = layer.keys_by_slot[history]
    step = CpuKernels([layer.pages], isa=isa).plan(scene.rows())
    step.write(0, layer.keys_by_slot[history[-queries:]], layer.v)
    layer.assert_attention(step.attend(0, layer.q, 0.125, None), 0.125)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    "scene",
    [
        pytest.param(lambda: Scene().sequence(5000), id="long decode"),
        pytest.param(lambda: Scene().sequence(130), id="short decode"),
        pytest.param(lambda: Scene().sequence(1027, 4), id="drafts across a cut"),
        pytest.param(lambda: Scene().sequence(400, 150), id="prefill"),
        pytest.param(lambda: Scene().beams(20, [70, 70]), id="wide beams"),
    ],
)
def test_any_number_of_threads(scene, threads, set_threads):
    set_threads(1)
    scene = scene()
    layer = scene.layer(Shape(9, 3, 160, 96), torch.float32, CPU)
    step = CpuKernels([layer.pages]).plan(scene.rows())
    set_threads(threads)
    step.write(0, layer.k, layer.v)
    out = step.attend(0, layer.q, 0.1, None)
    set_threads(1)
    layer.assert_attention(out, 0.1)


def test_threads_share_a_step_and_get_the_same_bits():
    scene = Scene().sequence(2000).beams(8, [9, 9])
    layer = scene.layer(Shape(4, 2, 64, 64), torch.float32, CPU)
    step = CpuKernels([layer.pages]).plan(scene.rows())
    step.write(0, layer.k, layer.v)
    together, count = threading.Barrier(3), torch.get_num_threads()

    def attend(_):
        torch.set_num_threads(count)
        together.wait()
        return step.attend(0, layer.q, 0.125, None)

    with ThreadPoolExecutor(3) as executor:
        first, *others = executor.map(attend, range(9))
    layer.assert_attention(first, 0.125)
    assert all(torch.equal(first, out) for out in others)


def test_large_copies_on_two_threads(set_threads):
    set_threads(2)
    layers = [nan_pages(Shape(4, 4, 64, 64), 16, 16, torch.float32, CPU) for _ in range(3)]
    for pages in layers:
        pages.data[:4].normal_()
    kernels = CpuKernels(layers)
    CpuMover([pages.data.view(torch.uint8) for pages in layers]).copy_blocks(
        np.arange(4)[:, None] + [0, 4]
    )
    kernels.copy_slots(np.arange(128)[:, None] + [0, 128])
    for pages in layers:
        assert torch.equal(pages.data, pages.data[:4].repeat(4, 1))


def test_large_transfers_stream_at_every_alignment():
    widths = (1, 63, 64, 65, 127, 129, 12_288, 20_002)  # An odd row, so rows start anywhere.
    planes, rows = random_planes(widths, 150, CPU), random_bytes(150, sum(widths), CPU)
    mover, shuffled = CpuMover(planes), np.random.default_rng(0).permutation(150)[:140]
    pairs = np.column_stack([shuffled, np.sort(shuffled)])
    blocks, expected = joined(planes), rows.clone()
    mover.pack(pairs, rows)
    expected[pairs[:, 1]] = blocks[pairs[:, 0]]
    assert torch.equal(rows, expected)
    mover.unpack(pairs[:, ::-1], rows)
    blocks[pairs[:, 1]] = rows[pairs[:, 0]]
    assert torch.equal(joined(planes), blocks)


def test_a_step_keeps_its_pages_and_indices():
    scene = Scene().sequence(3000, 2)
    layer, rows = scene.layer(Shape(), torch.float32, CPU), scene.rows()
    step = CpuKernels([layer.pages]).plan(rows)
    with pytest.raises(RuntimeError, match="not resizable"):
        layer.pages.data.untyped_storage().resize_(0)
    layer.pages, rows.block_table[:], rows.slots[:] = None, 2**30, 2**40
    gc.collect()
    step.write(0, layer.k, layer.v)
    layer.assert_attention(step.attend(0, layer.q, 0.25, None), 0.25)


def test_a_step_without_rows():
    scene = Scene().sequence(1)
    layer, rows = scene.layer(Shape(), torch.bfloat16, CPU), scene.rows()
    rows = replace(
        rows, query_starts=rows.query_starts[:1], seq_lens=rows.seq_lens[:0], slots=rows.slots[:0]
    )
    step = CpuKernels([layer.pages]).plan(rows)
    step.write(0, layer.k[:0], layer.v[:0])
    assert step.attend(0, layer.q[:0], 1.0, None).shape == (0, 4, 16)


class TestBadTrees:
    """Row 0 has 70 tokens, and its 4 queries end in 3 drafts. Rows 1 and 2 are beams."""

    @pytest.fixture(autouse=True)
    def _rows(self):
        scene = Scene(4).sequence(70, 4).drafts([-1, -1, 0]).beams(2, [2, 2])
        self.rows = scene.rows()
        self.kernels = CpuKernels([scene.layer(Shape(), torch.float32, CPU).pages])

    @pytest.mark.parametrize(
        ("field", "where", "value", "message"),
        [
            ("starts", 0, -1, "tree start -1"),
            ("starts", 0, 71, "tree start 71"),
            ("starts", 0, 5, "65 drafts, more than 64"),
            ("masks", 0, 1, "token 0 is no draft"),
            ("masks", 2, 0b01, "must end at its own bit, 1"),
            ("masks", 3, 2**63 + 0b101, "must end at its own bit, 2"),
            ("positions", 1, 66, "from 67 to 67, not 66"),
            ("positions", 3, 70, "from 67 to 69, not 70"),
            ("positions", 3, -1, "not -1"),
        ],
    )
    def test_indices(self, field, where, value, message):
        getattr(self.rows.trees, field)[where] = value
        with pytest.raises(InvalidArgumentError, match=message):
            self.kernels.plan(self.rows)

    @pytest.mark.parametrize("field", ["starts", "masks", "positions"])
    def test_lengths(self, field):
        trees = replace(self.rows.trees, **{field: getattr(self.rows.trees, field)[1:]})
        with pytest.raises(InvalidArgumentError, match=f"[25] tree {field}"):
            self.kernels.plan(replace(self.rows, trees=trees))

    def test_a_beam_with_drafts(self):
        self.rows.trees.starts[1], self.rows.trees.masks[4] = 9, 1
        with pytest.raises(InvalidArgumentError, match="row 1 has drafts"):
            self.kernels.plan(self.rows)


class TestBadInput:
    """Row 0 is a prefill of 3 tokens in 6. Rows 1 to 3 are beams of 10 tokens, 8 of them shared."""

    @pytest.fixture(autouse=True)
    def _step(self):
        scene = Scene(4).sequence(6, 3).beams(2, [4, 3])
        self.layer, self.rows = scene.layer(Shape(), torch.float32, CPU), scene.rows()
        self.kernels = CpuKernels([self.layer.pages])
        self.step = self.kernels.plan(self.rows)
        before = by_slot(self.layer.pages)
        yield
        torch.testing.assert_close(
            by_slot(self.layer.pages), before, atol=0, rtol=0, equal_nan=True
        )

    @pytest.mark.parametrize(
        ("field", "where", "value", "message"),
        [
            ("query_starts", 0, 1, "query starts must rise"),
            ("query_starts", 2, 3, "query starts must rise"),
            ("query_starts", 4, 7, "query starts must rise"),
            ("seq_lens", 0, 2, "row 0 has 3 queries but length 2"),
            ("seq_lens", 0, -1, "length -1"),
            ("seq_lens", 0, 2**31 - 1, "entries of the block table"),
            ("seq_lens", 1, 11, "entries of the indirection table"),
            ("block_table", (0, 1), -1, "block -1 is out of range"),
            ("block_table", (0, 1), 9, "block 9 is out of range: there are 9"),
            ("block_table", (slice(1, None), 2), 9, "block 9 is out of range"),
            ("block_table", (2, 1), 0, "rows 1 and 2 differ"),
            ("slots", 5, 36, "slot 36 is out of range"),
            ("slots", 0, -1, "slot -1 is out of range"),
            ("shared_prefixes", (0, 0), -1, "2 or more of the 4 rows"),
            ("shared_prefixes", (0, 1), 4, "2 or more of the 4 rows"),
            ("shared_prefixes", (0, 2), 6, "whole blocks"),
            ("shared_prefixes", (0, 2), 12, "must lie before"),
            ("shared_prefixes", 0, (0, 2, 4), "the one query"),
            ("table", (1, 0), 5, "block table row 5 is out of range"),
            ("table", (1, 0), -1, "block table row -1 is out of range"),
            ("starts", 1, -1, "indirection start -1"),
            ("starts", 1, 11, "indirection start 11"),
        ],
    )
    def test_indices(self, field, where, value, message):
        owner = self.rows if hasattr(self.rows, field) else self.rows.indirection
        getattr(owner, field)[where] = value
        with pytest.raises(InvalidArgumentError, match=message):
            self.kernels.plan(self.rows)

    @pytest.mark.parametrize(
        ("field", "change", "message"),
        [
            ("query_starts", lambda x: x[:0], "4 rows have 0 query starts"),
            ("block_table", lambda x: x[:0], "entries of the block table"),
            ("block_table", np.asfortranarray, "block_table must be contiguous"),
            ("shared_prefixes", lambda x: x[:, :2], r"must be \[n, 3\]"),
            ("shared_prefixes", lambda x: x.repeat(2, axis=0), "in two shared prefixes"),
            ("indirection", lambda x: replace(x, starts=x.starts[1:]), "3 indirection starts"),
        ],
    )
    def test_array_shapes(self, field, change, message):
        with pytest.raises(InvalidArgumentError, match=message):
            self.kernels.plan(replace(self.rows, **{field: change(getattr(self.rows, field))}))

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda x: x[1:], "has shape"),
            (lambda x: x[..., 1:], "has shape"),
            (lambda x: x[:, 1:], "has shape|3 query heads do not divide"),
            (lambda x: x[:, :0], "has shape|0 query heads"),
            (lambda x: x[:, :1].expand(-1, 2**40, -1), "has shape|query heads are more than"),
            (lambda x: x[None], "must be .tokens, heads, dim."),
            (torch.Tensor.half, "has dtype Float16"),
            (torch.Tensor.double, "must be float32"),
        ],
    )
    def test_tensors(self, change, message):
        with pytest.raises(InvalidArgumentError, match=message):
            self.step.write(0, self.layer.k, change(self.layer.v))
        with pytest.raises(InvalidArgumentError, match=message):
            self.step.attend(0, change(self.layer.q), 1.0, None)

    @pytest.mark.parametrize(
        ("layer", "scale", "softcap", "message"),
        [
            (1, 1.0, None, "layer 1 is out of range"),
            (-1, 1.0, None, "layer -1 is out of range"),
            (0, float("nan"), None, "scale must be finite"),
            (0, 1.0, 0.0, "softcap must be positive"),
        ],
    )
    def test_scalars(self, layer, scale, softcap, message):
        with pytest.raises(InvalidArgumentError, match=message):
            self.step.attend(layer, self.layer.q, scale, softcap)

    @pytest.mark.parametrize("pair", [(1, 36), (-1, 1)])
    def test_a_bad_pair_copies_nothing(self, pair):
        with pytest.raises(InvalidArgumentError, match="out of range"):
            self.kernels.copy_slots(np.array([(4, 0), pair]))
        with pytest.raises(InvalidArgumentError, match="out of range"):
            self.kernels.move_slots(np.array([(4, 0), pair]), np.array([0, 1, 2]))

    @pytest.mark.parametrize("starts", [[], [0], [1, 2], [0, 3], [0, 3, 2]], ids=str)
    def test_bad_runs_move_nothing(self, starts):
        with pytest.raises(InvalidArgumentError, match="run starts must go from 0 to"):
            self.kernels.move_slots(np.array([(4, 0), (5, 1)]), np.array(starts, np.int64))

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"num_heads": 3}, "do not fill"),
            ({"num_heads": 2**62}, "do not fill"),
            ({"key_dim": 513}, "dims from 1 to 512"),
            ({"tokens_per_block": 3}, "power of two"),
            ({"data": torch.zeros(9, 512)[:, ::2]}, "contiguous"),
            ({"data": torch.zeros(256).expand(9, 256)}, "overlap"),
            ({"data": torch.zeros(9, 256).to(FP8)}, "cannot serve Q, K and V of torch.float8"),
            ({"window": 0}, "window must be at least 1, not 0"),
            ({"window": 4, "sink_tokens": -1}, "sink_tokens must be at least 0, not -1"),
            ({"is_latent": True}, "a latent needs one head"),
            ({"is_latent": True, "num_heads": 1, "value_dim": 17}, "value_dim <= key_dim"),
            ({"is_latent": True, "num_heads": 1, "key_dim": 1025}, "key_dim <= 1024"),
            ({"data": torch.zeros(9, 256, dtype=torch.int32)}, "do not take torch.int32"),
            ({"data": torch.zeros(9, 256, device="meta")}, "on the CPU"),
        ],
    )
    def test_pages(self, changes, message):
        with pytest.raises(InvalidArgumentError, match=message):
            CpuKernels([replace(self.layer.pages, **changes)])

    def test_layers_and_dtypes_that_disagree(self):
        pages = self.layer.pages
        with pytest.raises(InvalidArgumentError, match=r"must .* agree in .* window"):
            CpuKernels([pages, replace(pages, window=4)])
        with pytest.raises(InvalidArgumentError, match="float32 cannot serve"):
            CpuKernels([pages], torch.float16)

    @pytest.mark.parametrize("scale", [0.0, -1.0, 1e-60, 1e60, float("nan")])
    def test_fp8_scales(self, scale):
        pages = nan_pages(Shape(scales=(1.0, scale)), 2, 4, torch.float32, CPU)
        with pytest.raises(InvalidArgumentError, match="scales must be positive and finite"):
            CpuKernels([pages], torch.float32)

    def test_values_only_where_they_are_stored(self):
        latent = nan_pages(Shape(2, 1, is_latent=True), 9, 4, torch.float32, CPU)
        k = self.layer.k
        with pytest.raises(InvalidArgumentError, match="a latent takes no v"):
            CpuKernels([latent]).plan(self.rows).write(0, k[:, :1], k[:, :1])
        with pytest.raises(InvalidArgumentError, match="any other layer needs one"):
            self.step.write(0, k, None)

    @pytest.mark.parametrize(
        ("sinks", "message"),
        [
            (torch.zeros(3), "4 query heads have 3 sinks"),
            (torch.zeros(0), "float32 vector"),
            (torch.zeros(1, 4), "float32 vector"),
            (torch.zeros(4).half(), "float32 vector"),
        ],
    )
    def test_sinks(self, sinks, message):
        with pytest.raises(InvalidArgumentError, match=message):
            self.step.attend(0, self.layer.q, 1.0, None, sinks)

    def test_an_instruction_set_that_is_not_there(self):
        with pytest.raises(InvalidArgumentError, match="portable"):
            CpuKernels([self.layer.pages], isa="mmx")
