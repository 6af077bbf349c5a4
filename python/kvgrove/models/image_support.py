"""What a model that takes images has beside its language model, and how that is loaded.

Nothing here can keep a model from serving text. A failure becomes the reason that images are
refused with.
"""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kvgrove.errors import (
    ArgumentTypeError,
    DeviceError,
    InvalidArgumentError,
    ModelLoadError,
    UnsupportedModelError,
)
from kvgrove.images import PromptImage
from kvgrove.models import loader
from kvgrove.models.determinism import IMAGE_REFUSAL
from kvgrove.models.hf import TransformersModel
from kvgrove.models.identity import ModelDigest, json_digest, tensor_digests
from kvgrove.models.image_check import check_images, noise_image
from kvgrove.models.image_processor import ImageProcessor, Salt, blaming
from kvgrove.models.image_text import graft_language_model, takes_images
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.models.vision import ImageInputs, VisionEncoder
from kvgrove.models.weights import shallow_copy
from kvgrove.params import Chat
from kvgrove.utils import LRUCache, needing

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_FEATURE_CACHE_BYTES = 512 << 20
_TRIAL_SIZE = 2048, 2048


class ImageSupport:
    """A model's processor and tower. Only the runner's thread may call the methods."""

    def __init__(self, encoder: VisionEncoder, processor: ImageProcessor) -> None:
        self.encoder = encoder
        self.processor = processor
        self.is_checked = False
        self._features = LRUCache[torch.Tensor](_FEATURE_CACHE_BYTES)

    def check(self, model: TransformersModel) -> None:
        """Compare with stock, once. This waits for the first image, since it runs the tower."""
        if not self.is_checked:
            with _refusing_images(model), loader.checking(model.name):
                check_images(model, self.encoder, self.processor)
            self.is_checked = True

    def features(
        self, image: PromptImage, salt: Salt, adapted: tuple[str, Any] | None = None
    ) -> torch.Tensor:
        """Return an image's features. They are kept on the host, for a hit that ends inside it.

        `adapted` has the digest of an adapter's tower weights, and the model with those weights.
        """
        encoder, adapter = self.encoder, None
        if adapted is not None:
            encoder = copy.copy(encoder)
            adapter, encoder.module = adapted
        if (features := self._features.get(key := (salt, adapter, image.media.digest))) is None:
            with blaming(image.image):
                features = encoder.encode(self.processor.tower_inputs(image, salt))
            if features.isfinite().all():
                self._features.put(key, features, features.nbytes)
        return features

    def forget_features(self) -> None:
        """Note that the weights have changed."""
        self._features.clear()

    def run_trial(self, model: TransformersModel) -> None:
        """Take the memory that the check and a large image need, so that the pool leaves it."""
        self.check(model)
        if model.image_refusal is None:
            chat = Chat([{"role": "user", "content": [noise_image(*_TRIAL_SIZE)]}])
            with suppress(InvalidArgumentError):
                text = self.processor.tokenizer.render_chat(chat)
                [image] = self.processor.encode(chat, text, None, None)[1].images
                self.encoder.encode(self.processor.tower_inputs(image, None))


def load_processor(source: object, revision: str | None = None) -> Any:
    """Return the processor of a name or a folder, or a copy of one that is loaded."""
    if source is None:
        return None
    from transformers import AutoProcessor, ProcessorMixin

    if isinstance(source, ProcessorMixin):
        return copy.deepcopy(source)
    if not isinstance(source, str | os.PathLike):
        found = type(source).__name__
        raise ArgumentTypeError(
            f"processor must be a name, a folder or a transformers processor, not {found}"
        )
    name = loader.locate(source)
    with loader.reading(f"the processor of {name}"):
        if not any(loader.find_file(name, revision, file) for file in _PROCESSOR_FILES):
            raise FileNotFoundError(f"it has no {' or '.join(_PROCESSOR_FILES)}")
        try:
            return AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
        except (ImportError, ValueError):
            with needing("images"):  # transformers' own message may not name what is missing.
                __import__("PIL"), __import__("torchvision")
            raise


def add_image_support(
    model: TransformersModel,
    tokenizer: Tokenizer | None,
    source: object,
    revision: str | None,
    processor: Any,
    options: Mapping[str, Any],
    chat_template: str | None,
    language_model_only: bool,
) -> Tokenizer | None:
    """Let a model take images if it can. Return the tokenizer for text, which may gain a template.

    `source` is what the model was loaded from. Without a `processor`, it gets the one there.
    """
    name = loader.locate(source) if isinstance(source, str | os.PathLike) else None
    config = model.stock.config if name is None else loader.read_config(name, revision)
    if not takes_images(config):
        return tokenizer
    if tokenizer and tokenizer.describe()["chat_template"]:
        tokenizer = _with_bos(tokenizer)  # Text gets the same tokens whether or not images work.
    if language_model_only:
        model.image_refusal = "it was loaded with language_model_only"
        return tokenizer
    parts = None
    with _refusing_images(model):
        if (processor := processor or load_processor(name, revision)) is None:
            raise ModelLoadError("a loaded model needs from_pretrained(model, processor=...)")
        with loader.checking(model.name):
            for_images = _with_template(tokenizer, processor, chat_template)
            if tokenizer and not tokenizer.describe()["chat_template"]:
                tokenizer = for_images
            if model.is_deterministic:
                model.image_refusal = IMAGE_REFUSAL
                return tokenizer
            if name is None or type(config) is type(model.stock.config):
                encoder = VisionEncoder(shallow_copy(model.stock), tower_id="")
            else:
                encoder = _add_towers(model, name, revision, config)
            parts = processor, for_images, encoder
            model.image_inputs = ImageInputs(model.module, encoder)
    if parts is not None and model.image_inputs is not None:
        model.images = ImageSupport(encoder, ImageProcessor(*parts, options))
        model.image_refusal = None
    return tokenizer


@contextmanager
def _refusing_images(model: TransformersModel) -> Iterator[None]:
    try:
        yield
    except DeviceError:  # Lack of memory may pass, and has other remedies.
        raise
    except (ModelLoadError, UnsupportedModelError) as error:
        model.image_refusal = str(error).removeprefix(f"cannot run {model.name}: ")


def _with_template(tokenizer: Tokenizer | None, processor: Any, template: str | None) -> Tokenizer:
    """Return a tokenizer that writes a chat as the processor's `apply_chat_template` does."""
    token = getattr(processor, "image_token", None)
    if tokenizer is None or token not in tokenizer.control_ids:
        raise UnsupportedModelError("its tokenizer has no special token for an image")
    template = template or processor.chat_template or tokenizer.describe()["chat_template"]
    if not template:
        raise UnsupportedModelError("it has no chat template: give the engine a chat_template")
    template = template["default"] if isinstance(template, dict) else template
    return _with_bos(tokenizer.configured(template, None, None))


def _with_bos(tokenizer: Tokenizer) -> Tokenizer:
    """Unlike a tokenizer, a processor adds the BOS token that a chat template leaves out."""
    described = tokenizer.describe()
    bos, template = tokenizer.control_ids.get(described["bos_token"]), described["chat_template"]
    if isinstance(template, str) and bos in tokenizer.encode("")[:1]:
        with suppress(InvalidArgumentError):  # A template may take no such chat.
            if tokenizer.encode_chat([{"role": "user", "content": "a"}])[:1] != [bos]:
                return tokenizer.configured("{{ bos_token }}" + template, None, None)
    return tokenizer


def _add_towers(
    model: TransformersModel, name: str, revision: str | None, config: Any
) -> VisionEncoder:
    """Load the rest of a checkpoint of which transformers' causal class has only read the text.

    The language model keeps the names and the id that it has alone, so its adapters, its weights'
    updates and its stored blocks hold with and without the towers.
    """
    from transformers import AutoModelForImageTextToText
    from transformers.utils import logging

    text = config.get_text_config()
    layers, text.num_hidden_layers = text.num_hidden_layers, 0
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would list every layer's weights as unexpected.
    try:
        whole, _ = loader.read_module(
            name, revision, config, model.device, model.dtype, auto=AutoModelForImageTextToText
        )
    finally:
        logging.set_verbosity(verbosity)
    whole.config.get_text_config().num_hidden_layers = layers
    described = whole.config.to_dict()
    towers = graft_language_model(whole, shallow_copy(model.stock))
    for path, tower in towers.items():  # Updates find them there.
        model.module.set_submodule(path, tower)
    model.digest = digest = _DigestWithTowers(model, towers)
    settings = {key: value for key, value in described.items() if key != "_name_or_path"}
    return VisionEncoder(whole.eval(), json_digest([digest.loaded_towers, repr(settings)]))


class _DigestWithTowers(ModelDigest):
    """Images' digests cover the towers as they were loaded. This covers any change since."""

    def __init__(self, model: TransformersModel, towers: dict[str, torch.nn.Module]) -> None:
        super().__init__(model.stock, model.model_id, model.digest.suffix)
        self._towers = towers
        self._current: str | None = None
        self.loaded_towers = self._of_towers()

    def __call__(self) -> str:
        is_changed = (towers := self._of_towers()) != self.loaded_towers
        return super().__call__() + f"+{towers}" * is_changed

    def reset(self, checkpoint: str | None = None) -> None:
        super().reset(checkpoint)
        self._current = None

    def _of_towers(self) -> str:
        self._current = self._current or json_digest(
            [tensor_digests(tower.state_dict()) for tower in self._towers.values()]
        )
        return self._current
