"""The paper's data: printed digits of 4 by 7 pixels."""

import numpy as np

from optax_ada.sweeps._shared import whole_number

# The paper prints only the 0. A language model drew the other nine in the same style.
_FONT = """
#### ..#. #### #### #..# #### #### #### #### ####
#..# .##. ...# ...# #..# #... #... ...# #..# #..#
#..# #.#. ...# ...# #..# #... #... ...# #..# #..#
#..# ..#. #### #### #### #### #### ..#. #### ####
#..# ..#. #... ...# ...# ...# #..# .#.. #..# ...#
#..# ..#. #... ...# ...# ...# #..# .#.. #..# ...#
#### #### #### #### ...# #### #### .#.. #### ####
"""
PIXELS = 28
_FLIPPED_PIXELS = (2, 8, 20, 10)


def digits(digit: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Inputs (8, 28) and targets (8, 1): three non-digits, the digit, and four distortions of it.

    Digit 0 is the paper's. The others are model-drawn: a language model drew them in its style.
    All are distorted at the same four pixels.

    Example:
        >>> from optax_ada import study
        >>> inputs, targets = study.digits(7)
        >>> inputs.shape, targets.ravel().tolist()
        ((8, 28), [0.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0])
    """
    rows = _FONT.split()[whole_number("digit", digit, 0, 9) :: 10]
    inputs = np.zeros((8, PIXELS))
    inputs[0, 4:12] = inputs[1] = 1
    inputs[3:] = [pixel == "#" for pixel in "".join(rows)]
    for sample, pixel in enumerate(_FLIPPED_PIXELS, start=4):
        inputs[sample, pixel] = 1 - inputs[sample, pixel]
    return inputs, (np.arange(8) >= 3).astype(float)[:, None]
