"""Where each row's pictures are, from which a step derives its tokens' positions on three axes, within its graph."""

from collections.abc import Sequence

import numpy as np
import torch

from splitserve.layers.grid_rotary import GridRotary
from splitserve.runner.staging import upload
from splitserve.scheduler.pictures import MAX_PICTURES
from splitserve.scheduler.step import RowSetup
from splitserve_kernels.operands import Batch


class RowGrids:
    """A picture begins at one position on all axes. The text after it goes on behind its longer side."""

    def __init__(self, rotary: GridRotary, num_rows: int, device: torch.device) -> None:
        self._rotary = rotary
        self._table = torch.zeros(num_rows, 4, MAX_PICTURES, dtype=torch.int32, device=device)

    def update(self, setups: Sequence[RowSetup]) -> None:
        if not setups:
            return
        table = np.zeros((len(setups), *self._table.shape[1:]), np.int32)
        for entries, setup in zip(table, setups, strict=True):
            for index, picture in enumerate(setup.pictures):
                num_saved = picture.num_tokens - max(picture.rows, picture.columns)
                entries[:, index] = picture.position, picture.num_tokens, picture.columns, num_saved
        rows = upload(np.array([setup.row for setup in setups]), self._table.device)
        self._table.index_copy_(0, rows, upload(table, self._table.device))

    def rotation(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        pictures, indices = self._table.index_select(0, batch.entries.rows_of_tokens()), batch.positions
        starts, sizes, widths, savings = pictures.unbind(1)  # [token, picture]
        offsets = indices[:, None] - starts
        is_after = offsets >= sizes
        is_inside = (offsets >= 0) & ~is_after
        offset, width = (offsets * is_inside).sum(1), (widths * is_inside).sum(1).clamp_(min=1)
        corner = indices - (savings * is_after).sum(1) - offset
        return self._rotary.rotation(torch.stack([corner, corner + offset // width, corner + offset % width], dim=1))
