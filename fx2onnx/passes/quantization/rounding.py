"""Rounds a matrix to small integers, with a scale for each block of a row.

With the second moments of its inputs, each column's rounding error is made up for by the columns that are
still to be rounded (GPTQ, Frantar et al. 2022), in the form that needs no inverse (LDLQ, Chee et al. 2023).
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

_DAMPING = 0.01  # of the mean second moment, added to each, so that an input never seen still counts
_LONGEST_INPUT = 16  # times the median; one token's massive activations would drown all the others'
_RANGES = (1.0, 0.93, 0.86, 0.78)  # the shares of a block's range that its scale may cover
_COLUMNS_PER_UPDATE = 64
_ROWS_MEASURED = 64
_ROWS_PER_STRIP = 192
_ELEMENTS_IN_CACHE = 1 << 16
_ELEMENTS_AT_ONCE = 1 << 22
_FLOAT16 = torch.finfo(torch.float16)


class Rounded(NamedTuple):
    """A matrix as `(codes - zeros) * scales`, with each row cut into blocks. The last may be short."""

    codes: Tensor  # uint8[rows, columns]
    scales: Tensor  # [rows, blocks], in float16 unless that is too narrow
    zeros: Tensor  # uint8[rows, blocks]; at 8 bits, all are 128
    error: float  # relative: of some rows' products with the inputs, or else of itself


class Moments(NamedTuple):
    """The second moments of some vectors: the sum of `x.T @ x`, and their number."""

    total: Tensor
    vectors: int

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> Self:
        """The moments of the batches' rows. With no batch, the sum is a scalar 0."""
        upper, vectors = None, 0
        for x in batches:
            lengths = x.norm(dim=1, keepdim=True)
            if lengths.max() > (longest := _LONGEST_INPUT * lengths[lengths > 0].median()):
                x = x * (longest / lengths).clamp_(max=1)
            upper = x.new_zeros(x.shape[1], x.shape[1]) if upper is None else upper
            # The sum is symmetric, so only strips that cover its upper half are computed.
            for start in range(0, len(upper), _ROWS_PER_STRIP):
                strip = slice(start, start + _ROWS_PER_STRIP)
                upper[strip, start:].addmm_(x[:, strip].T, x[:, start:])
            vectors += len(x)
        return cls(torch.zeros(()) if upper is None else upper.triu().add_(upper.triu_(1).T), vectors)

    def joined(self, other: "Moments") -> "Moments":
        """The moments of the vectors of both."""
        return Moments(self.total + other.total, self.vectors + other.vectors)


class Inputs:
    """What rounding needs of a layer's inputs, from their moments."""

    def __init__(self, moments: Moments) -> None:
        self.moments = moments.total / moments.total.diagonal().mean()
        # The largest inputs go first, while there are still many columns to make up for them.
        self.order = self.moments.diagonal().argsort(descending=True, stable=True)
        backward = self.order.flip(0)
        damped = self.moments[backward][:, backward].double()
        # The fewer the vectors, the more of their correlations are chance.
        damped.diagonal().mul_(1 + min(1.0, len(damped) / (2 * moments.vectors))).add_(_DAMPING)
        factor = torch.linalg.cholesky(damped).flip(0, 1).float()
        # In that order: how much of each earlier column's error a column takes up.
        self.feedback = (factor / factor.diagonal()).T.contiguous()
        # In the matrix's order: the cost of a column's squared error, once later ones have taken up theirs.
        self.costs = factor.diagonal().square()[self.order.argsort()]


def round_matrix(
    matrix: Tensor,
    bits: int,
    block: int,
    inputs: Inputs | None = None,
    *,
    compensates: bool = True,
    is_symmetric: bool = False,
) -> Rounded:
    """The finite matrix [outputs, inputs] in 4 or 8 bits. Rows are independent, so few are held at once."""
    codes, scales, zeros, lost, total = [], [], [], 0.0, 0.0
    for part in matrix.split(max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])):
        rows = part.float().contiguous()
        costs = torch.ones_like(rows[0]) if inputs is None else inputs.costs
        search = _search_around_zero if is_symmetric else _search
        scale, zero = _symmetric_grid(rows, block) if bits == 8 else _best_grid(rows, block, costs, search)
        steps, offsets = (x.float().repeat_interleave(block, 1)[:, : rows.shape[1]] for x in (scale, zero))
        if inputs is not None and compensates:
            levels = _with_feedback(rows, steps, offsets, bits, inputs)
        else:
            levels = (rows / steps).round_().clamp_(-offsets, 2**bits - 1 - offsets)
        some = slice(None, None, 1 if inputs is None else -(-len(rows) // _ROWS_MEASURED))
        lost += _energy(levels[some] * steps[some] - rows[some], inputs)
        total += _energy(rows[some], inputs)
        codes.append((levels + offsets).to(torch.uint8))
        scales.append(scale)
        zeros.append(zero.to(torch.uint8))
    error = (max(lost, 0.0) / total) ** 0.5 if total > 0 else 0.0
    return Rounded(torch.cat(codes), torch.cat(scales), torch.cat(zeros), error)


def _energy(rows: Tensor, inputs: Inputs | None) -> float:
    return float(((rows if inputs is None else rows @ inputs.moments) * rows).sum())


def _blocks(rows: Tensor, block: int) -> Tensor:
    return nn.functional.pad(rows, (0, -rows.shape[-1] % block)).unflatten(-1, (-1, block))


def _storable(scales: Tensor) -> Tensor:
    """The scales as the file will hold them, none of them zero."""
    largest = float(scales.max())
    if 64 * _FLOAT16.smallest_normal < largest < _FLOAT16.max:
        return scales.clamp(min=_FLOAT16.smallest_normal * _FLOAT16.eps).half()
    return scales.clamp(min=torch.finfo(torch.float32).smallest_normal)


def _symmetric_grid(rows: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The scale and zero point of each block at 8 bits, where clipping gains nothing."""
    scales = _blocks(rows, block).abs().amax(-1) / 127
    return _storable(scales), torch.full_like(scales, 128)


def _best_grid(
    rows: Tensor, block: int, costs: Tensor, search: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The scale and zero point of each block at 4 bits, of those tried the one whose rounding costs least."""
    weights = _blocks(costs, block)
    parts = _blocks(rows, block).split(max(1, _ELEMENTS_IN_CACHE // rows.shape[1]))
    scales, zeros = zip(*(search(part, weights) for part in parts))
    return _storable(torch.cat(scales)), torch.cat(zeros)


def _search(blocks: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    low, high = blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)
    whole = ((high - low) / 15).clamp_(min=torch.finfo(torch.float32).smallest_normal)
    tried = []
    for share in _RANGES:
        scale = whole * share
        ideal = blocks / scale
        nearest, below = ideal.round(), (-low / whole).floor_().clamp_(max=14)
        for zero in below, below + 1:
            missed = (nearest + zero).clamp_(0, 15).sub_(zero).sub_(ideal).square_()
            tried.append((missed.mul_(weights).sum(-1, keepdim=True) * share**2, scale, zero))
    costs, scales, zeros = (torch.cat(column, -1) for column in zip(*tried))
    best = costs.argmin(-1, keepdim=True)
    return scales.gather(-1, best)[..., 0], zeros.gather(-1, best)[..., 0]


def _search_around_zero(blocks: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_search`, for the levels from -8 to 7."""
    whole = torch.maximum(blocks.amin(-1, keepdim=True) / -8, blocks.amax(-1, keepdim=True) / 7)
    whole = whole.clamp_(min=torch.finfo(torch.float32).smallest_normal)
    costs = []
    for share in _RANGES:
        ideal = blocks / (whole * share)
        costs.append(ideal.round().clamp_(-8, 7).sub_(ideal).square_().mul_(weights).sum(-1) * share**2)
    scales = whole[..., 0] * torch.tensor(_RANGES)[torch.stack(costs).argmin(0)]
    return scales, torch.full_like(scales, 8)


def _with_feedback(rows: Tensor, steps: Tensor, offsets: Tensor, bits: int, inputs: Inputs) -> Tensor:
    """The multiples of `steps` for the rows, rounded a column at a time."""
    columns, step, low = (x.T[inputs.order].contiguous() for x in (rows, steps, -offsets))
    levels = torch.empty_like(columns)
    s, lo, q = (x.numpy() for x in (step, low, levels))
    hi = lo + (2**bits - 1)

    def round_column(j: int, column: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(np.rint(column / s[j]), lo[j]), hi[j], out=q[j]) * s[j]

    round_in_order(columns, inputs, round_column)
    return levels[inputs.order.argsort()].T


def round_in_order(
    columns: Tensor, inputs: Inputs, round_column: Callable[[int, np.ndarray], np.ndarray]
) -> None:
    """Has each column rounded once it has taken up the errors of those before it.

    `columns` has a row for each input, in `inputs.order`. `round_column` takes a position and the wanted
    values, which it may overwrite, and returns what they became.
    """
    errors = torch.empty_like(columns)
    # NumPy's calls cost a fraction of torch's, and there are several for each column.
    w, e, feedback = (x.numpy() for x in (columns, errors, inputs.feedback))
    for start in range(0, len(columns), _COLUMNS_PER_UPDATE):
        group = slice(start, start + _COLUMNS_PER_UPDATE)
        wanted = torch.addmm(columns[group], inputs.feedback[group, :start], errors[:start]).numpy()
        for j, column in enumerate(wanted, start):
            column += feedback[j, start:j] @ e[start:j]
            np.subtract(w[j], round_column(j, column), out=e[j])
