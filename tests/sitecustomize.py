"""Python runs this in each process that the tests start, since this folder is on their path.

Most of such a process's life is imports, and looking for garbage less often saves a sixth of it.
"""

import gc

gc.set_threshold(100_000)
