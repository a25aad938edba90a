"""Read the settings of params.yaml into typed, checked dataclasses."""

import dataclasses
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.backends.settings import check_settings
from ptqflow.backends.targets import TARGETS, TargetName
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.files.text import read_yaml
from ptqflow.data.loader import Loader
from ptqflow.data.model_config.auto import AutoRecipe, auto_recipe, is_auto
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import Recipe, load_recipe
from ptqflow.evaluation.choose import TaskOptions
from ptqflow.evaluation.evaluate import EvaluateOptions
from ptqflow.export.options import ExportOptions
from ptqflow.folders.folder import DecodingOptions, ModelFolder
from ptqflow.folders.open import is_folder, open_folder
from ptqflow.folders.source import FloatModel, config_location
from ptqflow.graph.feeding import FeedingOptions, fed_ports
from ptqflow.runtime.session import provider_name
from ptqflow.tasks.datasets.splits import DataOptions
from ptqflow.tasks.registry import stated_task
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike
from ptqflow.utils.functions import load_function
from ptqflow.utils.options import Count, parse, unknown_key

# These settings are mappings whose keys are tensor names, so any key is valid under them.
KEYED_BY_TENSOR = ("model.pin", "model.states")


@dataclass(frozen=True)
class ModelOptions:
    path: str = ""
    # The dicts have hash=False so that an instance can be an argument of a cached function.
    pin: dict[str, Any] | None = field(default=None, hash=False)  # Inputs to make constant.
    states: dict[str, str] | None = field(default=None, hash=False)
    language: str | None = None
    max_new_tokens: Count | None = None

    def open(self) -> FloatModel:
        return FloatModel.open(self.path, FeedingOptions(self.pin, self.states), self._decoding)

    def folder(self) -> ModelFolder | None:
        """Return `open().folder`, without loading the graphs."""
        if not is_folder(self.path):
            return None
        return dataclasses.replace(open_folder(self.path), decoding=self._decoding)

    @property
    def _decoding(self) -> DecodingOptions:
        return DecodingOptions(self.language, self.max_new_tokens)


@dataclass(frozen=True)
class PreprocessOptions:
    """The `preprocess` section, resolved against the settings `recipe` and `model.path`."""

    function: str | None = None
    # The recipe that the user named, with the overrides applied. None means recipe `auto`.
    named: Recipe | None = field(default_factory=Recipe)
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)
    model: str | None = None
    # Whether task.metric or task.postprocess is set. Labels then need not be class names.
    has_custom_scoring: bool = False

    @functools.cached_property
    def auto(self) -> AutoRecipe:
        """The recipe from the model's config files, which may not exist until a DVC stage runs."""
        return auto_recipe(ModelConfig(self._location), self.overrides)

    @functools.cached_property
    def _location(self) -> PathLike | None:
        return self.model and config_location(self.model)

    @property
    def recipe(self) -> Recipe:
        return self.named or self.auto.recipe

    def loader(self, model: ir.Model, data: DataOptions) -> Loader:
        function = load_function(self.function) if self.function else None
        loader = Loader(
            fed_ports(model),
            self.named,
            data.normalized,
            data.skip_broken,
            function,
            model_config=ModelConfig(self._location, model),
            has_custom_scoring=self.has_custom_scoring,
        )
        return loader if self.named else loader.with_auto(self.auto)


@dataclass(frozen=True)
class TrackingOptions:
    enabled: bool = True
    experiment: str = "ptqflow"
    samples: bool = False


@dataclass(frozen=True)
class Config:
    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    recipe: str | None = None  # None means `auto`, unless preprocess.function is set.
    preprocess: PreprocessOptions = field(default_factory=PreprocessOptions)
    calibrate: CalibrateOptions = field(default_factory=CalibrateOptions)
    target: TargetName = "x86"
    quantize: QuantizeOptions = field(default_factory=QuantizeOptions)
    task: TaskOptions = field(default_factory=TaskOptions)
    evaluate: EvaluateOptions = field(default_factory=EvaluateOptions)
    export: ExportOptions = field(default_factory=ExportOptions)
    tracking: TrackingOptions = field(default_factory=TrackingOptions)


def default_values() -> dict[str, Any]:
    """The default of every setting. Under `preprocess` each is None: the recipe decides."""
    values = dataclasses.asdict(Config())
    values["preprocess"] = dict.fromkeys([*vars(Recipe()), "function"])
    return values


def check_key(path: str) -> None:
    """Raise unless the dotted `path`, such as quantize.method, names a setting."""
    level: Any = default_values()
    for depth, key in enumerate(parts := path.split(".")):
        parent = ".".join(parts[:depth])
        if parent in KEYED_BY_TENSOR:
            return
        if not isinstance(level, dict):
            cure = "Set its fields under preprocess" if parts[0] == "recipe" else "Set it directly"
            raise InputError(f"{path} is not a setting: {parent} is one value.\n{cure}.")
        if key not in level:
            raise unknown_key(".".join(parts[: depth + 1]), list(level))
        level = level[key]


def build_config(values: dict[str, Any], recipes: Path | None = None) -> Config:
    """Check every value, and look the recipe up in the folder `recipes`."""
    overrides = values.get("preprocess") or {}
    if not isinstance(overrides, dict):
        raise InputError(f"preprocess cannot be {overrides!r}.\nIt is a section of recipe fields.")
    for key in overrides:
        check_key(f"preprocess.{key}")
    fields = {key: value for key, value in overrides.items() if value is not None}
    config = parse(Config, values | {"preprocess": {"function": fields.pop("function", None)}})
    function, named = config.preprocess.function, None
    if config.recipe is not None and not is_auto(config.recipe, recipes):
        named = load_recipe(config.recipe, recipes).override(fields, "preprocess")
    elif config.recipe is None and function:
        named = Recipe().override(fields, "preprocess")
    # Validate preprocess.task now, even with recipe `auto`, whose other fields are read later.
    stated_task(named or parse(Recipe, {"task": fields.get("task")}, "preprocess"))
    for provider in config.calibrate.providers:
        provider_name(provider)
    check_settings(TARGETS[config.target], config.quantize)
    if not config.model.path:
        raise InputError("model.path is not set.\nGive a float .onnx file, or an export folder.")
    has_custom_scoring = bool(config.task.metric or config.task.postprocess)
    preprocess = PreprocessOptions(function, named, fields, config.model.path, has_custom_scoring)
    return dataclasses.replace(config, preprocess=preprocess)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Undo `flatten`."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        # Split twice at most, since the tensor name in model.pin.NAME may hold dots.
        *sections, name = key.split(".", 2)
        level = values
        for section in sections:
            level = level.setdefault(section, {})
        level[name] = value
    return values


def read_params(root: Path) -> dict[str, Any]:
    """The project's settings, with defaults for the keys that its params.yaml lacks."""
    path = root / "params.yaml"
    if not isinstance(written := read_yaml(path) or {}, dict):
        raise InputError(f"{path} holds no keys.\nValid keys: {', '.join(default_values())}.")
    return with_defaults(written)


def with_defaults(written: dict[str, Any]) -> dict[str, Any]:
    values = default_values()
    for key, value in written.items():
        if key not in values:
            raise unknown_key(str(key), list(values))
        is_section = isinstance(values[key], dict) and isinstance(value, dict | None)
        values[key] = values[key] | (value or {}) if is_section else value
    return values
