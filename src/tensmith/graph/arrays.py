"""The types of arrays. The runtime takes them from here, not from `dtypes`, since ml_dtypes is slow to import."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]
