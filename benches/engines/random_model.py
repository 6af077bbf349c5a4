"""A model with Llama 3.2 1B's layers, SmolLM2's vocabulary and random weights: 1.07B in all."""

import os
from pathlib import Path

import torch
import transformers

from benches.engines.jobs import SMALL_MODEL


def folder() -> Path:
    """Where the model lies. The first call writes it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "kvgrove-peers" / "random-1b"
    if not path.exists():
        _write(unfinished := path.with_suffix(".unfinished"))
        unfinished.rename(path)
    return path


def _write(path: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(
        SMALL_MODEL,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        initializer_range=0.02,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(path)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(path)
