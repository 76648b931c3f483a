"""How a rank's time divides between its own work and waiting: the input for finding stragglers."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Pace:
    pass
