"""Runs a model's own vision tower, and hands what that gives to its language model.

An image-text model's `forward` encodes its images, puts the result in place of their placeholders'
embeddings, and calls its decoder. To encode an image, that `forward` runs on a short prompt and is
stopped at the decoder. To use the result, a step runs the same `forward` on text alone, and a hook
on the decoder puts the rows in.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.cache.forward import ForwardStep
from kvgrove.errors import ModelError, UnsupportedModelError
from kvgrove.images import PromptImage, PromptImages
from kvgrove.kernels.sparse import Slots, read_kv
from kvgrove.models.image_text import decoder_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEEPSTACK, DEEPSTACK_MASK = "deepstack_visual_embeds", "visual_pos_masks"
"""Qwen3-VL's decoder adds further features to an image's rows after each of its first layers."""


class _ReachedDecoder(Exception):
    pass


class VisionEncoder:
    """`module` is a stock copy of the whole model, which shares the weights and nothing else.

    `tower_id` stands for the tower's weights where the model's own id does not cover them.
    """

    def __init__(self, module: "PreTrainedModel", tower_id: str) -> None:
        from transformers import PreTrainedModel

        for part in module.modules():  # A config passes this on to its parts, so they come later.
            if isinstance(part, PreTrainedModel):
                name = "sdpa" if part._supports_sdpa else "eager"  # noqa: SLF001
                part.config._attn_implementation = name  # noqa: SLF001
        self.module = module
        self.tower_id = tower_id
        self.placeholder: int = module.config.image_token_id
        self._rope_index = getattr(module.base_model, "get_rope_index", None)
        self._parameters = {
            name
            for owner in (module, module.base_model)
            for name in inspect.signature(owner.forward).parameters
        }
        self.bidirectional_layers: frozenset[int] = frozenset()
        """The layers in which an image's tokens all see each other. `check_images` finds them."""

    @property
    def has_position_axes(self) -> bool:
        return self._rope_index is not None

    def positions(self, inputs: dict[str, Any]) -> NDArray[np.int64] | None:
        """Return a prompt's rotary positions, `[axes, tokens]`, if the model has several axes."""
        if self._rope_index is None:
            return None
        names = inspect.signature(self._rope_index).parameters.keys() & inputs.keys()
        positions, _ = self._rope_index(**{name: inputs[name] for name in names})
        return np.asarray(positions[:, 0].cpu())

    def encode(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Return `[levels, placeholders, width]` on the host: embeddings, then any deepstack."""
        given = self.decoder_arguments(inputs)
        embeddings = given["inputs_embeds"][0]
        rows = (inputs["input_ids"][0] == self.placeholder).to(embeddings.device)
        further = [level.to(embeddings) for level in given.get(DEEPSTACK) or ()]
        return torch.stack([embeddings[rows], *further]).cpu()

    def decoder_arguments(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Run the model as far as its decoder, and return what that was to be called with."""
        with self.watching_decoder(stops=True) as given:
            self.run(inputs)
        return given

    @contextmanager
    def watching_decoder(self, stops: bool) -> Iterator[dict[str, Any]]:
        """Give a dict that gets the decoder's arguments."""
        given: dict[str, Any] = {}

        def note(_module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given.update({f"argument {index}": value for index, value in enumerate(args)} | kwargs)
            if stops:
                raise _ReachedDecoder

        hook = decoder_of(self.module).register_forward_pre_hook(note, with_kwargs=True)
        with hook, suppress(_ReachedDecoder):
            yield given

    def run(self, inputs: dict[str, Any], **options: Any) -> Any:
        """Call the stock model with a processor's output."""
        module = self.module

        def moved(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            dtype: Any = module.get_input_embeddings().weight.dtype
            return value.to(module.device, dtype if value.is_floating_point() else None)

        known = {name: moved(value) for name, value in inputs.items() if name in self._parameters}
        with torch.inference_mode():
            return module(**known, use_cache=False, **options)


class BidirectionalRun(NamedTuple):
    """Tokens of a step's row that see each other: those from position `start` to `end`."""

    row: int
    first_token: int
    start: int
    end: int


class StepImages(NamedTuple):
    """What images change in one step."""

    tokens: torch.Tensor
    """The ascending indices of the placeholders."""

    features: torch.Tensor
    """`[levels, placeholders, width]`."""

    positions: torch.Tensor | None
    """`[axes, tokens]`, if the model has several."""

    runs: list[BidirectionalRun]
    bidirectional_layers: frozenset[int]


class SequenceImages(NamedTuple):
    """The images of a sequence that has the step's `rows`, and a way to get their features."""

    rows: range
    prompt: PromptImages
    features: Callable[[PromptImage], torch.Tensor]


def add_images(
    step: ForwardStep, sequences: Iterable[SequenceImages], encoder: VisionEncoder
) -> None:
    """Give a step its images and its rotary positions. Call this before any tensor is read."""
    metadata, shifts = step.metadata, None
    indices, features, runs = [], [], []
    for rows, prompt, features_of in sequences:
        first, last = map(int, metadata.query_starts[[rows.start, rows.stop]])
        positions = metadata.positions[first:last]
        if (own := prompt.position_shifts) is not None:
            if shifts is None:
                shifts = np.zeros((len(own), len(metadata.tokens)), np.int64)
            shifts[:, first:last] = own.take(positions, axis=1, mode="clip")
        # Beams and drafts come after the prompt, so before its end the positions are consecutive.
        if (start := int(positions[0])) >= prompt.images[-1].media.end:
            continue
        end = start + len(positions)
        for image in prompt.images:
            low, high = image.placeholders.searchsorted([start, end])
            if low < high:
                indices.append(image.placeholders[low:high] - start + first)
                features.append(features_of(image)[:, low:high])
        for run_start, run_end in prompt.bidirectional:
            if run_start < end < run_end:
                raise ModelError("a step ends inside an image whose tokens see each other")
            if start < run_end <= end:
                begin = max(start, run_start)
                runs.append(BidirectionalRun(rows.start, first + begin - start, begin, run_end))
    if shifts is not None:  # In text, all axes are alike.
        step.metadata = metadata._replace(position_shifts=shifts[0])
    if indices:
        device = encoder.module.device
        step.images = StepImages(
            torch.from_numpy(np.concatenate(indices)).to(device),
            torch.cat(features, dim=1).to(device),
            None if shifts is None else torch.from_numpy(metadata.positions + shifts).to(device),
            runs,
            encoder.bidirectional_layers,
        )


_step: ContextVar[ForwardStep | None] = ContextVar("step", default=None)


class ImageInputs:
    """Puts a step's images into the arguments of the decoder of `module`."""

    def __init__(self, module: "PreTrainedModel", encoder: VisionEncoder) -> None:
        self._encoder = encoder
        self.has_position_axes = encoder.has_position_axes
        decoder_of(module).register_forward_pre_hook(self._insert, with_kwargs=True)

    @contextmanager
    def of(self, step: ForwardStep) -> Iterator[None]:
        outer = _step.set(step)
        try:
            yield
        finally:
            _step.reset(outer)

    def _insert(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        if (step := _step.get()) is None:
            return None
        if self.has_position_axes:
            kwargs["position_ids"] = step.rotary_positions[None]
        images: StepImages | None = step.images
        if images is None:
            return args, kwargs
        if (embeddings := kwargs.get("inputs_embeds")) is None:
            embeddings = decoder.get_input_embeddings()(kwargs["input_ids"])
        kwargs["input_ids"] = None
        kwargs["inputs_embeds"] = embeddings.index_copy(1, images.tokens, images.features[:1])
        if images.positions is not None:
            kwargs["position_ids"] = images.positions[:, None]
        if len(images.features) > 1:
            mask = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool)
            kwargs[DEEPSTACK_MASK] = mask.index_fill_(1, images.tokens, True)
            kwargs[DEEPSTACK] = list(images.features[1:])
        return args, kwargs


def attend_bidirectional(
    step: ForwardStep, layer: int, q: torch.Tensor, options: dict[str, Any], output: torch.Tensor
) -> None:
    """Replace the causal `output` of each bidirectional run. The layer has stored its K and V.

    They are read from the cache, so a run may begin in a prefix hit: what lies there was computed
    together with the rest of the same image.
    """
    if layer not in step.images.bidirectional_layers:
        return
    if options.get("softcap") or options.get("s_aux") is not None:
        raise UnsupportedModelError("its images attend both ways, with a softcap or sinks")
    pages, table = step.planned(layer)[1].pages, step.block_table(layer)
    size, kv_heads = pages.tokens_per_block, pages.num_heads
    groups = q.shape[1] // kv_heads
    for row, first_token, start, end in step.images.runs:
        oldest = max(0, start - pages.window + 1) if pages.window else 0
        seen = torch.arange(oldest, end, device=q.device)
        slots = Slots(table[row, seen[None] // size].long(), seen[None] % size)
        k, v = (part.to(q.dtype) for part in read_kv(pages, slots))
        mask = None
        if pages.window:
            mask = (seen > seen[start - oldest :, None] - pages.window).repeat(groups, 1)
        # The heads that share a KV head become further queries of it, so K and V need no copies.
        tokens = slice(first_token, first_token + end - start)
        queries = q[tokens].transpose(0, 1).reshape(kv_heads, -1, q.shape[2])
        result = torch.nn.functional.scaled_dot_product_attention(
            queries[None], k, v, mask, scale=options.get("scaling")
        )
        output[tokens] = result.reshape(q.shape[1], end - start, -1).transpose(0, 1)
