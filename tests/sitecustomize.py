"""Python runs this in each process that the tests start, since this folder is on their path.

Most of such a process's life goes into importing torch, and into taking it apart again at the end.
Looking for garbage less often, and not at all on the way out, saves two fifths of that.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000)


# Being registered first, it runs last.
@atexit.register
def leave_the_garbage():
    gc.freeze()
    # Triton's bindings would list each of their objects as a leak.
    if "triton" in sys.modules:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
