"""A chat's images: their limits, their decoding, and their places in a prompt."""

import base64
import binascii
import hashlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove.cache.inputs import Media
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError, KVGroveError
from kvgrove.utils import needing

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGES = 100
MAX_IMAGE_PIXELS = 1 << 26
MAX_CHAT_PIXELS = 1 << 28

MAX_ASPECT_RATIO = 200
"""A processor that scales the shorter side up would make a thinner image huge."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
"""Pillow reads many more, and starts other programs for some of them."""

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

ImageDetail = Literal["auto", "high", "original"]
"""The model's processor decides an image's size, so a request for a low one is refused."""


class RejectedImageError(InvalidArgumentError):
    """The model's own code cannot take an image. It is the caller's error, even inside a step."""


@dataclass(frozen=True, slots=True)
class Image:
    """An image that nobody can change: the bytes of a file, or a copy of a Pillow image."""

    size: tuple[int, int]
    digest: str
    source: "bytes | PIL.Image.Image" = field(repr=False, compare=False)

    def decode(self) -> "PIL.Image.Image":
        """Return new pixels. A file's are upright and in RGB, as transformers loads them."""
        from PIL import Image, ImageOps

        if not isinstance(self.source, bytes):
            return self.source.copy()
        with _reading("an image"):
            pixels = ImageOps.exif_transpose(_open(self.source))
            if pixels.mode == "I;16":  # Converting it would clip nearly all of it to white.
                pixels = Image.fromarray((np.asarray(pixels) >> 8).astype(np.uint8))
            elif pixels.mode == "P":  # Pillow warns if a palette's transparency is dropped at once.
                pixels = pixels.convert("RGBA")
            return pixels.convert("RGB")


class PromptImage(NamedTuple):
    """An image, and the tokens that stand for it in a prompt."""

    image: Image

    options: str
    """The processor's arguments, in JSON."""

    media: Media

    placeholders: NDArray[np.intp]
    """The positions whose embeddings come from the tower. Separators may lie between them."""


class PromptImages(NamedTuple):
    """The images of a prompt, in order."""

    images: tuple[PromptImage, ...]

    position_shifts: NDArray[np.int32] | None
    """`[axes, n]`: what each axis adds to a position for its rotation, if the model has several.
    The last column holds for all later positions too."""

    bidirectional: tuple[tuple[int, int], ...]
    """The start and end of each run of tokens that see each other. No step may end inside one."""

    @property
    def media(self) -> tuple[Media, ...]:
        return tuple(image.media for image in self.images)


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def image_parts(messages: object) -> Iterator[Any]:
    """Yield the image parts of messages, which need not have been checked."""
    for message in messages if isinstance(messages, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        yield from filter(is_image_part, content if isinstance(content, list | tuple) else ())


def without_images(messages: Any) -> Any:
    """Return the messages with nothing but its type in each image part, as templates take it."""

    def stripped(message: Any) -> Any:
        if not any(image_parts([message])):
            return message
        parts = [{"type": "image"} if is_image_part(part) else part for part in message["content"]]
        return {**message, "content": parts}

    return list(map(stripped, messages)) if any(image_parts(messages)) else messages


def read_images(parts: Sequence[Mapping[str, Any]]) -> list[Image]:
    """Return the images of content parts. No pixel is read until all have passed the limits."""
    if len(parts) > MAX_IMAGES:
        raise InvalidArgumentError(f"a chat may have {MAX_IMAGES} images, not {len(parts)}")
    sources, sizes = [], []
    for index, part in enumerate(parts):
        with _reading(name := f"image {index}"):
            sources.append(source := _source_of(name, part))
            sizes.append(_open(source).size if isinstance(source, bytes) else source.size)
        _check_size(name, *sizes[-1])
    if (pixels := sum(width * height for width, height in sizes)) > MAX_CHAT_PIXELS:
        raise InvalidArgumentError(
            f"the chat's images have {pixels:,} pixels, above the limit of {MAX_CHAT_PIXELS:,}"
        )
    images = []
    for index, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        with _reading(f"image {index}"):
            images.append(source if isinstance(source, Image) else _copy(source, size))
    return images


def _source_of(name: str, part: Mapping[str, Any]) -> "Image | bytes | PIL.Image.Image":
    import PIL.Image

    # The rows of a data set have the keys of every kind of part, with None in those of the others.
    keys = [key for key, value in part.items() if key != "type" and value is not None]
    if keys not in (["image"], ["url"], ["image_url"], ["base64"], ["path"]):
        raise InvalidArgumentError(f"{name} needs one of 'image', 'url' and 'base64', not {keys}")
    source = part[keys[0]]
    if isinstance(source, Mapping) and source.keys() - {"detail"} == {"url"}:
        detail = source.get("detail") or "auto"
        checks.choice(f"the detail of {name}", detail, *get_args(ImageDetail))
        source = source["url"]
    if isinstance(source, Image | PIL.Image.Image):
        return source
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str):
        raise ArgumentTypeError(
            f"{name} must be a Pillow image, the bytes of a file or a data URL, not "
            f"{type(source).__name__}"
        )
    if not (header := _DATA_URL.match(source)) and keys != ["base64"]:
        raise InvalidArgumentError(
            f"{name} must be a data URL in base64, since no path is read and no URL is fetched"
        )
    text = "".join(source[header.end() if header else 0 :].split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise InvalidArgumentError(f"{name} is not valid base64") from None


def _open(data: bytes) -> "PIL.Image.Image":
    """Read a file's header, and none of its pixels."""
    import PIL.Image

    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ValueError(f"it has more pixels than the limit of {MAX_IMAGE_PIXELS:,}") from None


def _check_size(name: str, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise InvalidArgumentError(
            f"{name} has {width} x {height} pixels, but the limit is 1 to {MAX_IMAGE_PIXELS:,}"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidArgumentError(
            f"{name} has {width} x {height} pixels, but one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other"
        )


def _copy(source: "bytes | PIL.Image.Image", size: tuple[int, int]) -> Image:
    if isinstance(source, bytes):
        return Image(size, "file-" + hashlib.sha256(source).hexdigest(), source)
    pixels = source.copy()
    # Of all that an image may carry, a processor can see only these. A palette may have alpha.
    palette = pixels.palette and (pixels.palette.mode, pixels.getpalette(None))
    pixels.info = {key: value for key, value in pixels.info.items() if key == "transparency"}
    digest = hashlib.sha256(repr((pixels.mode, size, palette, pixels.info)).encode())
    digest.update(pixels.tobytes())
    return Image(size, digest.hexdigest(), pixels)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Give one type to the errors of Pillow's decoders, which have none in common."""
    try:
        with needing("images"):
            yield
    except KVGroveError:
        raise
    except Exception as error:
        raise InvalidArgumentError(f"cannot read {name}: {error}") from error
