"""Use a .tflite file as its instructions say, with none of ptqflow's code."""

import contextlib
import textwrap


def predictor(instructions):
    """Run the code in a file of instructions, in that file's folder, and return its `predict`."""
    text, scope = instructions.read_text(), {}
    with contextlib.chdir(instructions.parent):
        exec(textwrap.dedent(text[text.index("    import numpy") :]), scope)
    return scope["predict"]
