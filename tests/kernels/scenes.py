"""Pages and rows made without a cache, and dense attention in fp64 to compare a back end with.

A `Scene` notes each row's history as a plain list of slots. The oracle reads only these lists,
never a block table. Every slot that no query sees holds NaN, as do the gaps between blocks.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from kvgrove.kernels.backend import FP8, Indirection, Pages, Rows, Trees

# Inputs are exact in every dtype, so this covers rounding the weights and the result.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@dataclass(frozen=True)
class Shape:
    query_heads: int = 4
    kv_heads: int = 2
    key_dim: int = 16
    value_dim: int = 16
    window: int | None = None
    sink_tokens: int = 0
    is_latent: bool = False
    scales: tuple[float, float] | None = None  # If set, the pages are FP8.
    gap: int = 0  # Elements between one block and the next.
    is_chunked: bool = False


def nan_pages(shape, num_blocks, tokens_per_block, dtype, device):
    """One layer's pages, full of NaN. They start on a 16-byte border, and no wider one."""
    dims = shape.key_dim + (0 if shape.is_latent else shape.value_dim)
    width, dtype = shape.kv_heads * tokens_per_block * dims, FP8 if shape.scales else dtype
    stride = width + shape.gap
    memory = torch.full((num_blocks * stride + 32,), torch.nan).to(dtype).to(device)
    skip = (16 - memory.data_ptr()) % 32 // dtype.itemsize
    return Pages(
        memory.as_strided((num_blocks, width), (stride, 1), skip),
        shape.kv_heads,
        tokens_per_block,
        shape.key_dim,
        shape.value_dim,
        window=shape.window,
        sink_tokens=shape.sink_tokens,
        is_chunked=shape.is_chunked,
        is_latent=shape.is_latent,
        scales=shape.scales or (1.0, 1.0),
    )


def stored_views(pages):
    """K and V, or only K of a latent."""
    return pages.views()[: 1 if pages.is_latent else 2]


def by_slot(pages):
    """Copies of the stored views in fp32 on the CPU, each `[slots, heads, dim]`."""
    return tuple(view.cpu().float().flatten(0, 1).clone() for view in stored_views(pages))


def as_stored(x, pages, scale):
    """What the pages hold of `x`, on the CPU."""
    x = x.cpu()
    return (x.float() / scale).clamp(-448, 448).to(FP8) if pages.data.dtype == FP8 else x


def visibility(queries, length, window, sink_tokens, is_chunked=False):
    """`[queries, length]`: which positions each of a row's last ones sees."""
    seen, seeing = torch.arange(length), torch.arange(length - queries, length)[:, None]
    if is_chunked:
        return (seen <= seeing) & (seen // window == seeing // window)
    return (seen <= seeing) & ((seen > seeing - (window or length)) | (seen < sink_tokens))


def dense_attention(q, k, v, visible, scale, softcap, sinks):
    """Attention in fp64 of one row. A sink is one more score, whose value is zero."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, dim=1) for x in (k, v))
    scores = scale * torch.einsum("qhd,khd->hqk", q.double(), k)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.cpu().double()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


@dataclass
class _Row:
    blocks: list[int]
    history: list[int]
    queries: int
    lineage: list[int]
    paths: list[list[int]] = field(default_factory=list)  # Each draft's ancestors, and itself.

    @property
    def tree_start(self):
        return len(self.history) - len(self.paths)

    def visible(self, shape):
        start, window = self.tree_start, (shape.window, shape.sink_tokens, shape.is_chunked)
        visible = visibility(self.queries, len(self.history), *window)
        for sight, path in zip(visible.unbind()[::-1], self.paths[::-1], strict=False):
            sight[:start] = visibility(1, start + len(path), *window)[0, :start]
            sight[start:] = torch.tensor([j in path for j in range(len(self.paths))])
        return visible

    def tree_entries(self):
        """The mask and the position of each query."""
        plain = [(0, place) for place in range(self.tree_start)]
        drafts = [(sum(1 << j for j in p), self.tree_start + len(p) - 1) for p in self.paths]
        return (plain + drafts)[-self.queries :]


class Scene:
    """The rows of one step, added one request at a time, on shuffled blocks."""

    def __init__(self, tokens_per_block=16, seed=0):
        self.tokens_per_block = tokens_per_block
        self.num_blocks = 1
        self._random = np.random.default_rng(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._rows = []
        self._dropped = []
        self._shared = []

    def sequence(self, length, queries=1):
        """Add a row of `length` tokens, of which the last `queries` are the step's."""
        blocks = self._take(length)
        self._rows.append(_Row(blocks, self._slots(blocks)[:length], queries, []))
        return self

    def drafts(self, parents):
        """Make drafts of the last row's last tokens. A parent of -1 is the token before them."""
        paths = self._rows[-1].paths
        for draft, parent in enumerate(parents):
            paths.append([*(paths[parent] if parent >= 0 else []), draft])
        return self

    def forks(self, shared_blocks, own_lengths):
        """Add decoding rows that begin with the same blocks, and say so in `shared_prefixes`."""
        common = shared_blocks * self.tokens_per_block
        prompt = self._take(common)
        self._shared.append((len(self._rows), len(own_lengths), common))
        for own in own_lengths:
            blocks = prompt + self._take(own)
            self._rows.append(_Row(blocks, self._slots(blocks)[: common + own], 1, []))
        return self

    def beams(self, shared_blocks, widths):
        """Add the beams of a search that had these widths, one per token, with random parents."""
        common = shared_blocks * self.tokens_per_block
        prompt = self._take(common)
        tables = [prompt + self._take(len(widths)) for _ in range(max(widths))]
        slots = [self._slots(blocks) for blocks in tables]
        lineages = [[]]
        for width in widths:
            parents = self._random.integers(len(lineages), size=width)
            lineages = [[*lineages[parent], beam] for beam, parent in enumerate(parents)]

        first, width = len(self._rows), widths[-1]
        # Dropped beams count from the end of the block table, whose height is not known yet.
        table_rows = [*range(first, first + width)]
        for blocks in tables[width:]:
            self._dropped.insert(0, blocks)
            table_rows.append(-len(self._dropped))
        for blocks, lineage in zip(tables, lineages, strict=False):
            own = [slots[beam][common + i] for i, beam in enumerate(lineage)]
            through = [table_rows[beam] for beam in lineage]
            self._rows.append(_Row(blocks, self._slots(prompt) + own, 1, through))
        if width > 1 and common:
            self._shared.append((first, width, common))
        return self

    def rows(self, shape=None):
        """The step. Blocks that a row does not see under the window of `shape` are reserved."""
        tables = [self._table(row, shape or Shape()) for row in self._rows] + self._dropped
        indirection = None
        if any(row.lineage for row in self._rows):
            indirection = Indirection(
                _padded([[i % len(tables) for i in row.lineage] for row in self._rows]),
                np.array([len(row.history) - len(row.lineage) for row in self._rows], np.int32),
            )
        trees = None
        if any(row.paths for row in self._rows):
            masks, positions = zip(*(e for r in self._rows for e in r.tree_entries()), strict=True)
            starts = np.array([row.tree_start for row in self._rows], np.int32)
            trees = Trees(starts, np.array(masks, np.uint64), np.array(positions, np.int32))
        return Rows(
            query_starts=np.cumsum([0] + [row.queries for row in self._rows], dtype=np.int32),
            seq_lens=np.array([len(row.history) for row in self._rows], np.int32),
            block_table=_padded(tables),
            slots=np.array(
                [s for row in self._rows for s in row.history[-row.queries :]], np.int64
            ),
            shared_prefixes=np.array(self._shared, np.int32).reshape(-1, 3),
            indirection=indirection,
            trees=trees,
        )

    def layer(self, shape, dtype, device):
        """Draw one layer's numbers, and store the K and V of the tokens before the step."""
        pages = nan_pages(shape, self.num_blocks, self.tokens_per_block, dtype, device)
        slots = torch.from_numpy(self.rows().slots)
        past = {
            row.history[position]
            for row in self._rows
            for position in row.visible(shape).any(0)[: -row.queries].nonzero().flatten().tolist()
        }
        past = torch.tensor(sorted(past), dtype=torch.int64)
        where = (past // self.tokens_per_block, past % self.tokens_per_block)
        new, dense = [], []
        for view, scale in zip(stored_views(pages), pages.scales, strict=False):
            drawn = self._normal((view.shape[0] * view.shape[1], *view.shape[2:]), dtype)
            stored = as_stored(drawn, pages, scale)
            view[where] = stored[past].to(device)
            new.append(drawn[slots].to(device))
            dense.append(stored.double() * scale if shape.scales else stored)
        if shape.is_latent:
            new.append(None)
            dense.append(dense[0][..., : shape.value_dim])
        q = self._normal((len(slots), shape.query_heads, shape.key_dim), dtype)
        return Layer(shape, pages, q.to(device), *new, *dense, self._rows)

    def _table(self, row, shape):
        seen = set(
            (row.visible(shape).any(0).nonzero().flatten() // self.tokens_per_block).tolist()
        )
        return [block if i in seen else 0 for i, block in enumerate(row.blocks)]

    def _normal(self, size, dtype):
        return torch.randn(size, generator=self._generator).to(dtype)

    def _take(self, tokens):
        count = -(-tokens // self.tokens_per_block)
        self.num_blocks += count
        return (self._random.permutation(count) + self.num_blocks - count).tolist()

    def _slots(self, blocks):
        size = self.tokens_per_block
        return [block * size + offset for block in blocks for offset in range(size)]


@dataclass
class Layer:
    """One layer of a scene: its pages before the step, the step's tensors, and the truth."""

    shape: Shape
    pages: Pages
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    keys_by_slot: torch.Tensor
    values_by_slot: torch.Tensor
    rows: list[_Row]

    def assert_attention(self, out, scale, softcap=None, sinks=None, tokens=slice(None)):
        queries = self.q.cpu().split([row.queries for row in self.rows])
        expected = [
            dense_attention(
                q,
                self.keys_by_slot[row.history],
                self.values_by_slot[row.history],
                row.visible(self.shape),
                scale,
                softcap,
                sinks,
            )
            for q, row in zip(queries, self.rows, strict=True)
        ]
        assert (out.dtype, out.device) == (self.q.dtype, self.q.device)
        tolerance = TOLERANCES[out.dtype]
        torch.testing.assert_close(
            out.cpu().double()[tokens], torch.cat(expected)[tokens], atol=tolerance, rtol=tolerance
        )


def check(
    kernels, device, scene, shape=None, dtype=torch.float32, scale=None, softcap=None, sinks=None
):
    """Write and attend one layer of `scene`, and compare with dense attention."""
    shape = shape or Shape()
    scale = shape.key_dim**-0.5 if scale is None else scale
    layer = scene.layer(shape, dtype, device)
    sinks = None if sinks is None else torch.tensor(sinks, dtype=torch.float32, device=device)
    step = kernels([layer.pages], dtype).plan(scene.rows(shape))
    step.write(0, layer.k, layer.v)
    layer.assert_attention(step.attend(0, layer.q, scale, softcap, sinks), scale, softcap, sinks)


def _padded(lists):
    table = np.zeros((len(lists), max(map(len, lists))), np.int32)
    for row, entries in zip(table, lists, strict=True):
        row[: len(entries)] = entries
    return table
