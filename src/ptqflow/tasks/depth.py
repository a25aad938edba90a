"""Depth estimation, scored as an image after fitting the output to the target depths."""

from typing import ClassVar

import numpy as np

from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.data.labels.paired import Content
from ptqflow.tasks.image_to_image import Compared, ImageToImage
from ptqflow.utils.errors import InputError


class Depth(ImageToImage):
    content: ClassVar[Content] = "depth"

    def compared(self, label: ArrayLabel, before: np.ndarray, after: np.ndarray) -> Compared:
        """Fit a scale and a shift to the depths or their inverses: many models give only those.

        The float model's fit is applied to both models, so a shift from quantization counts as
        error.
        """
        depths = np.nan_to_num(np.squeeze(np.asarray(label))[None].astype(np.float64), posinf=0)
        # Sensors write 0 where they measured nothing.
        known = depths > 0
        if depths.ndim != 3 or not known.any():
            raise InputError("A depth map holds no depths.\nGive one value above 0 for each pixel.")
        results = self.aligned(label, depths.shape[1:], before[:1], after[:1])
        terms = np.column_stack([results[0][known], np.ones(known.sum())])
        fits = []
        for target in depths, np.divide(1, depths, out=np.zeros_like(depths), where=known):
            line = np.linalg.lstsq(terms, target[known])[0]
            unexplained = np.var(terms @ line - target[known]) / (np.var(target[known]) or 1)
            fits.append((unexplained, line, target))
        _, (gain, shift), target = min(fits, key=lambda fit: fit[0])
        return Compared(
            target, [result * gain + shift for result in results], float(target.max()), known
        )
