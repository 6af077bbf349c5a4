"""Compare a chat about two images on the paged cache with the stock model's own pass over it.

The stock model gets both images at once from its processor. The engine processes and encodes each
alone, and computes the prompt in chunks. Tokens, positions and masks must be equal, and the decoder
must be given nothing else that depends on the images. Those checks are exact in any dtype. Then the
logits of the text after the images are compared, as in `self_check`.
"""

from typing import Any

import numpy as np
import torch

from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import CacheConfig
from kvgrove.errors import UnsupportedModelError
from kvgrove.images import PromptImages
from kvgrove.layers import Attention, Recurrent
from kvgrove.models.hf import TransformersModel
from kvgrove.models.image_processor import ImageProcessor, Inputs
from kvgrove.models.image_text import decoder_of
from kvgrove.models.self_check import compare_logits, rounding_error
from kvgrove.models.vision import (
    DEEPSTACK,
    DEEPSTACK_MASK,
    SequenceImages,
    VisionEncoder,
    add_images,
)
from kvgrove.params import Chat

_SIZES = (96, 64), (64, 128)
_LAST_TOKENS = 8
_FEWER_TILES = {"do_image_splitting": False, "crop_to_patches": False, "max_patches": 2}
"""Each tile takes a pass of the tower, so a processor that has such an option gets it."""

_APPLIED = {"inputs_embeds", "position_ids", "attention_mask", DEEPSTACK, DEEPSTACK_MASK}


def check_images(
    model: TransformersModel, encoder: VisionEncoder, processor: ImageProcessor
) -> None:
    """Raise `UnsupportedModelError` unless images give stock logits, rounding aside."""
    options = {name: _FEWER_TILES[name] for name in processor.option_names & _FEWER_TILES.keys()}
    parts = [part for size in _SIZES for part in (noise_image(*size), _text("And this one?"))]
    content = [_text("Look:"), *parts, _text("Say in 3 or 4 words what they both show.")]
    chat = Chat([{"role": "user", "content": content}], processor_kwargs=options)
    text = processor.tokenizer.render_chat(chat)
    pixels = [image.decode() for image in chat.images]
    inputs = processor.call_stock(text, pixels, processor.options_of(chat))

    def stock_logits(inputs: Inputs) -> torch.Tensor:
        logits: torch.Tensor = encoder.run(inputs, logits_to_keep=_LAST_TOKENS).logits.cpu()
        return logits

    with encoder.watching_decoder(stops=False) as given:
        expected = stock_logits(inputs)
    is_image = inputs["input_ids"][0] == encoder.placeholder
    _require_only_known_changes(given, encoder, inputs["input_ids"], is_image)
    encoder.bidirectional_layers = _bidirectional_layers(model, given["attention_mask"], is_image)

    tokens, images = processor.encode(chat, text, None, model.max_context)
    if tokens != inputs["input_ids"][0].tolist():
        raise UnsupportedModelError("its processor gives an image other tokens beside another")
    _require_same_positions(given.get("position_ids"), images, len(tokens))

    def noisy_logits() -> torch.Tensor:
        epsilon = rounding_error(model)

        def add_noise(_module: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
            return args, kwargs | {"inputs_embeds": _noisy(kwargs["inputs_embeds"], epsilon)}

        with decoder_of(encoder.module).register_forward_pre_hook(add_noise, with_kwargs=True):
            return stock_logits({name: _noisy(value, epsilon) for name, value in inputs.items()})

    paged = _paged_logits(model, encoder, processor, tokens, images)
    compare_logits("after an image", paged[None], expected, noisy_logits)


def noise_image(width: int, height: int) -> dict[str, Any]:
    """Return a content part with an image of random pixels."""
    import PIL.Image

    pixels = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    return {"type": "image", "image": PIL.Image.fromarray(pixels)}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _require_only_known_changes(
    given: dict[str, Any], encoder: VisionEncoder, tokens: torch.Tensor, is_image: torch.Tensor
) -> None:
    """Compare the decoder's arguments with those that it gets for the same tokens alone."""
    plain = encoder.decoder_arguments({"input_ids": tokens})
    if given.get("inputs_embeds") is None or not is_image.any():
        raise UnsupportedModelError("its images do not replace the embeddings of an image token")
    for name in given.keys() - _APPLIED:
        ours, theirs = plain.get(name), given[name]
        if isinstance(theirs, torch.Tensor):
            is_same = isinstance(ours, torch.Tensor) and ours.equal(theirs)
        else:
            is_same = isinstance(theirs, int | str | None) or ours is theirs
        if not is_same:
            raise UnsupportedModelError(f"with images, its decoder also takes {name}")
    is_text = ~is_image.to(given["inputs_embeds"].device)
    if not given["inputs_embeds"][0, is_text].equal(plain["inputs_embeds"][0, is_text]):
        raise UnsupportedModelError("its images change the embeddings of other tokens too")


def _bidirectional_layers(
    model: TransformersModel, masks: Any, is_image: torch.Tensor
) -> frozenset[int]:
    """Return the layers whose masks let a run of placeholders see its later tokens."""
    runs = torch.cumsum(~is_image, 0)
    expected = (is_image & is_image[:, None] & (runs == runs[:, None])).triu(1)
    config = model.module.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(model.layers)
    found = set()
    for kind, mask in (masks if isinstance(masks, dict) else dict.fromkeys(kinds, masks)).items():
        if mask is None or mask.ndim < 4:
            continue
        ahead = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().triu(1)
        if ahead.any() and not ahead.equal(expected):
            raise UnsupportedModelError("with images, its tokens see later ones outside an image")
        found |= {index for index, own in enumerate(kinds) if own == kind and ahead.any()}
    if found and (
        len(kinds) != len(model.layers)
        or any(isinstance(layer, Recurrent) for layer in model.layers)
        or any(type(model.layers[index]) is not Attention for index in found)
    ):
        raise UnsupportedModelError("its images attend both ways, in more than plain attention")
    return frozenset(found)


def _require_same_positions(stock: torch.Tensor | None, images: PromptImages, length: int) -> None:
    ours = np.arange(length)[None]
    theirs = ours if stock is None else stock.reshape(-1, length).cpu().numpy()
    if images.position_shifts is not None:
        ours = ours + images.position_shifts.take(ours[0], axis=1, mode="clip")
    if not np.array_equal(ours, theirs[-len(ours) :]):
        raise UnsupportedModelError("an image's positions depend on more than where it begins")


def _paged_logits(
    model: TransformersModel,
    encoder: VisionEncoder,
    processor: ImageProcessor,
    tokens: list[int],
    images: PromptImages,
) -> torch.Tensor:
    """Compute the prompt in steps that end in or after each image, and then in its last text."""
    features = {
        image.media: encoder.encode(processor.tower_inputs(image, None)) for image in images.images
    }
    sequence = SequenceImages(range(1), images, lambda image: features[image.media])
    first, second = images.media
    cut = first.end if images.bidirectional else (first.start + first.end + 1) // 2
    config = CacheConfig(max_tokens=2 * len(tokens) + 64, state_slots=4, reuse=False)
    cache = KVCacheManager(model.layers, config, device=model.device, dtype=model.dtype)
    with cache.open([*tokens, 0]) as seq:
        for end in sorted({cut, second.end, len(tokens) - _LAST_TOKENS}):
            with cache.prepare([seq], [end - seq.num_computed]) as step:
                add_images(step, [sequence], encoder)
                model(step)
                step.commit()
        with cache.prepare([seq], [_LAST_TOKENS], logits="all") as step:
            add_images(step, [sequence], encoder)
            return model(step).cpu()


def _noisy(value: Any, epsilon: float) -> Any:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    generator = torch.Generator().manual_seed(1)
    noise = torch.empty(value.shape, device="cpu").uniform_(-1, 1, generator=generator)
    return (value * (1 + epsilon * noise.to(value.device))).to(value.dtype)
