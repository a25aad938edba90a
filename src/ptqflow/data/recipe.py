"""How a model wants its pictures, texts or sounds prepared."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from ptqflow.data.files.text import read_yaml
from ptqflow.data.images.bit_depth import FLOAT_BITS
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike
from ptqflow.utils.options import Between, Count, parse
from ptqflow.utils.project import pipeline_files

AUTO = "auto"
Decoder = Literal["none", "yolox", "yolov5", "yolov8", "end2end", "detr", "rtdetr"]
TaskName = Literal[
    "classification",
    "detection",
    "segmentation",
    "picture",
    "depth",
    "embedding",
    "language",
    "speech",
]
Resize = Literal["crop", "stretch", "squash", "letterbox", "fit", "within", "closest", "none"]
Rounding = Literal["nearest", "half_up", "down", "torchvision", "transformers", "transformers_up"]
NOT_FOR_PICTURES = ("task", "tokenizer", "max_tokens", "sample_rate", "standardize")


@dataclass(frozen=True)
class Recipe:
    resize: Resize = "stretch"
    # Height and width, or one number for both. It must agree with a size that the model states.
    size: tuple[Count, ...] | None = None
    # Taken when neither the model nor `size` gives one.
    default_size: tuple[Count, ...] | None = None
    crop_fraction: Annotated[float, Between(0.05, 1)] = 1.0
    pad_at: Literal["centre", "top_left"] = "centre"
    # `mean` becomes 0 once it is normalized.
    pad_value: Annotated[int, Between(0, 255)] | Literal["mean", "mirror"] = 114
    multiple_of: Count = 1
    interpolation: Literal["nearest", "bilinear", "bicubic", "area", "lanczos"] = "bilinear"
    antialias: bool = True
    color: Literal["rgb", "bgr", "grey"] = "rgb"
    layout: Literal["auto", "nchw", "nhwc"] = "auto"
    dump_layout: Literal["auto", "nchw", "nhwc"] = "auto"
    divisor: Annotated[float, Between(1e-9)] = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Annotated[float, Between(1e-9)], ...] = (1.0,)
    decoder: Decoder = "none"
    # How many bits the pictures use, if more than 8 are to be kept. Their white becomes 255.
    bit_depth: Annotated[int, Between(8, 32)] | None = None
    # Of scaled sides, as each library does it: see pictures/sizes.py.
    size_rounding: Rounding | None = None
    # None leaves each of the rest to the model's files and outputs, and to the labels.
    task: TaskName | None = None
    tokenizer: str | None = None
    max_tokens: Annotated[int, Between(2, 2**20)] | None = None
    sample_rate: Annotated[int, Between(1000, 384_000)] | None = None
    standardize: bool | None = None
    # The size that `resize` aims at, if the picture is then cropped or padded to the input's.
    resize_to: tuple[Count, ...] | None = None
    # The input's sides are padded to a multiple of this.
    pad_multiple: Count | None = None
    # What transparent pixels are laid over. None drops their alpha.
    background: Literal["white"] | None = None

    def __post_init__(self) -> None:
        for key, counts in (
            ("size", 2),
            ("default_size", 2),
            ("resize_to", 2),
            ("mean", self.channels),
            ("std", self.channels),
        ):
            given = getattr(self, key)
            if given is not None and len(given) not in (1, counts):
                what = "height and width" if "size" in key else f"one for each {self.color} channel"
                raise InputError(
                    f"The recipe's {key} has {len(given)} numbers.\n"
                    f"Valid values: one number, or {what}."
                )
        if self.task not in (None, "detection") and self.decoder != "none":
            raise InputError(
                f"The recipe's task is {self.task}, and its decoder is a detector's.\n"
                "Set the decoder to none, or the task to detection."
            )
        if self.bit_depth not in (None, FLOAT_BITS) and not self.is_for_bytes:
            raise InputError(
                "With bit_depth, pixels run from 0 to 255, but the recipe's divisor, mean and std "
                "are for larger values.\nWrite them as for 8 bits, with a divisor of 255."
            )

    @property
    def channels(self) -> int:
        return 1 if self.color == "grey" else 3

    @property
    def is_for_bytes(self) -> bool:
        """Whether the divisor, mean and std suit pixels that end at 255."""
        return self.divisor * max(*self.mean, *self.std) <= 2 * 255

    @property
    def is_for_images(self) -> bool:
        """Not if all that it sets is about something else."""
        others = {key: getattr(self, key) for key in NOT_FOR_PICTURES}
        return self == Recipe() or self != Recipe(**others)

    def override(self, fields: Mapping[str, Any], section: str = "recipe") -> "Recipe":
        return parse(Recipe, self.to_json() | dict(fields), section)

    def to_json(self) -> dict[str, Any]:
        """The fields as `load_recipe` takes them."""
        content = {
            "resize": self.resize,
            "size": self.size,
            "default_size": self.default_size,
            "crop_fraction": self.crop_fraction,
            "pad_at": self.pad_at,
            "pad_value": self.pad_value,
            "multiple_of": self.multiple_of,
            "interpolation": self.interpolation,
            "antialias": self.antialias,
            "color": self.color,
            "layout": self.layout,
            "dump_layout": self.dump_layout,
            "divisor": self.divisor,
            "mean": self.mean,
            "std": self.std,
            "decoder": self.decoder,
        }
        # Left out when unset, since older releases refuse a key that they do not know.
        keys = ("bit_depth", "size_rounding", "resize_to", "pad_multiple", "background")
        later = {key: getattr(self, key) for key in (*keys, *NOT_FOR_PICTURES)}
        return content | {key: value for key, value in later.items() if value is not None}


RecipeSource = Recipe | PathLike | Mapping[str, Any]


def named_recipes(folder: Path | None = None) -> dict[str, Path]:
    files = sorted((folder or pipeline_files() / "conf/recipe").glob("*.yaml"))
    return {file.stem.lower(): file for file in files}


def load_recipe(source: RecipeSource, folder: Path | None = None) -> Recipe:
    """From a name in `folder` (by default those that ship), a YAML or JSON file, or fields."""
    if isinstance(source, Recipe):
        return source
    if isinstance(source, Mapping):
        return parse(Recipe, source, "recipe")
    known = named_recipes(folder)
    path = known.get(str(source).lower(), Path(source))
    if not path.is_file():
        valid = ", ".join([AUTO, *known])
        raise InputError(f"recipe cannot be {str(source)!r}.\nValid values: {valid}.")
    return parse(Recipe, read_yaml(path), path.name)
