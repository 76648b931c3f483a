"""Which of a group's collectives are sampled by default: traced by the agent, and given a site by the hook.

The choice depends on the op's number alone, so every rank and both sides make the same.
"""

FIRST_OPS = 1000
_ONE_IN = 100


def _of_block(block: int) -> int:
    """Scrambled, so that the sample is not in time with the job's steps."""
    mixed = block * 0x9E3779B97F4A7C15 % 2**64
    return block * _ONE_IN + ((mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64 >> 32) % _ONE_IN


def is_sampled(seq: int) -> bool:
    return seq <= FIRST_OPS or seq == _of_block(seq // _ONE_IN)


def next_sampled(after: int) -> int:
    if after < FIRST_OPS:
        return after + 1
    seq = _of_block(after // _ONE_IN)
    return seq if seq > after else _of_block(after // _ONE_IN + 1)
