"""Weight scales that suit the way in which HTP v68 and v69 turn a layer's sums into codes.

They multiply by input scale x weight scale / output scale, rounded to float16, and that rounding
also scales the output's zero point. And they cut the sum short, which lowers each 8-bit code by the
multiplier's mantissa / 32 on average. Both errors are the same all over a channel, so they add up
downstream. A multiplier just under a float16 number makes the first cancel the second, as far as
half of its last bit reaches. Later chips have neither error, and lose nothing.

Measured in the emulator of QAIRT 2.51, on single Convs.
"""

import numpy as np

from ptqflow.core.quant_params import QuantParams

# A mantissa from 1/2 to 1 is a whole number of these in float16.
STEPS = 2048
# Of a step, so that it is sure to be rounded up.
MAX_SHORTFALL = 0.45


def unbiased_scales(
    scale: np.ndarray, input_qparams: QuantParams, output_qparams: QuantParams
) -> np.ndarray:
    """At most 0.2% larger."""
    ratio = float(input_qparams.scale) / float(output_qparams.scale)
    mantissa, exponent = np.frexp(scale.astype(np.float64) * ratio)
    rounded = np.ceil(mantissa * STEPS + MAX_SHORTFALL)
    truncation = rounded / STEPS / 16 if output_qparams.scheme.bits == 8 else 0
    shortfall = np.minimum(
        MAX_SHORTFALL, truncation * rounded / max(int(output_qparams.zero_point), 1)
    )
    return np.asarray(np.ldexp((rounded - shortfall) / STEPS, exponent) / ratio, np.float32)
