"""Python runs this file at the start of each process that has this folder on its PYTHONPATH.

The tests' processes are short and mostly import modules. Without these lines, the garbage collector
takes a third of their time, walking the imported objects again and again and once more at exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
