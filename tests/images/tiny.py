"""Tiny random image-text models, their processors, and stock generation as the oracle."""

import copy

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers

from tests.tiny import CONTEXT, VOCAB_SIZE, WINDOW
from tests.tiny import FAMILIES as TEXT_FAMILIES

IMAGE, START, END, VIDEO = range(VOCAB_SIZE - 4, VOCAB_SIZE)

_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_VIT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
    "initializer_range": 0.2,
}
_AXES = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 2, 2]}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_QWEN_VIT = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "initializer_range": 0.2,
}
FAMILIES = {
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VIT | {"model_type": "clip_vision_model"},
        "image_token_id": IMAGE,
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VIT | {"model_type": "pixtral", "head_dim": 16, "image_size": 64},
        "image_token_id": IMAGE,
    },
    "mistral_large4": {
        "text_config": _TEXT
        | TEXT_FAMILIES["deepseek_v32"]
        | {
            "num_hidden_layers": 4,
            "indexer_types": ["full", "shared", "full", "full"],
            "kv_source_layers": [0, 0, 0, 3],
        },
        "vision_config": _VIT | {"head_dim": 16, "image_size": 64},
        "image_token_id": IMAGE,
    },
    "qwen2_5_vl": _QWEN_TOKENS
    | {
        "text_config": _TEXT | {"rope_parameters": _AXES},
        "vision_config": _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN_TOKENS
    | {
        "text_config": _TEXT | {"rope_parameters": _AXES, "num_hidden_layers": 3},
        "vision_config": _QWEN_VIT
        | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN_TOKENS
    | {
        "text_config": _TEXT
        | TEXT_FAMILIES["qwen3_5_text"]
        | {"rope_parameters": _AXES | {"partial_rotary_factor": 1.0}},
        "vision_config": _QWEN_VIT | {"num_position_embeddings": 64},
    },
    "gemma3": {
        "text_config": _TEXT | TEXT_FAMILIES["gemma3_text"] | {"sliding_window": WINDOW},
        "vision_config": _VIT,
        "mm_tokens_per_image": 64,
        "image_token_index": IMAGE,
        "boi_token_index": START,
        "eoi_token_index": END,
    },
    "gemma4": {
        "text_config": _TEXT
        | TEXT_FAMILIES["gemma4_text"]
        | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        "vision_config": {name: _VIT[name] for name in _VIT.keys() - {"image_size"}}
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "audio_token_id": VIDEO - 5,
        "boi_token_id": START,
        "eoi_token_id": END,
    },
    "llama4": {
        "text_config": _TEXT | TEXT_FAMILIES["llama4_text"],
        "vision_config": _VIT
        | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 32)
        | {"intermediate_size": 128},
        "image_token_index": IMAGE,
    },
    "kimi_k25": _QWEN_TOKENS
    | {
        "text_config": {name: _TEXT[name] for name in _TEXT.keys() - {"head_dim"}}
        | TEXT_FAMILIES["deepseek_v3"]
        | {"model_type": "deepseek_v3"},
        "vision_config": {name: _VIT[name] for name in _VIT.keys() - {"image_size"}},
        "projection_hidden_size": 32,
    },
}


def tiny_image_model(family, *, seed=0, text=None, **overrides):
    """Return a new float32 model in eval mode. `text` overrides entries of its text config."""
    settings = copy.deepcopy(FAMILIES[family]) | {"tie_word_embeddings": False} | overrides
    settings["text_config"] |= text or {}
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            # Gemma's projection starts as zeros, which would make all images alike.
            if name.endswith("mm_input_projection_weight"):
                weight.data.normal_(std=0.2)
    return model.eval()


def tiny_processor(family):
    """Return the family's own processor, for small images and a vocabulary of characters."""
    hf, square = transformers, {"height": 32, "width": 32}
    if family.startswith("qwen"):
        sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}
        kind = hf.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else hf.Qwen3VLProcessor
        return kind(
            hf.Qwen2VLImageProcessor(**sizes),
            _tokenizer(),
            hf.Qwen2VLVideoProcessor(),
            chat_template=_template("<start><image><end>"),
        )
    if family == "kimi_k25":
        return hf.Kimi_K25Processor(
            hf.Kimi_K25ImageProcessor(patch_size=4, max_patches=128),
            _tokenizer(),
            hf.Kimi_K25VideoProcessor(),
            chat_template=_template("<start><image><end>"),
        )
    if family == "llava":  # Its template leaves BOS to the processor.
        return hf.LlavaProcessor(
            hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=square),
            _tokenizer(),
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=_template("<image>\n").removeprefix("<s>"),
        )
    if family.startswith("mistral"):
        return hf.PixtralProcessor(
            hf.PixtralImageProcessor(size={"longest_edge": 48}, patch_size=4),
            _tokenizer(),
            patch_size=4,
            spatial_merge_size=2,
            chat_template=_template("<image>"),
            image_token="<image>",
            image_break_token="<start>",
            image_end_token="<end>",
        )
    if family == "llama4":
        return hf.Llama4Processor(
            hf.Llama4ImageProcessor(size=square, max_patches=2),
            _tokenizer("<|patch|>"),
            patch_size=4,
            chat_template=_template("<|image|>"),
        )
    if family == "gemma4":
        return hf.Gemma4Processor(
            hf.Gemma4AudioFeatureExtractor(),
            hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
            _tokenizer(),
            hf.Gemma4VideoProcessor(),
            chat_template=_template("<image>"),
        )
    images = hf.Gemma3ImageProcessor(size=square)
    return hf.Gemma3Processor(images, _tokenizer(), _template("<start>"), image_seq_length=64)


def _template(image):
    return (
        "<s>{% for message in messages %}{{ message.role }}:\n"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}"
        f"{{{{ {image!r} if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _tokenizer(image="<image>"):
    """Two line breaks are one token, so Gemma's image merges with the text around it."""
    of_llama = ["image", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
    special = [*(f"<|{name}|>" for name in [*of_llama, "video"]), "<s>"]
    special += [image, "<start>", "<end>", "<video>"]
    names = ["Ċ", "ĊĊ", "Ġ", *map(chr, range(33, 127))]
    names += [chr(0x4E00 + index) for index in range(VOCAB_SIZE - len(names) - len(special))]
    vocabulary = {name: index for index, name in enumerate(names + special)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", vocabulary["<s>"])]
    )
    roles = {"image_token": image, "boi_token": "<start>", "eoi_token": "<end>"}
    others = "video_token", "audio_token", "boa_token", "eoa_token"
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<video>",
        extra_special_tokens=roles | dict.fromkeys(others, "<video>"),
    )


def picture(seed, width=56, height=40):
    pixels = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels).resize((width, height))


def user(*parts):
    """Return a user's message of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def stock_answers(model, processor, messages, max_tokens, processor_kwargs=None, **options):
    """Return the new tokens of each of transformers' own answers, which are greedy by default."""
    inputs = processor.apply_chat_template(
        copy.deepcopy(messages),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=processor_kwargs,
    ).to(model.dtype)
    output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, **options)
    return output[:, inputs["input_ids"].shape[1] :].tolist()
