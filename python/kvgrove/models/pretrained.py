"""What `Engine.from_pretrained` loads: a model, its tokenizer, its chat format and its images."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvgrove.errors import InvalidArgumentError
from kvgrove.models.hf import TransformersModel
from kvgrove.models.image_support import add_image_support, load_processor
from kvgrove.models.loader import read_chat_template
from kvgrove.models.response_format import check_parser_names
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.params import checked_kwargs


def load_pretrained(
    load: Callable[..., tuple[TransformersModel, Tokenizer | None]],
    source: str | os.PathLike[str] | torch.nn.Module,
    *,
    revision: str | None,
    language_model_only: bool,
    tokenizer: Any,
    processor: Any,
    processor_kwargs: Mapping[str, Any] | None,
    chat_template: str | os.PathLike[str] | None,
    tool_call_parser: str | None,
    reasoning_parser: str | None,
    **model_options: Any,
) -> tuple[TransformersModel, Tokenizer | None]:
    """Check the options of chats and images, `load` with `model_options`, and then apply them."""
    check_parser_names(tool_call_parser, reasoning_parser)
    template = read_chat_template(chat_template)
    image_options = checked_kwargs("processor_kwargs", processor_kwargs)
    if (processor := load_processor(processor)) is not None and tokenizer is None:
        tokenizer = getattr(processor, "tokenizer", None)
    model, tokenizer = load(
        source,
        revision=revision,
        tokenizer=tokenizer,
        language_model_only=language_model_only,
        **model_options,
    )
    if template or tool_call_parser or reasoning_parser:
        if tokenizer is None:
            raise InvalidArgumentError("a chat template or a parser needs a tokenizer")
        tokenizer = tokenizer.configured(template, tool_call_parser, reasoning_parser)
    tokenizer = add_image_support(
        model, tokenizer, source, revision, processor, image_options, template, language_model_only
    )
    if model.images is None and image_options:
        raise InvalidArgumentError(
            "processor_kwargs are for images, which this model does not take: "
            f"{model.image_refusal}"
        )
    return model, tokenizer
