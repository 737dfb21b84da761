"""The marker of an info that an agent has not reported. Workers import it, so it needs no torch."""

import numpy as np

# No computation gives a NaN with these bits.
NOT_REPORTED = np.int32(0x7FC0_0BAD).view(np.float32)
