"""Type aliases that all layers of the client share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
Floats = NDArray[np.float32]
Integers = NDArray[np.int32]
Ids = NDArray[np.int64]
