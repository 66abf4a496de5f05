"""A workbook's value as its number format shows it, in English and with no padding."""

from __future__ import annotations

import functools
import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

_PIECE = re.compile(r'(?is)"[^"]*"|[\\_*].|\[.*?\]|general|am/pm|e[+-]|y+|m+|d+|h+|s+|.')
_CONDITION = re.compile(r"\[([<>=]+)(-?[\d.]+)\]")
_TESTS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
# These follow the settings of whoever opens the file.
_LOCAL = dict.fromkeys(["mm-dd-yy", "[$-f800]", "[$-x-sysdate]"], "yyyy-mm-dd")
_LOCAL |= dict.fromkeys(["[$-f400]", "[$-x-systime]"], "hh:mm:ss")
_LOCAL["m/d/yy h:mm"] = "yyyy-mm-dd hh:mm"
_NAMED = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p", "yy": "%y"}
_DIGITS = ("0", "#", "?")


def shown(value: Any, code: str) -> str:
    """Raises ValueError for a format that is not known."""
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections(code)
    if isinstance(value, str):
        pieces = sections[-1] if "@" in sections[-1] else ["@"]
        return "".join(value if piece == "@" else _literal(piece) for piece in pieces)
    if isinstance(value, (date, time, timedelta)):
        local = _LOCAL.get(code) or _LOCAL.get(sections[0][0].lower(), code)
        return _moment(value, _sections(local)[0])
    # A workbook keeps 15 digits.
    number, sections = Decimal(f"{value:.15g}"), [s for s in sections if "@" not in s]
    if not sections or code == "General":
        return str(value) if isinstance(value, int) else f"{number:f}"
    usual = ["[>0]", "[<0]"] if sections[2:] else ["[>=0]"]
    for place, pieces in enumerate(sections):
        test = next(filter(None, map(_CONDITION.match, [*pieces, *usual[place:][:1]])), None)
        if not test or getattr(operator, _TESTS[test[1]])(number, Decimal(test[2])):
            break
    text = _number(abs(number), pieces).strip()
    # A section for negative numbers has its own sign.
    return f"-{text}" if number < 0 and place != 1 and re.search("[1-9]", text) else text


@functools.lru_cache(256)
def _sections(code: str) -> list[list[str]]:
    found: list[list[str]] = [[]]
    for piece in _PIECE.findall(code):
        if piece == ";":
            found.append([])
        else:
            found[-1].append(piece)
    return found


def _literal(piece: str) -> str:
    if piece.startswith("[$"):
        return piece[2:-1].partition("-")[0]
    if re.match(r"(?i)\[(db|nat)num|[beg]$", piece):
        raise ValueError(piece)
    return {'"': piece[1:-1], "\\": piece[1:], "_": "", "*": "", "[": ""}.get(piece[0], piece)


def _number(number: Decimal, pieces: list[str]) -> str:
    number *= 100 ** pieces.count("%")
    places = [n for n, piece in enumerate(pieces) if piece in _DIGITS]
    if not places:
        plain = f"{number.normalize():f}"
        return "".join(plain if p.lower() == "general" else _literal(p) for p in pieces)
    if "/" in pieces[places[0] : places[-1] + 2]:
        return _fraction(number, "".join(pieces))
    if mark := next((n for n, piece in enumerate(pieces) if piece.upper() in ("E+", "E-")), 0):
        width = sum(n < (pieces.index(".") if "." in pieces else mark) for n in places) or 1
        kept = Context(sum(n < mark for n in places), ROUND_HALF_UP)
        power = kept.plus(number).adjusted() // width * width if number else 0
        sign = "-" if power < 0 else pieces[mark][1].strip("-")
        first = _number(number.scaleb(-power), pieces[:mark])
        return f"{first}{pieces[mark][0]}{sign}{_number(Decimal(abs(power)), pieces[mark + 1 :])}"
    number /= 1000 ** pieces[places[-1] :].count(",")
    point = pieces.index(".") if "." in pieces else len(pieces)
    left, right = [n for n in places if n < point], [n for n in places if n > point]
    rounded = number.scaleb(len(right)).to_integral_value(ROUND_HALF_UP)
    whole, part = divmod(int(rounded), 10 ** len(right))
    zeros = [sum(pieces[n] == "0" for n in side) for side in (left, right)]
    before = str(whole or "").zfill(zeros[0])
    after = str(part).zfill(len(right)).rstrip("0").ljust(zeros[1], "0")
    texts = ["" if piece in (*_DIGITS, ",") else _literal(piece) for piece in pieces]
    for place, digit in zip(right, after):
        texts[place] = digit
    if "," in pieces[places[0] : places[-1]]:
        before = re.sub(r"\B(?=(\d{3})+$)", ",", before)
    # From the right, since text may stand between the digits. The first place takes the rest.
    for place in left[:0:-1]:
        texts[place], before = before[-1:], before[:-1]
    start = min(places[0], point)
    return "".join([*texts[:start], before, *texts[start:]])


def _fraction(number: Decimal, code: str) -> str:
    if not (found := re.fullmatch(r"(#\\? )?\?+/(\?+)", code)):
        raise ValueError(code)
    near = Fraction(number).limit_denominator(10 ** len(found[2]) - 1)
    whole, part = divmod(near, 1) if found[1] else (0, near)
    return f"{whole or ''} {part.numerator}/{part.denominator}" if part else str(whole)


def _moment(value: Any, pieces: list[str]) -> str:
    first, words = datetime(1899, 12, 31), [piece.lower() for piece in pieces]
    if isinstance(value, (time, timedelta)):
        value = datetime.combine(first, value) if isinstance(value, time) else first + value
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    value = (value + timedelta(seconds=0.5)).replace(microsecond=0)
    is_foreign = any(re.fullmatch(r"\[\$-\w+(?<!09)(?<!-en)\]", word) for word in words)
    if "0" in words or (is_foreign and {"mmm", "mmmm", "ddd", "dddd"} & set(words)):
        raise ValueError(words)
    hour = (value.hour + 11) % 12 + 1 if "am/pm" in words else value.hour
    fields = {"y": value.year, "m": value.month, "d": value.day, "h": hour, "s": value.second}
    units = [(n, word.strip("[]")[0]) for n, word in enumerate(words) if _is_unit(word)]
    texts = [
        value.strftime(_NAMED[w]) if w in _NAMED else _literal(p) for w, p in zip(words, pieces)
    ]
    for number, (place, unit) in enumerate(units):
        word, count = words[place], fields[unit]
        # Beside hours or seconds, `m` is for minutes.
        if word[0] == "[":
            count = (value - first) // timedelta(seconds={"h": 3600, "m": 60, "s": 1}[unit])
        elif unit == "m" and (
            (number and units[number - 1][1] == "h") or "s" in dict(units[number:][:2]).values()
        ):
            count = value.minute
        if len(word) > 4:
            raise ValueError(word)
        if word not in _NAMED:
            texts[place] = str(count).zfill(len(word.strip("[]")))
    return "".join(texts).strip()


def _is_unit(word: str) -> bool:
    return bool(re.fullmatch(r"[ymdhs]+|\[[hms]+\]", word))
