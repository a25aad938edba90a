"""Adjust weight scales so that two requantization errors of HTP v68 and v69 cancel.

A layer's int32 sums are multiplied by M = input scale x weight scale / output scale.
Write M = mantissa x 2^exponent, with the mantissa between 1/2 and 1, as `np.frexp` does.

1. The chip rounds M to float16, and that rounding also scales the output's zero point.
2. The chip truncates the sums, which lowers each 8-bit output by mantissa / 16 on average.

Both errors are constant over a channel, so they accumulate downstream. If M lies just below a
float16 number, it is rounded up, and the first error offsets the second. Later chips have neither
error, and lose nothing by the adjustment. Measured on single Convs in the emulator of QAIRT 2.51.
"""

import numpy as np

from ptqflow.core.quant_params import QuantParams

# In float16, a mantissa between 1/2 and 1 is a multiple of 1 / STEPS.
STEPS = 2048
# M is placed at most this many float16 steps below a float16 number. At 0.5 it could round down.
MAX_SHORTFALL = 0.45


def unbiased_scales(scale: np.ndarray, x: QuantParams, y: QuantParams) -> np.ndarray:
    """Raise weight scales by at most 0.2%, for a layer with the input `x` and the output `y`."""
    ratio = float(x.scale) / float(y.scale)
    mantissa, exponent = np.frexp(scale.astype(np.float64) * ratio)
    rounded = np.ceil(mantissa * STEPS + MAX_SHORTFALL)
    # Error 2 above: truncation lowers an 8-bit output by mantissa / 16.
    truncation = rounded / STEPS / 16 if y.scheme.bits == 8 else 0
    # Error 1 raises the output by zero point x shortfall / rounded. Make that equal to error 2.
    zero_point = max(int(y.zero_point), 1)
    shortfall = np.minimum(MAX_SHORTFALL, truncation * rounded / zero_point)
    return np.asarray(np.ldexp((rounded - shortfall) / STEPS, exponent) / ratio, np.float32)
