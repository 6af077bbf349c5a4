"""What `adapter_config.json` says.

PEFT keeps gaining variants of LoRA, each behind a config field that is off by default. A field that
is not known here must therefore be off.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from kvgrove import checks
from kvgrove.errors import AdapterLoadError, UnsupportedAdapterError

T = TypeVar("T")

_HONOURED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("use_dora", "target_parameters", "modules_to_save", "trainable_token_indices"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    "fan_in_fan_out",  # It describes the base weight. The factors are the same either way.
}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
}
_PLAIN_VALUES = {
    "bias": ("none",),
    # The others rewrite the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_OFF: tuple[object, ...] = (None, False, [], {})


class PeftConfig:
    """Which modules an adapter is for, and the rank and scale of each. Paths are as it has them."""

    def __init__(self, fields: object) -> None:
        config: dict[str, Any] = checks.instance("adapter_config.json", fields, dict)
        if (kind := config.get("peft_type")) != "LORA":
            raise UnsupportedAdapterError(
                f"its peft_type is {kind!r}, and only 'LORA' is supported"
            )
        for name, value in config.items():
            is_plain = value in _PLAIN_VALUES.get(name, _OFF)
            if not (is_plain or name in _HONOURED or name in _WITHOUT_EFFECT):
                raise UnsupportedAdapterError(f"{name}={value!r} is not supported")
        self._rank, self._alpha = config.get("r", 8), config.get("lora_alpha", 8)
        self._ranks = _patterns(config, "rank_pattern")
        self._alphas = _patterns(config, "alpha_pattern")
        self._is_stabilized = _flag(config, "use_rslora")
        self.is_dora = _flag(config, "use_dora")
        self.ties_weights = _flag(config, "ensure_weight_tying")
        self.release = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version")))[:2]))
        """That of the PEFT that saved it. Releases before 0.18 do not say."""

        self._parameters = _names(config, "target_parameters")
        self._saved = _names(config, "modules_to_save")
        self._tokens = config.get("trainable_token_indices")
        self._targets = _modules(config, "target_modules")
        self._excluded = _modules(config, "exclude_modules")
        self._layers = [
            checks.integer("each of layers_to_transform", layer)
            for layer in _listed(config.get("layers_to_transform"))
        ]
        self._layer_lists = [
            _regex("layers_pattern", name) for name in _listed(config.get("layers_pattern") or None)
        ]

    def rank(self, path: str) -> int:
        return checks.integer("r", _override(self._ranks, path, self._rank), 1)

    def scale(self, path: str) -> float:
        alpha = checks.real("lora_alpha", _override(self._alphas, path, self._alpha))
        return alpha / (math.sqrt(self.rank(path)) if self._is_stabilized else self.rank(path))

    def allows(self, path: str) -> bool:
        """Return whether the module may have weights."""
        is_default = self._targets is None and not self._parameters
        is_named = is_default or self._targets == "all-linear" or _matches(self._targets, path)
        is_excluded = _matches(self._excluded, path) or self.saves(path)
        return is_named and not is_excluded and self._is_in_layers(path)

    def requires(self, path: str) -> bool:
        """Return whether it must."""
        return not self._layers and _matches(self._targets, path) and self.allows(path)

    def targets_parameter(self, path: str) -> bool:
        return _matches(self._parameters, path)

    def saves(self, path: str) -> bool:
        """Return whether the module is one of `modules_to_save`, or lies in one."""
        return any(f".{name}." in f".{path}." for name in self._saved)

    def token_ids(self, path: str, is_input_embedding: bool) -> list[int] | None:
        """Return the module's `trainable_token_indices`, if it has any."""
        name, ids = "trainable_token_indices", self._tokens if is_input_embedding else None
        if isinstance(self._tokens, dict):
            ids = next((own for key, own in self._tokens.items() if _matches([key], path)), None)
        if ids is None:
            return None
        return [checks.integer(f"each of {name}", id_) for id_ in checks.instance(name, ids, list)]

    def _is_in_layers(self, path: str) -> bool:
        """Apply `layers_to_transform`. As in PEFT, it does not limit a pattern or a full path."""
        if not self._layers or not isinstance(self._targets, list) or path in self._targets:
            return True
        for name in self._layer_lists or ["[^.]*"]:
            if found := re.search(rf"(?:^|\.)(?:{name})\.(?P<layer>\d+)\.", path):
                return int(found["layer"]) in self._layers
        return False


def _flag(config: Mapping[str, Any], name: str) -> bool:
    return checks.instance(name, config.get(name) or False, bool)


def _names(config: Mapping[str, Any], name: str) -> list[str]:
    names = checks.instance(name, config.get(name) or [], list)
    return [checks.instance(f"each of {name}", each, str) for each in names]


def _listed(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _regex(name: str, value: object) -> str:
    try:
        return re.compile(checks.instance(name, value, str)).pattern
    except re.error as error:
        raise AdapterLoadError(f"{name} has the bad pattern {value!r}: {error}") from None


def _patterns(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    patterns = checks.instance(name, config.get(name) or {}, dict)
    return {_regex(name, key): value for key, value in patterns.items()}


def _modules(config: Mapping[str, Any], name: str) -> str | list[str] | None:
    if isinstance(modules := config.get(name), list):
        return _names(config, name)
    return None if modules is None else _regex(name, modules)


def _override(patterns: Mapping[str, T], path: str, default: T) -> T:
    found = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", path))
    return next(found, patterns.get(path, default))


def _matches(modules: str | list[str] | None, path: str) -> bool:
    """Return whether a path matches a regular expression, or ends in one of a list of names."""
    if isinstance(modules, str):
        return re.fullmatch(modules, path) is not None
    return any(f".{path}".endswith(f".{suffix}") for suffix in modules or ())
