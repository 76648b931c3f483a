"""Which of a group's collectives the hook gives a site, and which of those the agent traces by default.

The choice depends on the group's name and the op's number alone, so every rank and node makes the same.
"""

import re

FIRST_OPS = 1000
# Besides the default group, so many groups have their first ops traced, and so many of them.
EARLY_GROUPS, FIRST_OF_OTHERS = 20, 50
_ONE_IN = 100


def _of_block(block: int) -> int:
    """Returns the block's sampled op.

    It is scrambled, so that the sample is not in time with the job's steps.
    """
    mixed = block * 0x9E3779B97F4A7C15 % 2**64
    return block * _ONE_IN + ((mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64 >> 32) % _ONE_IN


def is_sampled(seq: int) -> bool:
    return seq <= FIRST_OPS or seq == _of_block(seq // _ONE_IN)


def next_sampled(after: int) -> int:
    if after < FIRST_OPS:
        return after + 1
    seq = _of_block(after // _ONE_IN)
    return seq if seq > after else _of_block(after // _ONE_IN + 1)


def first_traced(group: str) -> int:
    """How many of its first ops are all traced. torch numbers most groups in the order of their making."""
    found = re.match(r"[0-9]{1,2}\b", group)
    number = int(found[0]) if found else EARLY_GROUPS + 1
    return FIRST_OPS if number == 0 else FIRST_OF_OTHERS if number <= EARLY_GROUPS else 0


def is_traced(group: str, seq: int) -> bool:
    """Whether the op is traced by default. Every such op is also sampled, so its spans have a line."""
    return seq == _of_block(seq // _ONE_IN) or (seq <= FIRST_OPS and seq <= first_traced(group))
