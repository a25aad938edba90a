"""What later stages and the export need to know about the data."""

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
WORDNET_ID = re.compile(r"^n[0-9]{8}\W+(?=\w)")


@dataclass(frozen=True)
class DataFacts:
    # By the model's output index.
    classes: list[str] | None = None
    # With the model's size and layout filled in. None unless the data was pixels.
    recipe: Recipe | None = None
    # Release 0.1.0 stored none: its recipe's decoder tells detection from classification.
    task: str | None = None
    # How many classes the model's own metadata names.
    stated_classes: int | None = None
    # By name: the tokenizer and the other files that prepared texts or sounds.
    companions: Mapping[str, Path] = field(default_factory=dict, compare=False)
    # Never stored, since it may hold weights: `with_pooling` reads it from the model's files.
    pooling: Pooling | None = field(default=None, compare=False)

    def with_pooling(self, model_config: ModelConfig) -> "DataFacts":
        if self.task != "embedding" or self.recipe:
            return self
        # The user may have chosen another than the one beside the model.
        tokenizer = self.companions.get(TOKENIZER) or model_config.files.get(TOKENIZER)
        return replace(
            self, pooling=read_pooling(model_config, str(tokenizer) if tokenizer else None)
        )

    def class_name(self, index: int) -> str:
        if self.classes and 0 <= index < len(self.classes):
            return WORDNET_ID.sub("", self.classes[index])
        return f"class {index}"

    def save(self, folder: Path) -> None:
        content = {
            "classes": self.classes,
            "recipe": self.recipe and self.recipe.to_json(),
            "task": self.task,
            "stated_classes": self.stated_classes,
        }
        write_json(folder / "data.json", content)
        self.copy_companions(folder / COMPANIONS)

    def copy_companions(self, folder: Path) -> None:
        for name, file in self.companions.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    @classmethod
    def load(cls, folder: Path) -> "DataFacts":
        content, kept = read_json(folder / "data.json"), folder / COMPANIONS
        files = sorted(filter(Path.is_file, kept.rglob("*")))
        return cls(
            content["classes"],
            content["recipe"] and load_recipe(content["recipe"]),
            content.get("task"),
            content.get("stated_classes"),
            {file.relative_to(kept).as_posix(): file for file in files},
        )
