"""What later stages and the export need to know about the data, besides the samples."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import Recipe, load_recipe
from ptqflow.data.texts.pooling import Pooling, read_pooling
from ptqflow.data.texts.tokenizer import TOKENIZER
from ptqflow.utils.files import read_json, write_json

COMPANIONS = "companions"
# ImageNet's class lists often start each name with an id such as n01440764.
WORDNET_ID = re.compile(r"^n[0-9]{8}\W+(?=\w)")


@dataclass(frozen=True)
class DataFacts:
    # Class names, by the model's output index.
    classes: list[str] | None = None
    # The recipe with the model's size and layout filled in. None unless the data was pixels.
    recipe: Recipe | None = None
    # None if release 0.1.0 wrote data.json. The task is then detection if the recipe has a decoder.
    task: str | None = None
    # The number of class names in the model's ONNX metadata.
    stated_classes: int | None = None
    # The tokenizer and other config files that prepared the texts or audio, by file name.
    companions: Mapping[str, Path] = field(default_factory=dict, compare=False)
    # How token vectors become one embedding. It may hold weights, so `save` leaves it out.
    pooling: Pooling | None = field(default=None, compare=False)

    def with_pooling(self, config: ModelConfig) -> "DataFacts":
        if self.task != "embedding" or self.recipe:
            return self
        # Prefer the tokenizer that prepared the data, since the user may have replaced the model's.
        tokenizer = self.companions.get(TOKENIZER) or config.files.get(TOKENIZER)
        return replace(self, pooling=read_pooling(config, str(tokenizer) if tokenizer else None))

    def class_name(self, index: int) -> str:
        if self.classes and 0 <= index < len(self.classes):
            return WORDNET_ID.sub("", self.classes[index])
        return f"class {index}"

    def save(self, folder: Path) -> None:
        content = {"classes": self.classes, "recipe": self.recipe and self.recipe.to_json()}
        task = {"task": self.task, "stated_classes": self.stated_classes}
        write_json(folder / "data.json", {**content, **task})
        self.copy_companions(folder / COMPANIONS)

    def copy_companions(self, folder: Path) -> None:
        for name, file in self.companions.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    @classmethod
    def load(cls, folder: Path) -> "DataFacts":
        content, companions = read_json(folder / "data.json"), folder / COMPANIONS
        files = sorted(filter(Path.is_file, companions.rglob("*")))
        by_name = {file.relative_to(companions).as_posix(): file for file in files}
        recipe = content["recipe"] and load_recipe(content["recipe"])
        task, stated_classes = content.get("task"), content.get("stated_classes")
        return cls(content["classes"], recipe, task, stated_classes, by_name)
