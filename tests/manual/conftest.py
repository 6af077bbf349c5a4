"""A working directory with the files that the manual names. Its models are tiny and random."""

import json

import pytest
import transformers

from tests.adapters.support import make_adapter
from tests.chat.support import chat_tokenizer
from tests.decoding.test_text import byte_level
from tests.images.tiny import picture, tiny_image_model, tiny_processor
from tests.serve.conftest import TEMPLATE
from tests.tiny import tiny_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GEMMA_3_27B = {
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "max_position_embeddings": 131_072,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="package")
def stock():
    return tiny_model("llama", vocab_size=275)


@pytest.fixture(scope="package")
def files(stock, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    stock.save_pretrained(home / MODEL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level(), chat_template=TEMPLATE
    ).save_pretrained(home / MODEL)
    stock.save_pretrained(home / "Qwen/Qwen3-0.6B")
    chat_tokenizer().save_pretrained(home / "Qwen/Qwen3-0.6B")
    for part in tiny_image_model("llava"), tiny_processor("llava"):
        part.save_pretrained(home / IMAGE_MODEL)
    picture(0).save(home / "photo.png")
    (home / "MODEL").symlink_to(home / MODEL)
    make_adapter(stock, home / "adapters/sql")
    transformers.Gemma3TextConfig(**GEMMA_3_27B).save_pretrained(home / "gemma-3-27b")
    (home / "manual.txt").write_text("Press the green button, and wait for the light. " * 3)
    request = {"timestamp": 0, "input_length": 1100, "hash_ids": [1, 2, 3]}
    for name in "requests.jsonl", "conversation_trace.jsonl":
        (home / name).write_text(f"{json.dumps(request)}\n" * 2)
    return home


@pytest.fixture
def home(files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setenv("HOME", str(files))
    return files
