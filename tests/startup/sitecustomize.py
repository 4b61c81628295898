"""Runs at the start of every Python process under `run_tests.sh`.

Searching all of PyTorch, pandas and transformers for garbage takes a fifth of a short process.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
