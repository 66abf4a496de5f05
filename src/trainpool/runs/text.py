"""Numbers, money and durations, as people read them."""

import math


def number(value: float, digits: int = 6) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "-∞"
    return f"{int(value):,}" if value == int(value) and abs(value) < 1e9 else f"{value:.{digits}g}"


def hours_text(hours: float) -> str:
    return f"{hours:,.2f}" if hours >= 0.005 or not hours else "<0.01"


def money_text(amount: float, currency: str | None) -> str:
    return f"{hours_text(amount)} {currency}"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(min(seconds, 1e12)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def fine_duration_text(seconds: float) -> str:
    """With tenths while it is short, as the ticks of a short run need."""
    return f"{round(seconds, 1):g}s" if seconds < 10 else duration_text(seconds)
