"""Encodes the images that a step reaches, and keeps their features for later steps."""

from collections.abc import Sequence
from functools import partial

import torch

from kvgrove.batch import NewRequest, ScheduledSequence
from kvgrove.cache.forward import ForwardStep
from kvgrove.images import PromptImage
from kvgrove.lora.layers import LoRAWorker
from kvgrove.models.image_support import ImageSupport
from kvgrove.models.vision import SequenceImages, add_images


class EncoderRunner:
    """The tower runs for an image only when a step computes some of its tokens."""

    def __init__(self, support: ImageSupport, lora: LoRAWorker) -> None:
        self._support = support
        self._lora = lora
        self.requests: dict[int, NewRequest] = {}
        """Those that have images."""

        self._current: dict[int, tuple[PromptImage, torch.Tensor]] = {}
        """The image of each request's last chunk. The next must find it, whatever was evicted."""

    def add(self, request: NewRequest) -> None:
        if request.images is not None:
            self.requests[request.request_id] = request

    def remove(self, request_id: int) -> None:
        self.requests.pop(request_id, None)
        self._current.pop(request_id, None)

    def prepare(self, step: ForwardStep, sequences: Sequence[ScheduledSequence]) -> None:
        found, row = [], 0
        for seq in sequences:
            if (request := self.requests.get(seq.sample_id[0])) and request.images:
                rows, features = range(row, row + seq.num_rows), partial(self._features, request)
                found.append(SequenceImages(rows, request.images, features))
            row += seq.num_rows
        add_images(step, found, self._support.encoder)
        for seq in sequences if self._current else ():
            if seq.samples:
                self._current.pop(seq.sample_id[0], None)

    def _features(self, request: NewRequest, image: PromptImage) -> torch.Tensor:
        current = self._current.get(request.request_id)
        if current is None or current[0] is not image:
            towers = self._lora.with_towers(request.adapter, self._support.encoder.module)
            features = self._support.features(image, request.salt, towers)
            current = self._current[request.request_id] = image, features
        return current[1]
