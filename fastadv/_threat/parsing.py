"""Parse and validate a user's ``threat``, ``norm`` and ``epsilon``.

A threat that names its columns is matched to those of X. A table is read as directions, so tables that were
probably meant as radii (one nonnegative row, or a multiple of X) raise an error.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_series
from scipy import sparse
from scipy.spatial import KDTree

from fastadv._data.boxes import RowBoxes
from fastadv._data.tables import get_column_values, get_first_rows, to_dense, to_table
from fastadv._threat.models import (
    BoxThreat,
    ColumnSwap,
    DirectionsThreat,
    RadiiThreat,
    RowCondition,
    Threat,
)
from fastadv._threat.specifications import Direction, Move, Swap, get_numeric_bounds, to_level_list
from fastadv._types import Array, Mask, Matrix, TableLike
from fastadv._validation.arrays import to_numeric_array, unwrap_xarray
from fastadv._validation.frames import get_column_names
from fastadv._validation.parameters import check_number
from fastadv._validation.spelling import format_column_hint

# Between the reciprocal of this value and the value, the solvers' powers of a radius fit in float64.
_MAX_SCALE = 1e45

_RELATIVE_MOVE_HINT = (
    "To let each entry change by a fraction of itself, pass threat=fastadv.Move(0.1, 0.1, relative=True) "
    "and norm=np.inf."
)

# With fewer distinct rows than this, one table may be a multiple of another by chance.
_MIN_DISTINCT_ROWS = 3
# Limits on the rows and columns of X that are searched for in the threat, which bound the cost of the check.
_MAX_QUERY_ROWS = 32
_MAX_QUERY_COLUMNS = 8
# Relative tolerance for equal entries, which allows for products computed in float32.
_ENTRY_RTOL = 1e-5
# With fewer rows than this, their distribution cannot be estimated well enough to compare.
_MIN_SAMPLE_SIZE = 20


def check_norm(norm: Any) -> float:
    """Return ``norm`` as 2.0 or infinity, or raise ValueError."""
    if not np.isscalar(norm) or norm not in (2, np.inf):
        raise ValueError(f"norm must be 2 or np.inf, got {norm!r}.")
    return 2.0 if norm == 2 else np.inf


def check_epsilon(epsilon: Any, threat: Any) -> float:
    """Return ``epsilon`` as a float. None means 1, and then ``threat`` is required."""
    if epsilon is None and threat is None:
        raise ValueError("epsilon is needed, unless a threat is given.")
    return 1.0 if epsilon is None else check_number(epsilon, "epsilon")


def _read_labels_and_entries(threat: Any) -> tuple[list[Any] | None, Any]:
    """Return the column names of ``threat``, or None if it has none, and its entries."""
    if isinstance(threat, Mapping) or is_pandas_series(threat):
        return [label for label, _ in threat.items()], [entry for _, entry in threat.items()]
    return get_column_names(threat), threat


def has_moves(threat: Any) -> bool:
    """Return whether the user's ``threat`` is or contains a ``Move`` or a ``Swap``, which need ℓ∞."""
    _, entries = _read_labels_and_entries(threat)
    if isinstance(entries, np.ndarray) and entries.dtype == object:
        entries = entries.tolist()
    if isinstance(entries, list | tuple):
        return any(isinstance(entry, Move | Swap) for entry in entries)
    return isinstance(entries, Move | Swap | RowBoxes)


def has_directions(threat: Any) -> bool:
    """Return whether the user's ``threat`` is a table of directions, which requires the ℓ₂ norm."""
    if threat is None or has_moves(threat):
        return False
    return read_labels_and_values(threat)[1].ndim == 2


def read_labels_and_values(threat: Any) -> tuple[list[Any] | None, Array]:
    """Return the column names of ``threat``, or None, and a float64 copy of its radii or directions."""
    is_direction = isinstance(threat, Direction)
    if is_direction:
        threat = threat.vector
    labels, entries = _read_labels_and_entries(threat)
    is_mapping = entries is not threat
    try:
        numbers = to_numeric_array(entries, "threat")
        values = np.array(numbers.toarray() if sparse.issparse(numbers) else numbers, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "threat must be radii or directions as real numbers, or a dict from column names to radii: "
            f"{error}"
        ) from None
    if is_direction:
        if values.ndim == 0 or values.shape[:-1] not in ((), (1,)):
            raise ValueError(f"Direction needs a vector or a table of one row, got shape {values.shape}.")
        return labels, values.reshape(1, -1)
    if values.ndim == 0:
        raise ValueError(
            f"threat must have one radius for each feature, got {threat!r}. Pass a scalar as epsilon."
        )
    if is_mapping and values.ndim > 1:
        raise ValueError(f"threat must have one radius for each feature, not a column. {_RELATIVE_MOVE_HINT}")
    if values.ndim > 2:
        raise ValueError(f"threat must be radii or directions, with one or two axes, got {values.shape}.")
    if values.ndim == 2:
        _check_not_ambiguous_row(values)
    return labels, values


def find_column_indices(labels: list[Any], columns: list[Any] | None, name: str = "threat") -> list[int]:
    """Return the index in X's ``columns`` of each of the ``labels`` in the argument ``name``."""
    if columns is None:
        raise ValueError(
            f"threat names columns, such as {labels[0]!r}, but X is not a data frame with column names. "
            "Pass a frame (in a pipeline, call set_output(transform='pandas')), or the threat as an array."
        )
    indices: dict[Any, list[int]] = {}
    for index, column in enumerate(columns):
        indices.setdefault(column, []).append(index)
    seen = set()
    for label in labels:
        if label not in indices:
            hint = format_column_hint(label, columns, "X")
            raise ValueError(f"{name} names an unknown column, {label!r}. {hint}")
        if label in seen:
            raise ValueError(f"The column name {label!r} is repeated in threat.")
        if len(indices[label]) > 1:
            raise ValueError(f"The column name {label!r} is repeated in X.")
        seen.add(label)
    return [indices[label][0] for label in labels]


def _check_not_zero(values: Array) -> None:
    if not values.any():
        raise ValueError("threat is all zero, so nothing can move. For no attack pass epsilon=0.")


def align_to_columns(
    labels: list[Any] | None, values: Array, n_features: int, columns: list[Any] | None
) -> Array:
    """Reorder the last axis of ``values`` from ``labels`` to X's ``columns``, with zeros for the others."""
    _check_not_zero(values)
    # pandas labels unnamed columns 0, 1, ...
    if columns is None and labels == list(range(n_features)):
        labels = None
    if labels is not None:
        aligned = np.zeros((*values.shape[:-1], n_features))
        aligned[..., find_column_indices(labels, columns)] = values
        return aligned
    if values.shape[-1] != n_features:
        raise ValueError(
            f"threat has length {values.shape[-1]} on its last axis, but X has {n_features} features."
        )
    return values


def _check_values(values: Array, columns: list[Any] | None) -> None:
    """Raise ValueError if ``values`` has a non-finite entry, a negative radius or an extreme scale."""
    invalid_masks = {"missing": np.isnan(values), "infinite": np.isinf(values)}
    if values.ndim == 1:
        invalid_masks["negative"] = values < 0
    for cause, is_invalid in invalid_masks.items():
        if is_invalid.any():
            index = int(np.nonzero(is_invalid)[-1][0])
            column = index if columns is None else columns[index]
            raise ValueError(f"threat is {cause} for column {column!r}.")
    if not 1 / _MAX_SCALE < np.abs(values).max() < _MAX_SCALE:
        raise ValueError("threat is on a scale beyond 1e±45: change X's units.")


def _to_move(entry: Any) -> Move:
    """Convert a radius to a ``Move``. A ``Swap`` has no numeric change."""
    if isinstance(entry, Move):
        return entry
    radius = 0.0 if isinstance(entry, Swap) else check_number(entry, "A radius in threat")
    return Move(radius, radius)


def _parse_swap(swap: Swap, column: int, name: Any) -> ColumnSwap:
    if not isinstance(swap.levels, Mapping):
        return ColumnSwap(column, name, None if swap.levels is None else list(dict.fromkeys(swap.levels)))
    transitions = {source: to_level_list(targets) for source, targets in swap.levels.items()}
    levels = dict.fromkeys(level for targets in transitions.values() for level in targets)
    return ColumnSwap(column, name, list(levels), transitions)


def _parse_conditions(move: Move, column: int, names: list[Any], changing: set[int]) -> list[RowCondition]:
    """Parse the ``where`` of the ``move`` of ``column``. It may not name any of the ``changing`` columns."""
    conditions = []
    for label, levels in (move.where or {}).items():
        (index,) = find_column_indices([label], names, "where")
        if index in changing:
            raise ValueError(f"where must name fixed columns, but threat lets column {label!r} change.")
        # NaN is another spelling of None.
        normalized = [
            None if isinstance(level, float) and np.isnan(level) else level for level in to_level_list(levels)
        ]
        conditions.append(RowCondition(column, index, label, normalized))
    return conditions


def _parse_moves(
    threat: Any, norm: float, n_features: int, columns: list[Any] | None
) -> RadiiThreat | BoxThreat:
    """Parse a ``threat`` with a ``Move`` or a ``Swap``. Moves that are the same for all rows become radii."""
    if norm == 2:
        raise ValueError(
            "A Move or a Swap needs norm=np.inf, under which all features change simultaneously."
        )
    labels, entries = _read_labels_and_entries(threat)
    if isinstance(threat, Move | Swap):
        entries = [threat] * n_features
    # Align the entries' positions, counted from 1, so that 0 marks a column that has no entry.
    entry_positions = np.arange(1, len(entries) + 1, dtype=np.float64)
    positions = align_to_columns(labels, entry_positions, n_features, columns).astype(np.intp)
    entries = [Move(), *entries]
    entries = [entries[position] for position in positions]
    names = list(range(n_features)) if columns is None else columns
    swaps = tuple(
        _parse_swap(entry, index, names[index])
        for index, entry in enumerate(entries)
        if isinstance(entry, Swap)
    )

    moves = [_to_move(entry) for entry in entries]
    steps = np.array([(move.down, move.up) for move in moves], float).T
    if steps.any() or not swaps:
        _check_not_zero(steps)
        _check_values(steps, columns)
    movable = np.flatnonzero(steps.any(axis=0))
    changing = {*movable.tolist(), *(swap.column for swap in swaps)}
    conditions = []
    for index in movable.tolist():
        conditions += _parse_conditions(moves[index], index, names, changing)
    down, up = steps[:, movable]
    lower, upper = np.array([get_numeric_bounds(move) for move in moves], float)[movable].T
    is_relative, is_integer = np.array([(move.relative, move.integer) for move in moves], bool)[movable].T
    boxes = BoxThreat(
        n_features, movable, down, up, is_relative, lower, upper, is_integer, tuple(conditions), swaps
    )
    if boxes.is_centered and not (is_relative.any() or conditions):
        return RadiiThreat(steps[0], norm)
    return boxes


def parse_threat(
    threat: Any, norm: Any, n_features: int, columns: list[Any] | None, X: Any = None
) -> Threat | BoxThreat:
    """Parse the user's ``threat`` and ``norm`` for ``n_features`` features named ``columns`` (or None).

    If ``X`` is given, directions are checked not to be a multiple of its rows.
    """
    norm = check_norm(norm)
    if threat is None:
        return RadiiThreat(np.ones(n_features), norm)
    if has_moves(threat):
        return _parse_moves(threat, norm, n_features, columns)
    values = align_to_columns(*read_labels_and_values(threat), n_features, columns)
    _check_values(values, columns)
    # Flush entries whose squares would underflow, such as those in the tails of a Gaussian peak.
    magnitudes = np.abs(values)
    values[magnitudes < magnitudes.max() / _MAX_SCALE] = 0
    if values.ndim == 1:
        return RadiiThreat(values, norm)
    if norm != 2:
        raise ValueError(
            "A threat of directions needs norm=2. For ℓ∞ give a radius for each feature. "
            f"{_RELATIVE_MOVE_HINT}"
        )
    is_square = len(values) == n_features
    if is_square and np.count_nonzero(values) == np.count_nonzero(values.diagonal()):
        return RadiiThreat(np.abs(values.diagonal()), norm)
    directions = DirectionsThreat(values)
    if X is not None:
        _check_not_multiple_of_features(directions, X)
    return directions


def check_threat(threat: Any, norm: Any, X: Any) -> Threat | BoxThreat:
    """Parse the user's ``threat`` and ``norm`` for ``X``, in any supported container."""
    table = unwrap_xarray(X)
    names = get_column_names(table)
    if not hasattr(table, "shape"):
        table = np.asarray(table)
    return parse_threat(threat, norm, table.shape[1], names, table)


def is_ambiguous_row(values: Matrix) -> bool:
    """Return whether ``values`` could be radii or one direction. With one nonzero entry the two agree."""
    return bool(len(values) == 1 and not (values < 0).any() and np.count_nonzero(values) > 1)


def _check_not_ambiguous_row(values: Matrix) -> None:
    """Reject a nonnegative row, such as NumPy's ``X.std(0, keepdims=True)`` or Polars' ``X.std()``."""
    if is_ambiguous_row(values):
        raise ValueError(
            "threat is a table of one row with no negative entry, which could mean radii or one direction. "
            "For a radius for each feature pass a 1-D array, a dict or a Series: np.ravel(threat) in NumPy, "
            "threat.row(0, named=True) in Polars, threat.iloc[0] in pandas, threat.to_pylist()[0] in Arrow. "
            "For one direction pass fastadv.Direction(threat)."
        )


def _compute_safe_log(magnitudes: Matrix) -> Matrix:
    return np.log(np.maximum(magnitudes, np.finfo(np.float64).tiny))


def _contains_scaled_rows(directions: Matrix, rows: Matrix) -> bool:
    """Return whether some column scaling maps ``rows`` to rows of ``directions``, up to signs.

    Each direction could be the image of one reference row, which gives candidate scale factors. The other
    rows then eliminate the candidates that do not map them to a direction too.
    """
    if len(directions) < len(rows):
        return False
    magnitudes = np.abs(rows)
    reference_row = magnitudes[np.count_nonzero(magnitudes, axis=1).argmax()]
    columns = np.flatnonzero(reference_row)[:_MAX_QUERY_COLUMNS]
    query_rows = np.unique(magnitudes[:, columns], axis=0)
    if len(query_rows) < _MIN_DISTINCT_ROWS:
        return False
    candidates = np.unique(np.abs(directions[:, columns]), axis=0)
    factors = candidates[candidates.all(axis=1)] / reference_row[columns]
    tree = KDTree(_compute_safe_log(candidates))
    for row in query_rows[:: 1 + len(query_rows) // _MAX_QUERY_ROWS]:
        distances, _ = tree.query(
            _compute_safe_log(factors * row), p=np.inf, distance_upper_bound=_ENTRY_RTOL
        )
        factors = factors[np.isfinite(distances)]
    return len(factors) > 0


def _has_one_sign(table: Matrix) -> Mask:
    return (table.min(axis=0) >= 0) | (table.max(axis=0) <= 0)


def _resembles_rows(directions: Matrix, rows: Matrix) -> bool:
    """Return whether ``directions`` is distributed like a scaled sample from the same table as ``rows``.

    Real directions, such as differences of pairs, are unlikely to have one sign wherever a feature does,
    and the same coefficient of variation. Only more directions than columns are tested, since those can
    always be restated with fewer.
    """
    n_directions, n_columns = directions.shape
    if n_directions <= n_columns or min(n_directions, len(rows)) < _MIN_SAMPLE_SIZE:
        return False
    has_one_sign = _has_one_sign(directions)
    if not has_one_sign[_has_one_sign(rows)].all():
        return False
    is_compared = has_one_sign & (np.ptp(rows, axis=0) > 0)
    if is_compared.mean() < 0.5:
        return False
    tables = [np.abs(table[:, is_compared]) for table in (directions, rows)]
    log_variation = _compute_safe_log(np.array([table.std(axis=0) / table.mean(axis=0) for table in tables]))
    standard_error = np.sqrt(1 / n_directions + 1 / len(rows))  # approximate, for the log ratio
    return bool(np.median(np.abs(log_variation[0] - log_variation[1])) < 2 * standard_error)


def _check_not_multiple_of_features(threat: DirectionsThreat, X: TableLike) -> None:
    """Reject a threat such as ``0.1 * X``, which is meant as a tenth of each entry.

    ``X`` may be only a fold of the rows that the threat was computed from, or a test set.
    """
    if len(threat.directions) < _MIN_DISTINCT_ROWS:
        return
    directions = threat.directions[:, threat.movable]
    rows = to_dense(get_column_values(get_first_rows(to_table(X), is_dense=True), threat.movable))
    rows = rows[np.isfinite(rows).all(axis=1)]
    if len(rows) and (_contains_scaled_rows(directions, rows) or _resembles_rows(directions, rows)):
        raise ValueError(
            f"threat looks like a multiple of X or of |X|, but its {len(directions):,} rows would be read as "
            f"directions, which every row may move along. {_RELATIVE_MOVE_HINT} If you do mean directions, "
            "np.linalg.qr(threat, mode='r') states the same ones."
        )
