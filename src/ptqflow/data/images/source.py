"""Read image files through the recipe."""

import logging

import numpy as np

from ptqflow.data.entries import Entry
from ptqflow.data.images.bit_depth import Brightest, check_depth
from ptqflow.data.images.files import decode_image
from ptqflow.data.labels.boxes import Boxes
from ptqflow.data.samples import Batch, Samples
from ptqflow.data.source import ReadContext, Source
from ptqflow.utils.errors import listing

log = logging.getLogger(__name__)


class ImageSource(Source):
    is_parallel = True

    def __init__(self, context: ReadContext) -> None:
        super().__init__(context)
        self._transform, self.scaling = context.transform, context.transform.scaling
        self._brightest: list[Brightest] = []
        # The names of images whose size differs from the one that their labels state.
        self._resized: list[str] = []

    def load(self, entry: Entry) -> Batch:
        recipe = self._transform.recipe
        image, brightest = decode_image(entry.path, recipe.bit_depth, recipe.background)
        if brightest:
            self._brightest.append(brightest)
        pixels, geometry = self._transform.apply(image)
        label = entry.transformed_label(geometry)
        if isinstance(entry.label, Boxes) and entry.label.is_for_another_size(geometry):
            self._resized.append(entry.name)
        window = [geometry.left, geometry.top, geometry.scaled_width, geometry.scaled_height]
        windows = [window] if recipe.decoder != "none" else []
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
