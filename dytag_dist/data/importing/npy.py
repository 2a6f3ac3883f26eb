"""A `.npy` file of one vector a row, which ids index."""

import numpy as np
import pyarrow as pa

from dytag_dist.data.importing import files
from dytag_dist.data.importing.workspace import BATCH_ROWS, Workspace
from dytag_dist.errors import DataError
from dytag_dist.storage import Location


class IndexedArray:
    def __init__(self, space: Workspace, file: Location, dtype: type[np.floating]) -> None:
        self._label, self._dtype = file.url, dtype
        self._path = files.local_copy(file, space.scratch_file())
        try:
            array = self._mapped()
        except (ValueError, EOFError) as error:
            raise DataError(f"{self._label} is not a complete .npy array of numbers: {error}") from None
        if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.size:
            raise DataError(
                f"{self._label} must hold a row of numbers for each id, not {array.dtype}{array.shape}"
            )
        self.rows, self.width = array.shape

    def is_all_zero(self) -> bool:
        starts = range(0, self.rows, BATCH_ROWS)
        return not any(self._mapped()[start : start + BATCH_ROWS].any() for start in starts)

    def take(self, ids: pa.ChunkedArray) -> np.ndarray:
        rows = []
        for text in ids.to_pylist():
            if not (text and text.isdecimal() and int(text) < self.rows):
                raise DataError(
                    f"{self._label} has rows 0 to {self.rows - 1}, and so none for the id {text!r}"
                )
            rows.append(int(text))
        with np.errstate(over="ignore"):
            vectors = np.asarray(self._mapped()[rows]).astype(self._dtype)
        is_finite = np.isfinite(vectors).all(axis=1)
        if not is_finite.all():
            raise DataError(
                f"{self._label}, row {rows[is_finite.argmin()]}: a value is not finite, or is beyond "
                f"±{np.finfo(self._dtype).max:.5g}; mend or rescale the array"
            )
        return vectors

    def _mapped(self) -> np.ndarray:
        """Mapped afresh for each use, so that the pages read so far do not stay with the process."""
        return np.lib.format.open_memmap(self._path, mode="r")
