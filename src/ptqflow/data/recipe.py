"""The recipe: how a model's images, texts or audio are preprocessed."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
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
Resize = Literal["crop", "stretch", "squash", "letterbox", "fit", "within", "closest", "none"]
Rounding = Literal["nearest", "half_up", "down", "torchvision", "transformers", "transformers_up"]
NON_IMAGE_FIELDS = ("task", "tokenizer", "max_tokens", "sample_rate", "standardize")


@dataclass(frozen=True)
class Recipe:
    resize: Resize = "stretch"
    # Height and width, or one number for both. It must agree with a size that the model states.
    size: tuple[Count, ...] | None = None
    # Used when neither the model nor `size` gives a size.
    default_size: tuple[Count, ...] | None = None
    # The fraction of the resized image's side that the centre crop keeps, such as 224 / 256.
    crop_fraction: Annotated[float, Between(0.05, 1)] = 1.0
    pad_at: Literal["centre", "top_left"] = "centre"
    # "mean" pads with the colour that normalization turns into 0.
    pad_value: Annotated[int, Between(0, 255)] | Literal["mean", "mirror"] = 114
    multiple_of: Count = 1
    interpolation: Literal["nearest", "bilinear", "bicubic", "area", "lanczos"] = "bilinear"
    antialias: bool = True
    color: Literal["rgb", "bgr", "grey"] = "rgb"
    layout: Literal["auto", "nchw", "nhwc"] = "auto"
    dump_layout: Literal["auto", "nchw", "nhwc"] = "auto"
    # The model's input is (pixel / divisor - mean) / std.
    divisor: Annotated[float, Between(1e-9)] = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Annotated[float, Between(1e-9)], ...] = (1.0,)
    # How a detector's outputs become boxes.
    decoder: Decoder = "none"
    # Set this to the images' bit depth to keep more than 8 bits. White is still scaled to 255.
    bit_depth: Annotated[int, Between(8, 32)] | None = None
    # How resized sides are rounded, which differs between libraries: see images/sizes.py.
    size_rounding: Rounding | None = None
    # A key of `TASKS` in tasks/registry.py, which checks it. None chooses the task automatically.
    task: str | None = None
    # The next four fields are for texts and audio. If None, the model's config files decide.
    tokenizer: str | None = None
    max_tokens: Annotated[int, Between(2, 2**20)] | None = None
    sample_rate: Annotated[int, Between(1000, 384_000)] | None = None
    standardize: bool | None = None
    # The size to resize to, if the image is then cropped or padded to the input's size.
    resize_to: tuple[Count, ...] | None = None
    # The input's sides are padded to a multiple of this.
    pad_multiple: Count | None = None
    # The colour behind transparent pixels. None drops the alpha channel.
    background: Literal["white"] | None = None

    def __post_init__(self) -> None:
        if self.task:
            object.__setattr__(self, "task", self.task.strip().lower())
        for key in ("size", "default_size", "resize_to", "mean", "std"):
            value, count = getattr(self, key), 2 if "size" in key else self.channels
            if value is not None and len(value) not in (1, count):
                what = "height and width" if "size" in key else f"one for each {self.color} channel"
                cure = f"Valid values: one number, or {what}."
                raise InputError(f"The recipe's {key} has {len(value)} numbers.\n{cure}")
        if self.task not in (None, "detection") and self.decoder != "none":
            cause = f"The recipe's task is {self.task}, and its decoder is a detector's"
            raise InputError(f"{cause}.\nSet the decoder to none, or the task to detection.")
        if self.bit_depth not in (None, FLOAT_BITS) and not self.is_for_bytes:
            cause = "With bit_depth, white is 255, but divisor, mean and std are for larger values"
            raise InputError(f"{cause}.\nWrite them as for 8 bits, with a divisor of 255.")

    @property
    def channels(self) -> int:
        return 1 if self.color == "grey" else 3

    @property
    def is_for_bytes(self) -> bool:
        """Whether divisor, mean and std suit pixels of 0 to 255, within a factor of 2."""
        return self.divisor * max(*self.mean, *self.std) <= 2 * 255

    @property
    def is_for_images(self) -> bool:
        """False if the recipe sets only NON_IMAGE_FIELDS. The default recipe is for images."""
        others = {key: getattr(self, key) for key in NON_IMAGE_FIELDS}
        return self == Recipe() or self != Recipe(**others)

    def override(self, fields: Mapping[str, Any], section: str = "recipe") -> "Recipe":
        return parse(Recipe, self.to_json() | dict(fields), section)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


RecipeSource = Recipe | PathLike | Mapping[str, Any]


def named_recipes(folder: Path | None = None) -> dict[str, Path]:
    files = sorted((folder or pipeline_files() / "conf/recipe").glob("*.yaml"))
    return {file.stem.lower(): file for file in files}


def load_recipe(source: RecipeSource, folder: Path | None = None) -> Recipe:
    """Load a recipe from its fields, its file, or its name in `folder` or among the built-ins."""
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
