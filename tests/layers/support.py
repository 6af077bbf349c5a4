"""An exact model over any mix of layers, in which one wrong slot or state changes the answer."""

import torch

import kvgrove as kg
from tests.support import Checksum

FULL = kg.Attention(1, 1)
STATE = kg.Recurrent([(2,), ()], [torch.int64, torch.float32])


def window(size, sink_tokens=0, heads=1):
    return kg.Attention(heads, 1, window=size, sink_tokens=sink_tokens)


def chunks(size):
    return kg.Attention(1, 1, window=size, chunked=True)


def new_cache(layers, max_tokens, tokens_per_block=4, *, device="meta", stores=(), **config):
    sizes = kg.CacheConfig(max_tokens=max_tokens, tokens_per_block=tokens_per_block, **config)
    return kg.KVCacheManager(layers, sizes, device=device, model_id="m", stores=stores)


class Mixed(Checksum):
    """Each attention layer sums numbers over what it sees, and each recurrent one hashes them."""

    model_id = "mixed"

    def __init__(self, layers, device="cpu"):
        super().__init__(device)
        self.layers = layers

    def __call__(self, step):
        total = 0
        for index, layer in enumerate(self.layers):
            values = self._value(step.tokens + index, step.positions)
            if isinstance(layer, kg.Recurrent):
                total += self._recur(step, index, values)
                continue
            heads = getattr(layer, "num_kv_heads", 1)
            v = values.float().view(-1, 1, 1).expand(-1, heads, 1)
            zeros = torch.zeros_like(v)
            kv = (v,) if isinstance(layer, kg.Latent) else (zeros, v)
            kv = kv if layer.kv_source is None else ()
            seen = (step.positions + 1).clamp(max=self._reach(layer))
            if layer.chunked:
                seen = step.positions % layer.window + 1
            total += (step.attend(index, zeros, *kv)[:, -1, 0] * seen).round().long()
        return self.table.to(total.device)[total[step.logit_rows] % self.ROWS]

    def logits(self, tokens):
        total, positions = 0, torch.arange(len(tokens))
        for index, layer in enumerate(self.layers):
            source = getattr(layer, "kv_source", None)
            values = self._value(
                torch.tensor(tokens) + (index if source is None else source), positions
            )
            if isinstance(layer, kg.Recurrent):
                total += self._hashes(0, values.tolist())[-1]
            elif layer.chunked:
                total += int(
                    values[positions // layer.window == positions[-1] // layer.window].sum()
                )
            elif size := getattr(layer, "window", None):
                is_seen = (positions >= len(tokens) - size) | (positions < layer.sink_tokens)
                total += int(values[is_seen].sum())
            else:
                total += int(values.sum())
        return self.table[total % self.ROWS]

    def state_after(self, tokens):
        """Return the state of each recurrent layer."""
        state, positions = {}, torch.arange(len(tokens))
        for index in (
            at for at, layer in enumerate(self.layers) if isinstance(layer, kg.Recurrent)
        ):
            last = self._hashes(0, self._value(tokens + index, positions).tolist())[-1]
            state[index] = torch.tensor([last, last]), torch.tensor(float(len(tokens)))
        return state

    def _recur(self, step, layer, values):
        (hashes, counts), (new_hashes, new_counts) = step.state(layer)
        lengths = step.query_starts.diff()
        assert torch.equal(counts, (step.seq_lens - lengths).float())
        rows = zip(hashes[:, 1].tolist(), values.split(lengths.tolist()), strict=True)
        runs = [self._hashes(start, row.tolist()) for start, row in rows]
        new_hashes[:] = torch.tensor([[run[-1]] for run in runs])
        new_counts[:] = step.seq_lens
        return torch.tensor([token for run in runs for token in run], device=values.device)

    @staticmethod
    def _reach(layer):
        return layer.window + layer.sink_tokens if getattr(layer, "window", None) else 2**31

    @staticmethod
    def _hashes(state, values):
        return [state := (state * 31 + value) % 1_000_003 for value in values]


def compute(cache, model, seq, tokens, chunk=None):
    """Compute and check all that a sequence of these tokens lacks, cut at `next_snapshot`."""
    while (start := seq.num_computed) < len(tokens):
        end = min(seq.next_snapshot or len(tokens), start + (chunk or len(tokens)))
        with cache.prepare([seq], [end - start], logits="all") as step:
            assert torch.equal(model(step)[-1].cpu(), model.logits(tokens[:end]))
            step.commit()


async def serve(cache, model, tokens, chunk=None, **options):
    """Return a prompt's hit from all tiers, once the rest of it has been computed and checked."""
    with cache.open(tokens, **options) as seq:
        await seq.ready()
        compute(cache, model, seq, tokens, chunk)
        return seq.cached_tokens
