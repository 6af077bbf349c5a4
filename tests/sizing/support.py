"""Random models, and their sizes counted token by token."""

import torch

from kvgrove.layers import Attention, Latent, Recurrent
from kvgrove.sizing import group_layers

STATE = Recurrent([(3, 5), (7,)], [torch.float32, torch.float16])
STATE_BYTES = 3 * 5 * 4 + 7 * 2


def random_layers(rng, *, latents=True, state=True):
    """Return up to nine layers, of which the first is attention."""
    reaches = [
        {"window": rng.randint(1, 40), "sink_tokens": rng.choice([0, 0, 1, 4, 9])} for _ in range(3)
    ]
    reaches += [{}] * rng.randint(0, 1)
    layers = [
        Attention(rng.randint(1, 2), rng.choice([8, 8, 24]), **rng.choice(reaches))
        for _ in range(rng.randint(1, 6))
    ]
    layers += [Latent(24, 16)] * (latents and rng.random() < 0.25)
    layers += [Latent(24, 16, **reaches[0])] * (rng.random() < 0.25)
    return layers + [STATE] * (state and rng.random() < 0.25)


def counted_peaks(layers, length, block, itemsize=4):
    """Return the most bytes held so far at each position, from the positions that it sees."""
    grouping, peaks = group_layers(layers, itemsize), [0]
    for position in range(length):
        held = {
            (group, seen // block)
            for group in grouping.groups
            for seen in range(position + 1)
            if not group.window or position - seen < group.window or seen < group.sink_tokens
        }
        size = len(held) * block * grouping.token_elements * itemsize
        peaks.append(max(peaks[-1], size + layers.count(STATE) * STATE_BYTES))
    return peaks[1:]
