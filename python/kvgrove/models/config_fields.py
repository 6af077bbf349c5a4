"""Read a model's layers from the fields that most configs have, for a type that has no code here.

Fields can only suggest what code does. So any field that hints at another kind of state is a reason
to refuse, since a size that left that state out would look as good as a right one.
"""

import re
from typing import Any

from kvgrove.errors import UnsupportedModelError
from kvgrove.layers import Attention, Latent, Layer

_MAX_LAYERS = 4096

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")

_DEPTH = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
_HEADS = ("num_attention_heads", "n_heads", "n_head")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "multi_query_group_num")
_HEAD_DIM = ("head_dim", "kv_channels")
_WIDTH = ("hidden_size", "d_model", "n_embd")
_CONTEXT = ("max_position_embeddings", "max_seq_len", "seq_length", "n_positions")

_UNDERSTOOD = {
    *_KV_HEADS,
    *_HEAD_DIM,
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("kv_lora_rank", "v_head_dim", "multi_query", "multi_query_attention"),
}
_OF_LATENTS = {"qk_rope_head_dim", "qk_nope_head_dim", "qk_head_dim"}
"""These are understood only beside a `kv_lora_rank`."""

_OTHER_STATE = re.compile(
    r"mamba|ssm|conv|recurren|rwkv|linear_(att|key|value|num|head)|lightning|hybrid|state_size"
    r"|d_state|index|compress|sparse_att|sparse_config|window|swa|local_att|chunk|(^|_)kv(_|$)|cla$"
    r"|key_value|query_group|head_kv|head_dim|head_size|cross_|loop|ut_steps|per_layer"
    r"|(^|_)d(im)?_head$|per_head|local_heads"
    r"|(layer|block|attn|attention|mixer)s?_(types?|pattern|configs?|layers|period|interval)"
)
_NO_STATE = re.compile(r"token|^(mlp|moe|ffn|vision|audio|image)_|convert")


def text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a config that describes the language model."""
    inner = next((fields[name] for name in _TEXT_CONFIGS if fields.get(name)), None)
    return text_fields(inner) if isinstance(inner, dict) else fields


def context_from_fields(fields: dict[str, Any]) -> int | None:
    return _size(fields, _CONTEXT)


def layers_from_fields(fields: dict[str, Any]) -> tuple[Layer, ...]:
    """Return full or sliding layers, of K and V or of latents. Refuse all else."""
    is_masked = "ForMaskedLM" in str(fields.get("architectures"))
    if is_masked or any(fields.get(name) is False for name in ("is_causal", "causal")):
        raise UnsupportedModelError("it is not a causal language model")
    understood = _UNDERSTOOD | _OF_LATENTS if fields.get("kv_lora_rank") else _UNDERSTOOD
    for name, value in fields.items():
        is_suspect = name not in understood and _OTHER_STATE.search(name)
        if value and is_suspect and not _NO_STATE.search(name):
            raise UnsupportedModelError(f"its {name!r} may change what the layers keep")
    depth = _required(fields, _DEPTH)
    if depth > _MAX_LAYERS:
        raise UnsupportedModelError(f"it has more than {_MAX_LAYERS:,} layers")
    return tuple(_layer(fields, window) for window in _windows(fields, depth))


def _layer(fields: dict[str, Any], window: int | None) -> Layer:
    if rank := _size(fields, ("kv_lora_rank",)):
        return Latent(rank + _required(fields, ("qk_rope_head_dim",)), rank, window=window)
    heads = _required(fields, _HEADS)
    is_multi_query = fields.get("multi_query") or fields.get("multi_query_attention")
    kv_heads = _size(fields, _KV_HEADS) or (1 if is_multi_query else heads)
    if fields.get("multi_query_attention") is False:
        kv_heads = heads
    head_dim = _size(fields, _HEAD_DIM) or _required(fields, _WIDTH) // heads
    return Attention(kv_heads, head_dim, value_dim=_size(fields, ("v_head_dim",)), window=window)


def _windows(fields: dict[str, Any], depth: int) -> list[int | None]:
    is_used = fields.get("use_sliding_window", True) and fields.get("sliding_window")
    window = _size(fields, ("sliding_window",)) if is_used else None
    if (kinds := fields.get("layer_types")) is None:
        if window and window < (context_from_fields(fields) or window + 1):
            raise UnsupportedModelError("no layer_types say which layers have its sliding_window")
        return [None] * depth
    if not isinstance(kinds, list) or len(kinds) != depth:
        raise UnsupportedModelError(f"its layer_types is not a list of {depth} types")
    for kind in kinds:
        if kind not in ("full_attention", "attention", "sliding_attention"):
            raise UnsupportedModelError(
                f"the config does not show what a layer of type {kind!r} keeps"
            )
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _size(fields: dict[str, Any], names: tuple[str, ...]) -> int | None:
    for name in names:
        if (value := fields.get(name)) is not None:
            if type(value) is not int or value < 1:
                raise UnsupportedModelError(f"its {name} is not a positive integer")
            return value
    return None


def _required(fields: dict[str, Any], names: tuple[str, ...]) -> int:
    if (value := _size(fields, names)) is None:
        raise UnsupportedModelError(f"its config has no {names[0]}")
    return value
