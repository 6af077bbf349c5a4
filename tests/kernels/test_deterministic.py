"""With deterministic pages, a token's attention has the same bits in any step.

Tokens of random steps are each compared with a decode of that token alone, over a copy of its
history in blocks of another size. That decode is compared with dense attention in fp64.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvgrove.kernels.backend import StepKind
from tests.kernels.conftest import IS_LONG_RUN, long_run
from tests.kernels.scenes import (
    TOLERANCES,
    Scene,
    Shape,
    by_slot,
    check,
    dense_attention,
    nan_pages,
    stored_views,
    visibility,
)

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
BLOCK_SIZES = [1, 8, 16, 128] if IS_LONG_RUN else [16, 8]  # On a GPU, each is a compilation.
SEEDS = range(4 if IS_LONG_RUN else 1)


def case(name, dtype, shape, marks=()):
    return pytest.param(shape, dtype, id=name, marks=marks)


CASES = [
    case("plain", F32, Shape(2, 1)),
    case("window", BF16, Shape(2, 1, window=100, sink_tokens=3)),
    case("window shorter than a path", BF16, Shape(2, 1, window=2, sink_tokens=5)),
    case("chunks", BF16, Shape(2, 1, window=75, is_chunked=True)),
    # A 16-bit result hides most differences between sums in float32.
    case("fp32 window", F32, Shape(2, 1, window=70, sink_tokens=2)),
    case("bf16", BF16, Shape(), long_run),
    case("odd widths", F16, Shape(3, 1, 20, 7), long_run),
    case("no sink tokens", F32, Shape(window=70), long_run),
    case("many sink tokens", F32, Shape(window=9, sink_tokens=70), long_run),
    case("short chunks", F32, Shape(window=3, is_chunked=True), long_run),
    case("fp8", F16, Shape(3, 1, 64, 64, window=130, scales=(0.03, 1.7)), long_run),
    case("latent", BF16, Shape(5, 1, 48, 32, is_latent=True), long_run),
    case("fp8 latent", F32, Shape(4, 1, 24, 16, is_latent=True, scales=(0.5, 1.0)), long_run),
    case("wide heads", BF16, Shape(2, 1, 128, 128, window=90, sink_tokens=40), long_run),
]


def random_scene(random, tokens_per_block):
    """A step with every kind of row, in any order."""
    scene = Scene(tokens_per_block, seed=int(random.integers(1 << 30)))

    def length():
        return int(random.integers(130, 330))

    def tree(start):
        parents = [int(random.integers(max(-1, draft - 3), draft)) for draft in range(7)]
        scene.sequence(start + 7, 7 + int(random.integers(1, 4))).drafts(parents)

    additions = [
        lambda: scene.sequence(length()),
        lambda: scene.sequence(length(), int(random.integers(65, 100))),
        lambda: scene.sequence(length(), int(random.integers(2, 9))),
        lambda: scene.sequence(9, 9),
        lambda: scene.forks(length() // tokens_per_block, random.integers(1, 40, 16)),
        lambda: scene.beams(length() // tokens_per_block, [2, 4, 3] * 3),
        lambda: scene.sequence(length(), 4).drafts([-1, 0, 1]),
        # These paths cross the end of the sink tokens, a border of tiles, and one of chunks.
        lambda: tree(3),
        lambda: tree(126),
        lambda: tree(148),
    ]
    for index in random.permutation(len(additions)):
        additions[index]()
    return scene


def histories(layer):
    """For each row, the slots of each query's positions, up to its own."""
    for row in layer.rows:
        trunk = row.history[: row.tree_start]
        plain = [trunk[: end + 1] for end in range(len(row.history) - row.queries, len(trunk))]
        yield plain + [trunk + [row.history[len(trunk) + j] for j in path] for path in row.paths]


def seen_by_last(shape, length):
    return visibility(1, length, shape.window, shape.sink_tokens, shape.is_chunked)


def windowed_rows(scene, layer):
    """The step, with the ancestors that a draft does not see taken from its mask, as in a cache."""
    rows = scene.rows(layer.shape)
    for row, end in zip(layer.rows, rows.query_starts[1:], strict=True):
        for token, path in enumerate(row.paths, end - len(row.paths)):
            is_seen = seen_by_last(layer.shape, row.tree_start + len(path))[0, row.tree_start :]
            rows.trees.masks[token] = sum(1 << j for j in np.array(path)[is_seen.numpy()].tolist())
    return rows


def planned(backend, rows, device, is_fixed):
    if not is_fixed:
        return backend.plan(rows)
    tables = backend.tables(rows, StepKind.of(rows))
    return backend.plan_fixed(rows, {n: torch.from_numpy(x).to(device) for n, x in tables.items()})


def differing_tokens(kernels, device, shape, dtype, seed, is_deterministic=True):
    """Return those of a random step's sampled tokens that a decode gives other bits."""
    random = np.random.default_rng(seed)
    block_size, other_size = random.permutation(BLOCK_SIZES)[:2].tolist()
    scene = random_scene(random, block_size)
    layer = scene.layer(shape, dtype, device)
    options = shape.key_dim**-0.5, None, None
    if random.integers(2):
        options = options[0], 3.0, torch.linspace(4, -1, shape.query_heads, device=device)

    def backend(pages):
        made = kernels([replace(pages, is_deterministic=is_deterministic)], dtype)
        if hasattr(made, "multiprocessors"):
            made.multiprocessors = random.choice([1, 20, 132])
        return made

    rows, outputs = windowed_rows(scene, layer), []
    for is_fixed in False, True:
        step = planned(backend(layer.pages), rows, device, is_fixed)
        step.write(0, layer.k, layer.v)
        outputs.append(step.attend(0, layer.q, *options))
    stored = by_slot(layer.pages)

    def decode_alone(q, history):
        alone = Scene(other_size).sequence(len(history))
        own = alone.rows(shape)
        pages = nan_pages(shape, alone.num_blocks, other_size, dtype, device)
        is_seen = seen_by_last(shape, len(history))
        seen = is_seen[0].nonzero().flatten()
        where = torch.from_numpy(own.block_table)[0, seen // other_size].long(), seen % other_size
        for view, x in zip(stored_views(pages), stored, strict=True):
            view[where] = x[history][seen].to(view.dtype).to(device)
        out = planned(backend(pages), own, device, random.integers(2)).attend(0, q, *options)
        k, v = layer.keys_by_slot[history], layer.values_by_slot[history]
        dense, tolerance = dense_attention(q.cpu(), k, v, is_seen, *options), TOLERANCES[dtype]
        torch.testing.assert_close(out.cpu().double(), dense, atol=tolerance, rtol=tolerance)
        return out[0]

    differing = []
    for first, queries in zip(rows.query_starts, histories(layer), strict=False):
        for index in random.permutation(len(queries))[:10].tolist():
            token = first + index
            expected = decode_alone(layer.q[token : token + 1], queries[index])
            if not all(torch.equal(out[token], expected) for out in outputs):
                differing.append(token)
    return differing


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_a_token_has_the_bits_of_its_own_decode(kernels, device, shape, dtype, seed):
    assert differing_tokens(kernels, device, shape, dtype, [seed, shape.window or 0]) == []


def test_the_default_order_gives_other_bits(kernels, device):
    assert differing_tokens(kernels, device, Shape(), F32, 0, is_deterministic=False)


@pytest.mark.parametrize("shape", [Shape(2, 1, window=2), Shape(2, 1, window=7, is_chunked=True)])
def test_a_draft_sees_all_of_its_mask_whatever_the_window(kernels, device, shape):
    def deterministic(pages, dtype):
        return kernels([replace(layer, is_deterministic=True) for layer in pages], dtype)

    check(deterministic, device, Scene().sequence(74, 8).drafts([-1, -1, 0, 2, 3, 4]), shape, BF16)
