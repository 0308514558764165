"""What an attacker may do to a row: its norm of θ, its worst move, and its columns by name."""

from fastadv._threat.models import BoxThreat, DirectionsThreat, RadiiThreat, RowwiseThreat, Threat
from fastadv._threat.parsing import (
    check_epsilon,
    check_norm,
    check_threat,
    has_directions,
    has_moves,
    parse_threat,
)

__all__ = [
    "BoxThreat",
    "DirectionsThreat",
    "RadiiThreat",
    "RowwiseThreat",
    "Threat",
    "check_epsilon",
    "check_norm",
    "check_threat",
    "has_directions",
    "has_moves",
    "parse_threat",
]
