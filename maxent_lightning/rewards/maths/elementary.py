"""A reader for the elementary LaTeX that most answers are in. math-verify's is far wider, and far slower."""

import re
from collections.abc import Callable

import sympy

from maxent_lightning.rewards.maths.notation import GREEK

_TOKEN = re.compile(
    r"\d+ ?\\frac\{\d+\}\{\d+\}|\d+(?:\.\d+)?|(?:\\(?!log)[a-zA-Z]+|[a-zA-Z]) ?_\{[^{}]*\}|\\[a-zA-Z]+|\S"
)
_FUNCTIONS: dict[str, Callable[..., sympy.Expr]] = {
    r"\sin": sympy.sin,
    r"\cos": sympy.cos,
    r"\tan": sympy.tan,
    r"\cot": sympy.cot,
    r"\sec": sympy.sec,
    r"\csc": sympy.csc,
    r"\arcsin": sympy.asin,
    r"\arccos": sympy.acos,
    r"\arctan": sympy.atan,
    r"\sinh": sympy.sinh,
    r"\cosh": sympy.cosh,
    r"\tanh": sympy.tanh,
    r"\exp": sympy.exp,
    r"\ln": sympy.log,
    r"\log": lambda value, base=10: sympy.log(value, base),
}
_BRACKETS: dict[str, tuple[str, Callable[[sympy.Expr], sympy.Expr]]] = {
    "(": (")", sympy.Id),
    "[": ("]", sympy.Id),
    "{": ("}", sympy.Id),
    "|": ("|", sympy.Abs),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
}
_CONSTANTS = {r"\pi": sympy.pi, "e": sympy.E, "i": sympy.I, r"\infty": sympy.oo}
_NAMES = {name.strip() for name in GREEK.values()} | {r"\Delta", r"\Omega", r"\Phi", r"\hbar", r"\ell", r"\dots"}
_RELATIONS = {"=": sympy.Eq, r"\ne": sympy.Ne, "<": sympy.Lt, ">": sympy.Gt, r"\le": sympy.Le, r"\ge": sympy.Ge}
_ENDS_A_PRODUCT = {*_RELATIONS, "", "+", "-", ")", "]", "}", r"\rfloor", r"\rceil"}
_OPERATORS = (r"\cdot", "/", ":")


class NotElementary(Exception):
    """The text holds something that this reader does not know."""


def read(latex: str) -> sympy.Basic:
    """An expression or one relation, from normalised LaTeX. Decimals are exact."""
    reader = _Reader(_TOKEN.findall(latex))
    whole = reader.sum()
    if (relation := _RELATIONS.get(reader.next)) and reader.take(reader.next):
        whole = relation(whole, reader.sum(), evaluate=False)
    reader.expect("")
    return whole


class _Reader:
    """Recursive descent, one method for each level of precedence."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens, self._at = [*tokens, "", "", ""], 0
        self._closers: list[str] = []

    @property
    def next(self) -> str:
        return self._tokens[self._at]

    def take(self, token: str) -> bool:
        found = self.next == token
        self._at += found
        return found

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise NotElementary

    def sum(self) -> sympy.Expr:
        value = self.product()
        while self.next in ("+", "-"):
            value += self.product()
        return value

    def _product_ends(self) -> bool:
        return self.next in _ENDS_A_PRODUCT or [self.next] == self._closers[-1:]

    def product(self) -> sympy.Expr:
        value = self.signed()
        while not self._product_ends():
            if self.take("/") or self.take(":"):
                value /= self.signed()
            elif self.take(r"\cdot"):
                value *= self.signed()
            elif self.next[0].isdigit() and self._tokens[self._at - 1][0].isdigit():
                raise NotElementary
            else:
                value *= self.power()
        return value

    def signed(self) -> sympy.Expr:
        sign = 1
        while self.next in ("+", "-"):
            sign *= -1 if self.next == "-" else 1
            self._at += 1
        return sign * self.power()

    def power(self) -> sympy.Expr:
        value = self.atom()
        while True:
            if self.take("^"):
                value **= self.atom()
            elif self.take("!"):
                value = sympy.factorial2(value) if self.take("!") else sympy.factorial(value)
            elif self.take("°"):
                value *= sympy.pi / 180
            elif self.take("%"):
                value /= 100
            else:
                return value

    def atom(self) -> sympy.Expr:
        token = self.next
        self._at += 1
        if re.match("[0-9]", token):  # A decimal, or a mixed number.
            whole, *fraction = re.findall(r"[\d.]+", token)
            return sympy.Rational(whole) + (sympy.Rational(*map(int, fraction)) if fraction else 0)
        if token in _BRACKETS:
            closer, function = _BRACKETS[token]
            self._closers.append(closer)
            value = self.sum()
            self.expect(self._closers.pop())
            return function(value)
        if token == r"\frac":
            return self.atom() / self.atom()
        if token == r"\binom":
            return sympy.binomial(self.atom(), self.atom())
        if token == r"\sqrt":
            degree = self.atom() if self.next == "[" else sympy.Integer(2)
            value = self.atom()
            return -sympy.root(-value, degree) if value.is_negative and degree.is_odd else sympy.root(value, degree)
        if token in _FUNCTIONS:
            return self.call(token)
        return _CONSTANTS[token] if token in _CONSTANTS else self.symbol(token)

    def call(self, name: str) -> sympy.Expr:
        """Without brackets, the argument runs up to the next operator or function: `\\sin 2x \\cos x`."""
        base = [self.atom()] if name == r"\log" and self.take("_") else []
        exponent = self.atom() if self.take("^") else 1
        bracketed = self.next in ("(", "[", "{")
        argument = self.atom() if bracketed else self.power()
        while not (bracketed or self._product_ends() or self.next in _FUNCTIONS or self.next in _OPERATORS):
            argument *= self.power()
        return _FUNCTIONS[name](argument, *base) ** exponent

    def symbol(self, token: str) -> sympy.Symbol:
        """A letter, with any subscript. `I(0)` and `f(x)` are names too, while `a(b + c)` is a product."""
        letter = token.partition("_")[0].strip()
        if letter not in _NAMES and not re.fullmatch("[a-zA-Z]", letter):
            raise NotElementary
        call = "".join(self._tokens[self._at : self._at + 3])
        if re.fullmatch(r"\(\w+\)", call):
            token, self._at = token + call, self._at + 3
        return sympy.Symbol(re.sub(r"[\\ ]", "", token))
