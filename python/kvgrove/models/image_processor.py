"""From a chat with images to its tokens and the tower's inputs, by the model's own processor.

The processor sees one image at a time. It tells the text that replaces the template's image token,
and the tensors for the tower. So a chat that gains an image processes only the new one, and one
that repeats its images processes none.
"""

import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.cache.inputs import Media
from kvgrove.errors import (
    InvalidArgumentError,
    KVGroveError,
    RequestTooLargeError,
    UnsupportedModelError,
)
from kvgrove.images import Image, PromptImage, PromptImages, RejectedImageError
from kvgrove.models.identity import tensor_digest
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.params import Chat
from kvgrove.utils import LRUCache

if TYPE_CHECKING:
    from kvgrove.models.vision import VisionEncoder

Inputs: TypeAlias = dict[str, Any]
"""What a processor returns: the arguments of the model's `forward`."""

Salt: TypeAlias = str | bytes | None

_LAYOUT_CACHE_TOKENS = 1 << 22
_INPUT_CACHE_BYTES = 512 << 20
_ONE_IMAGE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
_DEVICE_FAULT = re.compile("alloc|memory|cuda|cublas|cudnn", re.IGNORECASE)
"""torch raises a plain `RuntimeError` for some of these, as it does for a wrong shape."""


class _Layout(NamedTuple):
    """What a prompt needs to know of an image. It is small, unlike the tower's inputs."""

    text: str
    """It replaces the template's image token."""

    tokens: NDArray[np.int64]
    """Those from the first placeholder to the last."""

    position_shifts: NDArray[np.int64] | None
    """`[axes, tokens + 1]`, whose last column is that of the text after the image."""

    digest: bytes


class ImageProcessor:
    """A transformers processor that threads may share. `defaults` are arguments for all images.

    Its caches go by the salt, so that the time of an answer tells nothing of another's images.
    """

    def __init__(
        self,
        processor: Any,
        tokenizer: Tokenizer,
        encoder: "VisionEncoder",
        defaults: Mapping[str, Any],
    ) -> None:
        self.stock = processor
        self._encoder = encoder
        self._lock = threading.Lock()
        self._layouts = LRUCache[_Layout](_LAYOUT_CACHE_TOKENS)
        self._inputs = LRUCache[Inputs](_INPUT_CACHE_BYTES)
        self._defaults = self._flattened(defaults)
        self.tokenizer = tokenizer
        """It has the template for chats with images, which need not be that for text."""

    @property
    def option_names(self) -> set[str]:
        """The arguments that the processor takes for images."""
        of_processor = self.stock.valid_processor_kwargs.__annotations__["images_kwargs"]
        own = self.stock.image_processor.valid_kwargs
        return {*own.__annotations__, *of_processor.__annotations__} - {"return_tensors", "device"}

    def options_of(self, chat: Chat) -> dict[str, Any]:
        return self._defaults | self._flattened(chat.processor_kwargs or {})

    def encode(
        self, chat: Chat, text: str, salt: Salt, max_tokens: int | None
    ) -> tuple[list[int], PromptImages]:
        """Return the tokens of a chat that the tokenizer has rendered to `text`, and its images."""
        first, *pieces = text.split(self.stock.image_token)
        if len(pieces) != len(images := chat.images):
            raise InvalidArgumentError(
                f"the chat has {len(images)} images, but the chat template prints {len(pieces)}"
            )
        options = json.dumps(self.options_of(chat), sort_keys=True)
        layouts: list[_Layout] = []
        for image in images:
            layouts.append(self._layout(image, options, salt))
            if max_tokens and (count := sum(len(each.tokens) for each in layouts)) > max_tokens:
                raise RequestTooLargeError(
                    f"the first {len(layouts)} images take {count} tokens, but the context has "
                    f"{max_tokens}"
                )
        expanded = (layout.text + piece for layout, piece in zip(layouts, pieces, strict=True))
        tokens = self.tokenizer.encode_rendered(first + "".join(expanded))
        placed = self._place(np.array(tokens), images, layouts, options)
        runs = [run for image in placed for run in _runs(image.placeholders)]
        bidirectional = tuple(runs) if self._encoder.bidirectional_layers else ()
        return tokens, PromptImages(placed, _position_shifts(placed, layouts), bidirectional)

    def tower_inputs(self, image: PromptImage, salt: Salt) -> Inputs:
        """Return the model's inputs for a short prompt with this image alone."""
        inputs = self._inputs.pop((salt, image.image.digest, image.options))
        return inputs or self._process(image.image, image.options)[0]

    def _flattened(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Refuse what the processor would ignore, or would apply to the text."""
        options = dict(given)
        if isinstance(options.get("images_kwargs"), dict):
            options |= options.pop("images_kwargs")
        if options and (unknown := options.keys() - self.option_names):
            raise InvalidArgumentError(
                f"processor_kwargs cannot set {min(unknown)!r}, only "
                f"{', '.join(sorted(self.option_names))}"
            )
        return options

    def _layout(self, image: Image, options: str, salt: Salt) -> _Layout:
        if layout := self._layouts.get(key := (salt, image.digest, options)):
            return layout
        inputs, text = self._process(image, options)
        tokens = inputs["input_ids"][0].numpy()
        if not len(found := np.flatnonzero(tokens == self._encoder.placeholder)):
            raise InvalidArgumentError("the model's processor gives an image no tokens")
        start, end = found[0], found[-1] + 1
        shifts = None
        with blaming(image):
            positions = self._encoder.positions(inputs)
        if positions is not None:
            shifts = (positions - np.arange(len(tokens)))[:, start : end + 1]
        # What the tower gets covers the pixels, the options and the processor's own code. The
        # tensors of the prompt around the image are left out, since the template decides those.
        tensors = {
            name: _describe(value)
            for name, value in inputs.items()
            if name not in ("input_ids", "attention_mask") and "token_type" not in name
        }
        described = [self._encoder.tower_id, tensors, tokens[start:end].tolist()]
        digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).digest()
        layout = _Layout(text, tokens[start:end].copy(), shifts, digest)
        self._layouts.put(key, layout, 256 + len(layout.tokens))
        self._inputs.put(key, inputs, sum(map(_bytes_of, inputs.values())))
        return layout

    def _process(self, image: Image, options: str) -> tuple[Inputs, str]:
        """Return the inputs for an image, and the text that replaces its token."""
        pixels, text = image.decode(), self.tokenizer.render_chat(_ONE_IMAGE)
        try:
            with self._lock:  # Its tokenizer changes its own settings in each call.
                inputs = self.call_stock(text, [pixels], json.loads(options), with_offsets=True)
        except Exception as error:
            raise InvalidArgumentError(
                f"the model's processor rejects an image: {error}"
            ) from error
        if not (offsets := inputs.pop("text_replacement_offsets", None)) or len(offsets[0]) != 1:
            raise UnsupportedModelError("its processor does not tell the tokens of each image")
        return inputs, offsets[0][0]["replacement"]

    def call_stock(
        self, text: str, pixels: list[Any], options: Mapping[str, Any], with_offsets: bool = False
    ) -> Inputs:
        """Run the processor on one prompt, whose text has all its special tokens."""
        more = {"return_text_replacement_offsets": True} if with_offsets else {}
        output = self.stock(
            text=[text],
            images=[pixels],
            add_special_tokens=False,
            images_kwargs={**options, "return_tensors": "pt"},
            **more,
        )
        offsets = output.pop("text_replacement_offsets", None)
        inputs = dict(output.convert_to_tensors("pt"))
        return inputs | {"text_replacement_offsets": offsets} if with_offsets else inputs

    def _place(
        self, tokens: NDArray[np.int64], images: list[Image], layouts: list[_Layout], options: str
    ) -> tuple[PromptImage, ...]:
        """Give the prompt's placeholders to the images, in order."""
        remaining, placed = np.flatnonzero(tokens == self._encoder.placeholder), []
        for image, layout in zip(images, layouts, strict=True):
            count = np.count_nonzero(layout.tokens == self._encoder.placeholder)
            own, remaining = remaining[:count], remaining[count:]
            if len(own) < count or not np.array_equal(tokens[own[0] : own[-1] + 1], layout.tokens):
                break
            media = Media(int(own[0]), int(own[-1]) + 1, layout.digest)
            placed.append(PromptImage(image, options, media, own))
        if len(remaining) or len(placed) < len(images):
            raise InvalidArgumentError("the prompt's image tokens do not match its images")
        return tuple(placed)


@contextmanager
def blaming(image: Image) -> Iterator[None]:
    """Put an error of the model's own code down to an image, since others have passed the check."""
    try:
        yield
    except (KVGroveError, torch.OutOfMemoryError):
        raise
    except (LookupError, RuntimeError, ValueError) as error:
        if _DEVICE_FAULT.search(str(error)):
            raise
        width, height = image.size
        raise RejectedImageError(
            f"the model rejects an image of {width} x {height} pixels, as its processor gives it: "
            f"{error}"
        ) from error


def _runs(positions: NDArray[np.intp]) -> list[tuple[int, int]]:
    """Return the start and end of each run of consecutive positions."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


def _position_shifts(
    images: tuple[PromptImage, ...], layouts: list[_Layout]
) -> NDArray[np.int32] | None:
    if (first := layouts[0].position_shifts) is None:
        return None
    shifts = np.zeros((len(first), images[-1].media.end + 1), np.int32)
    for image, layout in zip(images, layouts, strict=True):
        assert layout.position_shifts is not None
        shifts[:, image.media.start : image.media.end] += layout.position_shifts[:, :-1]
        shifts[:, image.media.end :] += layout.position_shifts[:, -1:]
    return shifts


def _describe(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return tensor_digest(torch.as_tensor(value))
    return repr(value)


def _bytes_of(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes_of, value))
    return getattr(value, "nbytes", 0)
