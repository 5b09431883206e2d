"""Makes every Python process of the test run collect garbage less often.

Importing torch and Lightning creates millions of objects, and scanning them for garbage takes as
long as the imports do. The tests start dozens of ranks and workers that do little else.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
