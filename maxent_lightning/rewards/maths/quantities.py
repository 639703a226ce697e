"""Plain numbers, read exactly, and the units that follow a value."""

import re
from fractions import Fraction

from maxent_lightning.rewards.maths.notation import compact

_DECIMAL = r"\d+(?:\.\d+)?"
_FRACTION = re.compile(rf"\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}}|({_DECIMAL})/(-?{_DECIMAL})")
_MIXED = re.compile(r"(\d+)(\\frac\{\d+\}\{\d+\}| \d+/\d+)")
_SCIENTIFIC = re.compile(rf"(?:({_DECIMAL})\\cdot)?10\^\{{([+-]?\d{{1,3}})\}}")
_REPEATING = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar|dot)\{?(\d+)\}?")

_SPELLINGS = {
    "%": "% percent percentage pct",
    "°": "° degree deg",
    "rad": "rad radian",
    "mm": "mm millimeter millimetre",
    "cm": "cm centimeter centimetre",
    "m": "m meter metre",
    "km": "km kilometer kilometre",
    "in": "in inch inche",
    "ft": "ft foot feet",
    "yd": "yd yard",
    "mi": "mi mile",
    "mg": "mg milligram",
    "g": "g gram",
    "kg": "kg kilogram",
    "lb": "lb pound",
    "oz": "oz ounce",
    "ml": "ml milliliter millilitre",
    "l": "l liter litre",
    "s": "s sec second",
    "min": "min minute",
    "h": "h hr hour",
    "mi /h": "mph",
    "c": "c celsius",
    "f": "f fahrenheit",
    **{unit: unit for unit in ("day", "week", "month", "year", "cent", "dollar", "am", "pm", "nm", "hz", "ev")},
}
_UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NOT_UNITS = {"not", "no", "least", "most", "more", "less", "wrong", "squared", "cubed", "factorial", "plus", "minus"}
_NOT_UNITS |= {"dozen", "halves", "thirds", "fourths", "fifths", "tenths", "hundredths", "thousandths"}
_POWERS = {"square": "2", "sq": "2", "cubic": "3"}
_PER = ("/", "per", "a", "an", "each")
_MARKED_UNIT = re.compile(r"(?<![ °])(?: ?° ?)?(?: ?\\mu ?| ?\( ?)? ?«(?:[^«»]*»(?:\^\{-?\d\}|\\cdot|[ /()])*«)*[^«»]*»"
                          r"(?: ?\^\{-?\d\})?[ )]*$")  # fmt: skip
_BARE_UNIT = re.compile(r"(?<=[\d}])(?: ?%| ?° ?[CF]?| [a-zA-Z][a-zA-Z./ ]+(?:\^\{\d\})?|[ck]m|kg)$")
_SIGN = re.compile(r" ?[%°]$")
_BASE = re.compile(r"([0-9][0-9A-F.]*)_\{(\d+)\}")


def number(text: str) -> Fraction | None:
    """The value of a decimal, a fraction, a mixed number or a power of ten; None for anything else."""
    text = compact(text)
    try:
        value = _unsigned(text.removeprefix("-"))
    except ZeroDivisionError:
        return None
    return -value if value is not None and text.startswith("-") else value


def _unsigned(text: str) -> Fraction | None:
    if re.fullmatch(_DECIMAL, text):
        return Fraction(text)
    if match := _FRACTION.fullmatch(text):
        return Fraction(match[1] or match[3]) / Fraction(match[2] or match[4])
    if match := _MIXED.fullmatch(text):
        return int(match[1]) + (_unsigned(match[2].strip()) or Fraction(0))
    if match := _SCIENTIFIC.fullmatch(text):
        return Fraction(match[1] or 1) * Fraction(10) ** int(match[2])
    if match := _REPEATING.fullmatch(text):
        whole, fixed, cycle = match.groups()
        return (int(whole + fixed) + Fraction(int(cycle), 10 ** len(cycle) - 1)) / 10 ** len(fixed)
    return None


def rounding_error(text: str) -> Fraction:
    """How far a value may be from this decimal: half of its last place if it is long, like 0.333333, else nothing."""
    match = re.fullmatch(r"-?(\d+)\.(\d{5,})", compact(text))
    long = match and len((match[1] + match[2]).strip("0")) >= 6
    return Fraction(1, 2 * 10 ** len(match[2])) if match and long else Fraction(0)


def split_unit(text: str) -> tuple[str, str | None]:
    """The value and its unit: the short names and powers of its known parts, if any; None for no unit."""
    if match := _BASE.fullmatch(compact(text)):
        return match[1], f"base {match[2]}"
    match = _MARKED_UNIT.search(text) or _BARE_UNIT.search(text) or _SIGN.search(text)
    if not match or not (value := text[: match.start()].strip()) or "«" in value:
        return text, None
    suffix = re.sub(r"\\[a-z]+|\.", "", match[0].lower())
    words = re.findall(r"[^\W\d]+|[%°]", suffix)
    if not words or not _NOT_UNITS.isdisjoint(words) or not _reads_as_unit(match[0], words[0], _unit(words[0])):
        return text, None
    if words[0] in _SCALES:
        return rf"{value}\cdot 10^{{{_SCALES[words[0]]}}}", ""
    powers = re.findall(r"\^\{-?([2-9])\}", match[0]) + [_POWERS[word] for word in words if word in _POWERS]
    return value, " ".join([*_known_parts(suffix), *powers])


def _unit(word: str) -> str | None:
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))


def _known_parts(suffix: str) -> list[str]:
    """The short names, with a slash before those that divide, up to any prose, as in `cm in length`."""
    parts: list[str] = []
    divides = False
    for word, inverse in re.findall(r"([^\W\d]+|[%°/])(»? ?\^\{-)?", suffix):
        if word in _PER:
            divides = True
        elif parts and not divides and word in ("in", "of", "for", "at"):
            break
        elif unit := _unit(word):
            parts.append(f"/{unit}" if divides or inverse else unit)
    return parts


def units_agree(first: str | None, second: str | None) -> bool:
    """Whether the known parts are the same. A power may be left out: `cm` goes with `cm^2`, but not with `cm/s`."""
    less, more = sorted((set((unit or "").split()) for unit in (first, second)), key=len)
    left_out = {part for part in more - less if not part.isdigit()}
    names_nothing = all(part.isdigit() or part.startswith("/") for part in less)  # as in $5 per hour
    return less <= more and (names_nothing or left_out <= {"°", "c", "f"})


def _reads_as_unit(suffix: str, word: str, unit: str | None) -> bool:
    """Outside `\\text`, a few letters are more likely a product of variables, as in `2 ab`."""
    if "«" in suffix or unit in ("%", "°"):
        return True
    return len(word) >= 4 or (unit is not None and (len(word) > 1 or "/" in suffix))
