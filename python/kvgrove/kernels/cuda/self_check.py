"""Quick checks of newly loaded kernels against plain torch on the CPU.

They run on small pools of their own, and leave torch's random numbers alone.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.errors import DeviceError
from kvgrove.kernels.backend import FP8, Indirection, Mover, Pages, RmsNorm, Rows, Trees
from kvgrove.kernels.cuda.launch import PIECE_BYTES, Launcher
from kvgrove.kernels.cuda.programs import GATE_ELEMENTS, PLAIN, SILU_AND_MUL, TILE, Shape, Tiling
from kvgrove.kernels.cuda.tasks import MIN_SHARED_QUERIES, MIN_SPLIT_POSITIONS

Backend = Callable[[Sequence[Pages], torch.dtype], Launcher]

_KV_HEADS = 2
_SCALES = (0.25, 0.03)  # The first keeps ties exact, and the second makes the division round.
_PATHS = ([0], [1], [0, 2])  # Of a tree: each draft's ancestors, and itself.
_LONG_DECODE = 165  # Some warps on tensor cores take a second run, and one of them a short one.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def check_mover(backend: Callable[[Sequence[torch.Tensor]], Mover], device: torch.device) -> None:
    """Check each copy of blocks, on planes that take each width of load and several pieces."""
    widths, generator = [PIECE_BYTES + 16, 20, 7], torch.Generator().manual_seed(0)
    blocks, rows = torch.randint(
        256, (2, 4, sum(widths)), generator=generator, dtype=torch.uint8, device="cpu"
    )
    planes = [part.contiguous().to(device) for part in blocks.split(widths, dim=1)]
    mover, packed = backend(planes), rows.to(device, copy=True)
    mover.copy_blocks(np.array([[1, 3]], np.int64))
    mover.pack(np.array([[3, 0], [2, 1]], np.int64), packed)
    mover.unpack(np.array([[0, 2], [2, 0]], np.int64), packed)
    blocks[3] = blocks[1]
    rows[[0, 1]] = blocks[[3, 2]]
    blocks[[0, 2]] = rows[[2, 0]]
    _require_copies([*planes, packed], [*blocks.split(widths, dim=1), rows], device)


def check_slots(backend: Backend, device: torch.device) -> None:
    """Check `write` and copies of slots, on rows that take each width of load, and on a latent."""
    generator, dtype = torch.Generator().manual_seed(0), torch.float16
    pool = _normal(generator, dtype, 4, 144)  # The layers share its blocks, and leave gaps.
    actual = pool.to(device, copy=True)

    def layers(pool: torch.Tensor) -> list[Pages]:
        return [
            Pages(pool[:, :96], _KV_HEADS, 2, 8, 16),
            Pages(pool[:, 96:116], _KV_HEADS, 2, 2, 3),
            Pages(pool[:, 120:132], 1, 2, 6, 4, is_latent=True),
        ]

    kernels = backend(layers(actual), dtype)
    step = kernels.plan(_rows([[2]], counts=[1], tokens_per_block=2))
    for layer, pages in enumerate(layers(pool)):
        views = _stored_views(pages)
        new = [_normal(generator, dtype, 1, *view.shape[2:]) for view in views]
        step.write(layer, new[0].to(device), None if pages.is_latent else new[1].to(device))
        for view, x in zip(views, new, strict=True):
            view[1, 0] = view[2, 1] = x[0]
            view[0, 1], view[3, 0], view[0, 0] = view[3, 0].clone(), view[3, 1], x[0]
    kernels.copy_slots(np.array([[2, 5]], np.int64))
    kernels.move_slots(np.array([[6, 1], [7, 6], [5, 0]], np.int64), np.array([0, 2, 3], np.int64))
    _require_copies([actual], [pool], device)


def check_quantizer(backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    """Check `write` into FP8, on each of its numbers, each tie, and what lies out of range."""
    exact = torch.arange(127, dtype=torch.uint8, device="cpu").view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = exact.new_tensor([465, 1e4, torch.inf, torch.nan, 1e-4])
    sizes = torch.cat([exact, ties, ties * 1.01, ties * 0.99, beyond])
    numbers = torch.cat([sizes, -sizes]).view(-1, _KV_HEADS, 5)
    k, v = ((numbers * scale).to(dtype) for scale in _SCALES)

    def layer(pool: torch.Tensor) -> Pages:
        return Pages(pool[:, :-3].view(FP8), _KV_HEADS, 1, 5, 5, scales=_SCALES)

    pool = torch.zeros(len(k), _KV_HEADS * 10 + 3, dtype=torch.uint8, device="cpu")
    actual, rows = pool.to(device, copy=True), _rows([[*range(len(k))]], [len(k)], 1)
    backend([layer(actual)], dtype).plan(rows).write(0, k.to(device), v.to(device))
    for view, x, scale in zip(layer(pool).views(), (k, v), _SCALES, strict=True):
        view[:, 0] = (x.float() / scale).clamp(-448, 448).to(FP8)
    # Arithmetic need not keep the sign of a NaN.
    actual, pool = (x.masked_fill(x == 0xFF, 0x7F) for x in (actual, pool))
    _require_copies([actual], [pool], device)


def check_fused_layer(
    backend: Backend, device: torch.device, dtype: torch.dtype, is_fp8: bool
) -> None:
    """Check the rotation with and without norms, and the activation, on views of wider rows."""
    generator, tokens, dim = torch.Generator().manual_seed(0), 3, 72
    qkv = _normal(generator, dtype, tokens, 4 + 2 * _KV_HEADS, dim)
    angles = _normal(generator, torch.float32, tokens, dim // 2).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    weights, epsilons = _normal(generator, dtype, 2, dim), (0.1, 0.7)
    blank = _nan_pages(Shape(dtype, dim, dim, 4, 2, is_fp8=is_fp8), 2)

    def rotated(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    for has_norms in False, True:
        pages = dataclasses.replace(blank, data=blank.data.to(device, copy=True))
        step = backend([pages], dtype).plan(_rows([[4, 5, 6]], [tokens], 4))
        q, k, v = qkv.to(device).split([4, _KV_HEADS, _KV_HEADS], dim=1)
        query_norm, key_norm = map(RmsNorm, weights.to(device), epsilons)
        norms = (query_norm, key_norm) if has_norms else None
        actual = step.rotate_and_write(0, q, k, v, (cos.to(device), sin.to(device)), norms)

        q, k, v = (x.cpu().double() for x in (q, k, v))
        if has_norms:
            q, k = (
                torch.nn.functional.rms_norm(x, [dim], weight.double(), epsilon)
                for x, weight, epsilon in zip((q, k), weights, epsilons, strict=True)
            )
        _require_close(actual, rotated(q), _TOLERANCES[dtype], "the rotation", device)
        stored = _read(dataclasses.replace(pages, data=pages.data.cpu()), [4, 5, 6])
        tolerance = torch.finfo(FP8).eps / 2 + 0.01 if is_fp8 else _TOLERANCES[dtype]
        for written, x in zip(stored, (rotated(k), v), strict=True):
            _require_close(written, x, tolerance, "a rotated write", device)

    both = _normal(generator, dtype, tokens, 2 * (SILU_AND_MUL.threads * GATE_ELEMENTS + 3))
    gate, up = both.double().chunk(2, dim=1)
    actual = step.silu_and_mul(*both.to(device).chunk(2, dim=1))
    _require_close(actual, gate * gate.sigmoid() * up, _TOLERANCES[dtype], "the activation", device)


def _require_copies(
    actual: list[torch.Tensor], expected: list[torch.Tensor], device: torch.device
) -> None:
    if not all(torch.equal(a.cpu(), e) for a, e in zip(actual, expected, strict=True)):
        raise DeviceError(f"the CUDA kernels failed their self-check on {device}: a copy is wrong")


def check_attention(backend: Backend, device: torch.device, shape: Shape, tiling: Tiling) -> None:
    """Check a step that takes every path: plain, with a softcap and sinks, and in any window."""
    # On tensor cores, a prefill must reach every register of every warp.
    prefill = 5 if tiling == PLAIN else max(5, -(-tiling.queries // shape.group))
    rows, histories = _every_path(shape.tokens_per_block, shape.group, prefill)
    generator, scale = torch.Generator().manual_seed(0), shape.key_dim**-0.5
    blank = _nan_pages(shape, int(rows.block_table.max()) + 1)
    q = _normal(
        generator, shape.dtype, len(rows.slots), blank.num_heads * shape.group, shape.key_dim
    )
    # Some sinks must weigh as much as a long context.
    logits = torch.linspace(5, -1, q.shape[1], dtype=torch.float32, device="cpu")
    cases = [(blank, None, None), (blank, 1.5, logits)]
    if shape.is_windowed:
        cases.append((dataclasses.replace(blank, window=2, sink_tokens=1), None, None))

    what = f"attention for {shape}"
    for layout, softcap, sinks in cases:
        masks = [
            _attention_mask(layout, len(history), count)
            for history, count in zip(histories, np.diff(rows.query_starts), strict=True)
        ]
        masks[-1] = _tree_attention_mask(layout, len(histories[-1]))
        seen = [np.array(h)[mask.any(0).numpy()] for h, mask in zip(histories, masks, strict=True)]
        pages = _filled(layout, np.unique(np.concatenate(seen)), generator)
        kernels = backend([_on_device(pages, shape, device)], shape.dtype)
        on_device = None if sinks is None else sinks.to(device)
        actual = kernels.plan(rows).attend(0, q.to(device), scale, softcap, on_device)

        queries = q.split([len(mask) for mask in masks])
        expected = torch.cat(
            [
                _dense_attention(row, *_read(pages, history), mask, scale, softcap, sinks)
                for row, history, mask in zip(queries, histories, masks, strict=True)
            ]
        )
        _require_close(actual, expected, _TOLERANCES[shape.dtype], what, device)

    # One long decode that is not split, among the idle tasks of a fixed plan.
    first_slot = shape.tokens_per_block
    history = [*range(first_slot, first_slot + _LONG_DECODE)]
    blank = _nan_pages(shape, history[-1] // shape.tokens_per_block + 1)
    pages, alone = _filled(blank, np.array(history), generator), _rows([history], [1], first_slot)
    kernels = backend([_on_device(pages, shape, device)], shape.dtype)
    kernels.multiprocessors = 0.1
    tables = {name: torch.from_numpy(x).to(device) for name, x in kernels.tables(alone).items()}
    actual = kernels.plan_fixed(alone, tables).attend(0, q[:1].to(device), scale, None)
    mask = _attention_mask(pages, len(history), 1)
    expected = _dense_attention(q[:1], *_read(pages, history), mask, scale, None, None)
    _require_close(actual, expected, _TOLERANCES[shape.dtype], what, device)


def check_determinism(backend: Backend, device: torch.device, shape: Shape, tiling: Tiling) -> None:
    """Check that tokens get the bits of a prefill in a later chunk, a decode, a beam and a tree."""
    # The prefill reaches every warp, and its last tokens lie on both sides of a tile's border.
    size, length, count = shape.tokens_per_block, 2 * TILE + 2, -(-tiling.queries // shape.group)
    count, span = max(5, count), (length // size + 1) * size
    text, tree = (np.arange(length + 1) + first for first in (size, size + span))
    # The beam's own blocks hold NaN, and it finds its history in those of the first row.
    tables = [text[:length], text[:length], text[: length - 2], text[:length] + 2 * span, tree]
    counts = [count, count - 1, 1, 1, 1 + len(_PATHS)]
    rows = _with_tree(_rows([table.tolist() for table in tables], counts, size))
    beam_starts = rows.seq_lens.copy()
    beam_starts[3] = 0
    beams = Indirection(np.zeros((len(tables), length), np.int32), beam_starts)
    rows = dataclasses.replace(rows, indirection=beams)
    # Each token of the step repeats one of the prefill. Only the second draft has other K and V.
    repeats = np.r_[:count, 1:count, -3, -1, -3, -2, -2, -1]
    is_repeat = np.arange(len(repeats)) != len(repeats) - 2

    generator = torch.Generator().manual_seed(0)
    pages = _filled(_nan_pages(shape, 1 + 3 * span // size), np.r_[text, tree], generator)
    for view in _stored_views(pages):
        view[np.divmod(np.delete(tree, -2), size)] = view[np.divmod(text[:length], size)]
    if shape.is_windowed:  # Each row's first window then begins at another place in a tile.
        pages = dataclasses.replace(pages, window=TILE // 3, sink_tokens=1)
    q = _normal(generator, shape.dtype, count, pages.num_heads * shape.group, shape.key_dim)
    step = backend([_on_device(pages, shape, device)], shape.dtype).plan(rows)
    actual = step.attend(0, q[repeats].to(device), shape.key_dim**-0.5, None).cpu()
    if not torch.equal(actual[is_repeat], actual[:count][repeats[is_repeat]]):
        raise DeviceError(
            f"the CUDA kernels failed their self-check on {device}: attention for {shape} "
            "gives a token different bits in different rows"
        )


def _require_close(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str, device: torch.device
) -> None:
    error = ((actual.cpu().double() - expected).abs() / (1 + expected.abs())).max().item()
    if not error <= tolerance:
        raise DeviceError(
            f"the CUDA kernels failed their self-check on {device}: {what} is off by {error:.3g}"
        )


def _nan_pages(shape: Shape, num_blocks: int) -> Pages:
    heads = 1 if shape.is_latent else _KV_HEADS
    dims = shape.key_dim if shape.is_latent else shape.key_dim + shape.value_dim
    size = (num_blocks, heads * shape.tokens_per_block * dims)
    data = torch.full(size, torch.nan, dtype=shape.dtype, device="cpu")
    return Pages(
        data.to(FP8) if shape.is_fp8 else data,
        heads,
        shape.tokens_per_block,
        shape.key_dim,
        shape.value_dim,
        window=1 << 20 if shape.is_windowed else None,  # Too wide to hide anything.
        is_latent=shape.is_latent,
        scales=_SCALES if shape.is_fp8 else (1.0, 1.0),
        is_deterministic=shape.is_deterministic,
    )


def _filled(blank: Pages, slots: NDArray[np.int64], generator: torch.Generator) -> Pages:
    """Return a copy with random K and V in these slots. The others keep their NaN."""
    pages = dataclasses.replace(blank, data=blank.data.clone())
    for view, scale in zip(_stored_views(pages), pages.scales, strict=False):
        numbers = _normal(generator, torch.float32, len(slots), *view.shape[2:]) / scale
        view[np.divmod(slots, pages.tokens_per_block)] = numbers.to(view.dtype)
    return pages


def _on_device(pages: Pages, shape: Shape, device: torch.device) -> Pages:
    """Return a copy with NaN between its blocks, which are aligned no better than the shape's."""
    num_blocks, width = pages.data.shape
    size = (num_blocks, width + -width % 16 + shape.block_alignment)
    pool = torch.full(size, torch.nan, dtype=shape.dtype, device="cpu").to(pages.data.dtype)
    pool[:, :width] = pages.data
    return dataclasses.replace(pages, data=pool.to(device)[:, :width])


def _read(pages: Pages, slots: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the K and V that these slots stand for, with 0 for NaN."""
    where = np.divmod(slots, pages.tokens_per_block)
    k, v = (view[where].double().nan_to_num() for view in pages.views())
    return k * pages.scales[0], v * pages.scales[0 if pages.is_latent else 1]


def _attention_mask(pages: Pages, length: int, num_queries: int) -> torch.Tensor:
    """Return `[queries, positions]`: the causal mask of a row's last tokens, under the window."""
    positions = torch.arange(length, device="cpu")
    age = positions[-num_queries:, None] - positions
    return (age >= 0) & ((age < (pages.window or length)) | (positions < pages.sink_tokens))


def _tree_attention_mask(pages: Pages, length: int) -> torch.Tensor:
    """Return the same for a row that ends in one plain token and the drafts of `_PATHS`."""
    start, mask = length - len(_PATHS), _attention_mask(pages, length, 1 + len(_PATHS))
    for row, path in zip(mask[1:], _PATHS, strict=True):
        row[:start], row[start:] = _attention_mask(pages, start + len(path), 1)[0, :start], False
        row[start:][path] = True
    return mask


def _with_tree(rows: Rows) -> Rows:
    """Return the step with the drafts of `_PATHS` at the end of its last row."""
    starts, num_tokens = rows.seq_lens.copy(), len(rows.slots)
    starts[-1] -= len(_PATHS)
    trees = Trees(starts, np.zeros(num_tokens, np.uint64), np.zeros(num_tokens, np.int32))
    trees.masks[-len(_PATHS) :] = [sum(1 << draft for draft in path) for path in _PATHS]
    trees.positions[-len(_PATHS) :] = [starts[-1] + len(path) - 1 for path in _PATHS]
    return dataclasses.replace(rows, trees=trees)


def _every_path(tokens_per_block: int, group: int, prefill: int) -> tuple[Rows, list[list[int]]]:
    """Return a step, and the slots that each of its rows should read."""
    free_blocks = itertools.count(1)

    def take(length: int) -> list[int]:
        blocks = [next(free_blocks) for _ in range(0, length, tokens_per_block)]
        slots = (b * tokens_per_block + i for b in blocks[::-1] for i in range(tokens_per_block))
        return list(itertools.islice(slots, length))

    # A prefill and a decode, each whole and split, and two beams that have swapped histories.
    long, prompt = take(MIN_SPLIT_POSITIONS + 3), take(tokens_per_block)
    first, second = take(2), take(2)
    tables = [take(prefill), long, take(3), long, prompt + first, prompt + second]
    histories = [*tables[:4], [*prompt, second[0], first[1]], [*prompt, first[0], second[1]]]
    # Further rows make the beams' prompt worth sharing.
    forks = [prompt + first] * max(0, -(-MIN_SHARED_QUERIES // group) - 2)
    tree = take(4 + len(_PATHS))
    tables, histories = [*tables, *forks, tree], [*histories, *forks, tree]
    counts = [prefill, 4, *[1] * (len(tables) - 3), 1 + len(_PATHS)]
    rows = _with_tree(_rows(tables, counts, tokens_per_block))
    beam_table, beam_starts = np.zeros((len(tables), 2), np.int32), rows.seq_lens.copy()
    beam_table[4:6], beam_starts[4:6] = [[5, 4], [4, 5]], len(prompt)
    return dataclasses.replace(
        rows,
        shared_prefixes=np.array([[4, 2 + len(forks), len(prompt)]], np.int32),
        indirection=Indirection(beam_table, beam_starts),
    ), histories


def _rows(slots: list[list[int]], counts: list[int], tokens_per_block: int) -> Rows:
    """Return rows that own these slots, of which the last `counts` are the step's."""
    blocks = [np.array(row[::tokens_per_block]) // tokens_per_block for row in slots]
    width = max(map(len, blocks))
    new_slots = [row[-count:] for row, count in zip(slots, counts, strict=True)]
    return Rows(
        query_starts=np.cumsum([0, *counts], dtype=np.int32),
        seq_lens=np.array([len(row) for row in slots], np.int32),
        block_table=np.array([np.pad(row, (0, width - len(row))) for row in blocks], np.int32),
        slots=np.concatenate(new_slots, dtype=np.int64),
        shared_prefixes=np.empty((0, 3), np.int32),
        indirection=None,
    )


def _dense_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    grouped = q.double().view(len(q), k.shape[1], -1, q.shape[2])
    scores = scale * torch.einsum("qhgd,khd->hgqk", grouped, k)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(~mask, -torch.inf).exp()
    totals = weights.sum(-1, keepdim=True)
    if sinks is not None:
        totals += sinks.exp().view(k.shape[1], -1, 1, 1)
    return torch.einsum("hgqk,khd->qhgd", weights / totals, v).flatten(1, 2)


def _stored_views(pages: Pages) -> tuple[torch.Tensor, ...]:
    return pages.views()[: 1 if pages.is_latent else 2]


def _normal(generator: torch.Generator, dtype: torch.dtype, *size: int) -> torch.Tensor:
    return torch.randn(size, generator=generator, dtype=dtype, device="cpu")
