"""Where an attempt's time went, in words."""

from fr_otel.model.goodput import Account, Part
from fr_otel.text import duration

_WORDS = {
    Part.STEPS: "steps",
    Part.STARTUP: "start-up",
    Part.CHECKPOINT: "checkpoints",
    Part.EVALUATION: "evaluation",
    Part.WAIT: "waits",
    Part.HANG: "hangs",
    Part.OTHER: "other",
}


def time_line(account: Account) -> str:
    """Empty for an account with no time in it."""
    stored = dict(account.seconds)
    parts = {words: stored[part.value] for part, words in _WORDS.items() if stored.get(part.value, 0.0) > 0}
    total_s = sum(parts.values())
    shares = (
        f"{words} {seconds / total_s:.0%}" for words, seconds in parts.items() if seconds >= total_s / 200
    )
    return f"{duration(total_s)} since the processes started: {', '.join(shares)}" if parts else ""
