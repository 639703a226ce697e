"""Comparing two expressions or relations with SymPy. This can take for ever, so only workers import it."""

import functools
import random
import re
from collections.abc import Iterator
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational
from sympy.parsing import sympy_parser

from maxent_lightning.rewards.maths import elementary
from maxent_lightning.rewards.maths.quantities import rounding_error

_DIGITS = 60
_TOLERANCE = sympy.Rational(1, 10**45)
_DISCRETE = (sympy.floor, sympy.ceiling, sympy.factorial, sympy.binomial, sympy.Mod, sympy.Sum, sympy.Product)
_NOT_FINITE = (sympy.nan, sympy.zoo, sympy.oo, -sympy.oo)


def forbid_eval() -> None:
    """SymPy reads any string that it is handed with `eval`, and the LaTeX parser hands it some. Allow numerals only."""

    def read_numeral(text: str, *_: Any, **__: Any) -> sympy.Rational:
        if not re.fullmatch(r"[+-]?\d*\.?\d+", text):
            raise ValueError("Only numerals are read from strings.")
        return sympy.Rational(text)

    sympy_parser.parse_expr = read_numeral


def equal(answer: str, gold: str) -> bool:
    """Whether two pieces of LaTeX have the same value, or state the same relation."""
    ours, theirs = _parse(answer), _parse(gold)
    if ours is None or theirs is None:
        return False
    if _is_scalar(ours) and _is_scalar(theirs):
        return _same_function(ours, theirs, max(rounding_error(answer), rounding_error(gold)))
    if all(isinstance(each, Relational) and all(map(_is_scalar, each.args)) for each in (ours, theirs)):
        return _same_relation(ours, theirs)
    if isinstance(ours, Relational) != isinstance(theirs, Relational):
        return False
    return verify(theirs, ours, float_rounding=30, timeout_seconds=None)


@functools.lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    try:
        return elementary.read(latex)
    except elementary.NotElementary:
        return _parse_with_math_verify(latex)


def _parse_with_math_verify(latex: str) -> Any:
    # It would add or multiply numbers that merely stand side by side, and drop a number's base or an unknown word.
    if re.search(r"\d \d|(?<![a-zA-Z_{])\d+_|«", latex):
        return None
    latex = latex.replace(r"\cr", r"\\").replace("%", r"\%").replace("°", r"\cdot\frac{\pi}{180}")
    try:
        parsed = latex2sympy(
            latex, normalization_config=None, conversion_config=ConversionConfig(lowercase_symbols=False)
        )
    except MemoryError:
        raise
    except Exception:  # noqa: BLE001 - the parser reports bad LaTeX as a bare Exception.
        return None
    if not isinstance(parsed, sympy.Basic):
        return parsed
    constants = {"i": sympy.I, "e": sympy.E}
    exact = {each: constants[each.name] for each in parsed.atoms(sympy.Symbol) if each.name in constants}
    exact |= {each: sympy.Rational(str(each)) for each in parsed.atoms(sympy.Float)}
    with sympy.evaluate(False):
        parsed = parsed.xreplace(exact)
    return parsed.replace(lambda part: isinstance(part, AppliedUndef), _without_call)


def _without_call(call: AppliedUndef) -> sympy.Expr:
    """`a(b + c)` is a product, while `I(0)` and `f(x, y)` are names."""
    if len(call.args) == 1 and not call.args[0].is_Atom:
        return sympy.Symbol(call.name) * call.args[0]
    return sympy.Symbol(str(call))


def _is_scalar(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix


def _samples(ours: sympy.Expr, theirs: sympy.Expr) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """Both values at fixed points, which tells expressions apart far sooner than simplifying them would."""
    symbols = {symbol: re.sub("[{}]", "", str(symbol)) for symbol in ours.free_symbols | theirs.free_symbols}
    names, draw = sorted(set(symbols.values())), random.Random(0)
    signs = any(power.base == -1 for each in (ours, theirs) for power in each.atoms(sympy.Pow))
    if not names:
        ranges = [(0, 0, 1)]
    elif signs or ours.has(*_DISCRETE) or theirs.has(*_DISCRETE):
        ranges = [(low, low + 3 * len(names) - 3, 1) for low in range(2, 26)]
    else:
        ranges = [(100, 900, 1009), (100, 900, 1013), (1100, 4000, 1019), (4000, 9000, 1021), (-3000, -100, 1031)]
        ranges += [(-3000, 3000, 1033)] * (len(names) - 1)
    for low, high, denominator in ranges:
        point = {name: sympy.Rational(draw.randint(low, high), denominator) for name in names}
        values = {symbol: point[name] for symbol, name in symbols.items()}
        yield ours.subs(values).doit(), theirs.subs(values).doit()


def _same_function(ours: sympy.Expr, theirs: sympy.Expr, slack: Any) -> bool:
    """Equal at the first point where both are defined, and at each later one where both are real."""
    compared = False
    for our_value, their_value in _samples(ours, theirs):
        if our_value.has(*_NOT_FINITE) or their_value.has(*_NOT_FINITE):
            if not (ours.free_symbols or theirs.free_symbols):
                return our_value == their_value and our_value.is_extended_real is True
            continue
        if not _close(our_value, their_value, slack):
            real = all(value.evalf().is_real for value in (our_value, their_value))
            if real or not compared or ours.has(sympy.I) or theirs.has(sympy.I):
                return False
        compared = True
    return compared


def _close(ours: sympy.Expr, theirs: sympy.Expr, slack: Any = 0) -> bool:
    if ours == theirs or (ours.is_Rational and theirs.is_Rational):
        return bool(ours == theirs or abs(ours - theirs) <= slack)
    if ours == 0 or theirs == 0:
        # Rounding noise shrinks as the precision grows; a true value, however small, stays.
        coarse, fine = (abs((ours - theirs).evalf(digits, maxn=2 * digits)) for digits in (_DIGITS, 3 * _DIGITS))
        return bool(fine.is_Number and fine <= _TOLERANCE * coarse)
    our_value, their_value = ours.evalf(_DIGITS), theirs.evalf(_DIGITS)
    gap, size = abs(sympy.expand(our_value - their_value)), abs(their_value)
    return bool(gap.is_Number and size.is_Number and gap <= max(slack, _TOLERANCE * size))


def _same_relation(ours: Relational, theirs: Relational) -> bool:
    """Whether one is the other with terms moved across, or multiplied through by a constant."""
    ours, theirs = (each.reversed if each.rel_op in (">", ">=") else each for each in (ours, theirs))
    if ours.rel_op != theirs.rel_op:
        return False
    ratios = [our / their for our, their in _samples(ours.lhs - ours.rhs, theirs.lhs - theirs.rhs) if their != 0]
    ratios = [ratio for ratio in ratios if not ratio.has(*_NOT_FINITE)]
    if len(ratios) < 2 or not all(_close(ratio, ratios[0]) for ratio in ratios[1:]):
        return False
    return bool(ratios[0] != 0 if ours.rel_op in ("==", "!=") else ratios[0].evalf().is_positive)
