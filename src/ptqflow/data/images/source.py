"""Read image files and preprocess them with the recipe. If none is set, suggest some that fit."""

import logging

import numpy as np

from ptqflow.data.entries import Entry
from ptqflow.data.images.bit_depth import Brightest, check_depth
from ptqflow.data.images.files import decode_image
from ptqflow.data.images.sizes import has_free_size
from ptqflow.data.images.transform import Transform, image_port
from ptqflow.data.labels.boxes import Boxes
from ptqflow.data.model_config.auto import WHOLE_RECIPE
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import Recipe, load_recipe, named_recipes
from ptqflow.data.samples import Batch, Samples
from ptqflow.data.source import ReadContext, Source
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# The strides of a YOLO model's three feature maps.
STRIDES = (8, 16, 32)


class ImageSource(Source):
    is_parallel = True

    def __init__(self, context: ReadContext) -> None:
        super().__init__(context)
        self._transform, self.scaling = context.transform, context.transform.scaling
        self._brightest: list[Brightest] = []
        # The names of images whose size differs from the size recorded in their label file.
        self._resized: list[str] = []

    def load(self, entry: Entry) -> Batch:
        recipe = self._transform.recipe
        image, brightest = decode_image(entry.path, recipe.bit_depth, recipe.background)
        if brightest:
            self._brightest.append(brightest)
        return self.preprocessed(entry, image)

    def preprocessed(self, entry: Entry, image: np.ndarray) -> Batch:
        pixels, geometry = self._transform.apply(image)
        label = entry.transformed_label(geometry)
        if isinstance(entry.label, Boxes) and entry.label.is_for_another_size(geometry):
            self._resized.append(entry.name)
        window = [geometry.left, geometry.top, geometry.scaled_width, geometry.scaled_height]
        windows = [window] if self._transform.recipe.decoder != "none" else []
        return Batch({self._transform.port.name: pixels}, [entry.name], [label], windows=windows)

    def conclude(self, samples: Samples) -> None:
        recipe, dtype = self._transform.recipe, np.dtype(self._transform.port.dtype)
        takes_bytes = recipe.is_for_bytes and (dtype.kind == "f" or dtype.itemsize == 1)
        check_depth(self._brightest, recipe.bit_depth, takes_bytes)
        if self._resized:
            log.warning(
                f"{len(self._resized)} images have another size than their labels state, so their "
                f"boxes are scaled with them: {listing(sorted(self._resized), 3)}."
            )


def no_recipe(ports: list[Port], config: ModelConfig, may_try_auto: bool) -> InputError:
    """Build the error for a missing recipe, which lists the recipes that fit the model's shapes.

    No recipe is chosen automatically, since shapes do not reveal the mean or the colour order.
    """
    names = fitting_recipes(ports, config.outputs)
    auto = "Give recipe='auto' to read the model's own files. " if may_try_auto else ""
    files = "" if may_try_auto else f", and no file of {config} gives one"
    advice = f"These fit its shapes: {listing(names, 12)}. Name the one it was trained with, or"
    advice = advice if names else "No built-in recipe fits its shapes, so"
    return InputError(
        f"Images and raw pixels need a recipe. None is named{files}.\n"
        f"{auto}{advice} write a recipe with its {', '.join(WHOLE_RECIPE)}: see "
        "docs/guides/own-model.md."
    )


def fitting_recipes(ports: list[Port], outputs: list[Port]) -> list[str]:
    """List the recipes that fit the model. If any detection recipes fit, list only those."""
    port, fitting = image_port(ports), {}
    for name in named_recipes():
        try:
            # Use a float port, since an integer one would log a warning for each recipe.
            recipe = Transform(load_recipe(name), [Port(port.name, "float32", port.shape)]).recipe
        except InputError:
            continue
        if _fits_outputs(recipe, outputs):
            fitting[name] = recipe
    return [name for name in fitting if fitting[name].decoder != "none"] or list(fitting)


def _fits_outputs(recipe: Recipe, outputs: list[Port]) -> bool:
    shape = (outputs[0].shape or ()) if outputs else ()
    if recipe.decoder == "none":
        return len(shape) == 4 or not has_free_size(recipe)
    if len(shape) != 3 or not recipe.size:
        return False
    if recipe.decoder == "detr":
        return len(outputs) > 1 and any((port.shape or ())[2:] == (4,) for port in outputs[:2])
    cells = sum(-(-recipe.size[0] // stride) * -(-recipe.size[1] // stride) for stride in STRIDES)
    count = shape[2] if recipe.decoder == "yolov8" else shape[1]
    return isinstance(count, str) or count == cells * (3 if recipe.decoder == "yolov5" else 1)
