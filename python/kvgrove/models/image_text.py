"""The parts of an image-text model: its language model, and the towers that feed it."""

import re
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def auto_class(config: "PreTrainedConfig") -> Any:
    """Return the auto class that builds a config's language model, or `None` if none does."""
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None


def tower_paths(module: "PreTrainedModel") -> list[str]:
    """Return the paths of the encoders of images and sound, which text never runs."""
    config = module.config
    kinds = tuple(
        type(part)
        for name in config.sub_configs
        if re.search("vision|visual|audio", name) and (part := getattr(config, name, None))
    )
    paths: list[str] = []
    for path, part in module.named_modules():
        is_inside = any(path.startswith(f"{tower}.") for tower in paths)
        if isinstance(getattr(part, "config", None), kinds) and not is_inside:
            paths.append(path)
    return paths


def language_modules(module: "PreTrainedModel") -> list[torch.nn.Module]:
    """Return all submodules but those of the towers."""
    towers = tuple(f"{path}." for path in tower_paths(module))
    return [part for path, part in module.named_modules() if not f"{path}.".startswith(towers)]


def remove_towers(module: "PreTrainedModel") -> tuple[str, ...]:
    """Remove the towers, and return the prefixes of their weights, which updates then skip."""
    paths = tower_paths(module)
    ignored = set(module._keys_to_ignore_on_load_unexpected or ())  # noqa: SLF001
    for path in paths:
        parent, _, name = path.rpartition(".")
        setattr(module.get_submodule(parent), name, None)
        ignored.add(rf"(^|\.){name}\.")  # A checkpoint may have it under another parent.
        vars(module)["_keys_to_ignore_on_load_unexpected"] = ignored
    return tuple(f"{path}." for path in paths)


def takes_images(config: "PreTrainedConfig") -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def decoder_of(module: "PreTrainedModel") -> torch.nn.Module:
    """Return the innermost model of the text, which runs its layers on embeddings."""
    from transformers import PreTrainedModel

    kind = type(module.config.get_text_config())
    models = (part for part in module.modules() if isinstance(part, PreTrainedModel))
    return [part for part in models if type(part.config) is kind][-1]


def graft_language_model(
    whole: "PreTrainedModel", text: "PreTrainedModel"
) -> dict[str, torch.nn.Module]:
    """Put a causal model in place of the language model of `whole`. Return the other parts."""
    decoder = decoder_of(text)
    by_type: dict[type, torch.nn.Module] = {type(text): text, type(decoder): decoder}
    others: dict[str, torch.nn.Module] = {}

    def visit(parent: torch.nn.Module, prefix: str) -> None:
        for name, part in list(parent.named_children()):
            if type(part) in by_type or name == "lm_head":
                setattr(parent, name, by_type.get(type(part), text.get_output_embeddings()))
            elif any(type(inner) in by_type for inner in part.modules()):
                visit(part, f"{prefix}{name}.")
            else:
                others[prefix + name] = part

    visit(whole, "")
    return others
