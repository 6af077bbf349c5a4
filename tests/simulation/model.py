"""An exact model in which one wrong slot, state or adapter changes the answer, and its twin.

Each token has a hash, which every layer stirs. An attention layer caches three digits of it, and
adds the sum of all that it sees. So what a layer caches depends on the whole history, and on the
weights. The last hash chooses a row of a random table of logits.

`Model` goes through the cache. `Reference` computes the same from the tokens alone.
"""

import asyncio

import numpy as np
import torch

import kvgrove as kg
from kvgrove.lora.weights import Weights
from kvgrove.models.lora import Factors, current_members, fused_stacks

VOCAB_SIZE = 12
ADAPTER_BYTES = 8
STATE = kg.Recurrent([(1,)], [torch.int64])
LATENT = kg.Latent(3, 3)

_PRIME = 1_000_003
_PLACES = np.array([1, 16, 256])
"""Digits below 16 are exact in FP8 too."""

_DIGITS = (np.arange(4096)[:, None, None] // _PLACES % 16).astype(np.float32)
_LOGITS = 2 * torch.randn(4093, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


def attention(heads=1, window=None, sink_tokens=0, chunked=False):
    return kg.Attention(heads, 3, window=window, sink_tokens=sink_tokens, chunked=chunked)


async def read_adapter(folder):
    """The folder's name is the adapter's one weight, which shifts each token's hash."""
    shift = int(folder.name)
    await asyncio.sleep(shift * 1e-3)
    return Weights.of({"shift": Factors(torch.full((1, 1), float(shift)), torch.ones(1, 1))})


class Model:
    """`before_layer` gets each layer's index and input. What it returns is raised at the end."""

    vocab_size = VOCAB_SIZE

    def __init__(self, layers, version=0, max_context=None, before_layer=None):
        self.layers, self.version, self.max_context = layers, version, max_context
        self._before_layer = before_layer

    @property
    def model_id(self):
        return str(self.version)

    def load_weights(self, named_tensors):
        self.version = int(named_tensors["version"])

    def __call__(self, step):
        positions = step.positions.numpy()
        hashes = _embed(step.tokens.numpy(), positions, self.version, _shifts())
        failure = None
        for index, layer in enumerate(self.layers):
            if self._before_layer:
                failure = self._before_layer(index, hashes) or failure
            if layer is STATE:
                hashes = _recur(step, index, hashes)
            else:
                hashes = _stir(hashes, _attend(step, index, layer, hashes, positions))
        if failure:
            raise failure
        return torch.from_numpy(_LOGITS.numpy()[hashes[step.logit_rows.numpy()] % len(_LOGITS)])


class Reference:
    """It keeps each prefix as a dict of its continuations, with its own numbers under `None`."""

    def __init__(self, layers, version, shift):
        self._layers, self._version, self._shift = layers, version, shift
        self._root = {None: [0] * len(layers)}

    def logits(self, tokens):
        return _LOGITS[self._rows(tokens)[-1]]

    def all_logits(self, tokens):
        """Those after each of the tokens."""
        return _LOGITS[self._rows(tokens)]

    def _rows(self, tokens):
        node, history = self._root, [self._root[None]]
        for token in tokens:
            if token not in node:
                node[token] = {None: self._numbers(history, token)}
            node = node[token]
            history.append(node[None])
        return [numbers[-1] for numbers in history[1:]]

    def _numbers(self, history, token):
        """Return each layer's state or sum of values so far, and then the row of the logits."""
        position, numbers = len(history) - 1, []
        value = _embed(token, position, self._version, self._shift)
        for index, layer in enumerate(self._layers):
            if layer is STATE:
                numbers.append(value := _stir(history[-1][index], value))
                continue
            seen = history[-1][index] + value % len(_DIGITS)
            numbers.append(seen := seen if layer.kv_source is None else numbers[layer.kv_source])
            window = layer.window and (
                position % layer.window + 1 if layer.chunked else layer.window
            )
            if window and (start := position + 1 - window) > layer.sink_tokens:
                seen -= history[start][index] - history[layer.sink_tokens][index]
            value = _stir(value, seen)
        return [*numbers, value % len(_LOGITS)]


def _embed(tokens, positions, version, shifts):
    return (tokens + 1 + 13 * version + 1009 * shifts) * (7919 + 104_729 * positions) % _PRIME


def _stir(hashes, values):
    return (31 * hashes + values) % _PRIME


def _shifts():
    """Read each token's shift from the weights that the engine has stacked for the step."""
    if (members := current_members()) is None:
        return 0
    [(down, _, _)], _ = fused_stacks(["shift"], [])
    return np.append(down.numpy(), 0).astype(np.int64)[members]


def _attend(step, index, layer, hashes, positions):
    """Equal scores give the mean of the values that each token sees. Return their sum."""
    values = _DIGITS[hashes % len(_DIGITS)].repeat(getattr(layer, "num_kv_heads", 1), 1)
    v, q = torch.from_numpy(values), torch.from_numpy(np.zeros_like(values))
    kv = () if layer.kv_source is not None else (v,) if layer is LATENT else (v, v)
    means = step.attend(index, q, *kv).numpy()[:, -1]
    seen = positions + 1
    if layer.chunked:
        seen = positions % layer.window + 1
    elif layer.window:
        seen = np.minimum(seen, layer.window + layer.sink_tokens)
    return np.fmax(np.rint(means * seen[:, None]), -1).astype(np.int64) @ _PLACES  # NaN is -1.


def _recur(step, index, hashes):
    (old,), (new,) = step.state(index)
    values, starts = hashes.tolist(), step.query_starts.numpy()
    for state, start, end in zip(old.flatten().tolist(), starts, starts[1:], strict=False):
        for at in range(start, end):
            values[at] = state = _stir(state, values[at])
    hashes = np.array(values)
    new.numpy()[:, 0] = hashes[starts[1:] - 1]
    return hashes
