"""One spelling for the many ways of writing the same LaTeX. Words end up between « and »."""

import re
import unicodedata
from itertools import accumulate

from maxent_lightning.boxes import closing_braces

GREEK = {
    chr(code): f"\\{unicodedata.name(chr(code)).split()[-1].lower().replace('lamda', 'lambda')} "
    for code in range(0x3B1, 0x3CA)
}
_SYMBOLS = str.maketrans(
    GREEK
    | dict.fromkeys("\u2212\u2013\u2014", "-")
    | dict.fromkeys("\u00d7\u00b7\u22c5", r"\cdot ")
    | dict.fromkeys("«»", "")
    | {"÷": "/", "\u2044": "/", "±": r"\pm ", "∞": r"\infty ", "°": r"^\circ ", "√": r"\sqrt ", "≈": r"\approx "}
    | {"≤": r"\le ", "⩽": r"\le ", "≥": r"\ge ", "⩾": r"\ge ", "≠": r"\ne ", "∈": r"\in ", "\u222a": r"\cup "}
    | {"∩": r"\cap ", "∅": r"\emptyset ", "∀": r"\forall ", "∃": r"\exists ", "Δ": r"\Delta ", "Ω": r"\Omega "}
    | {"、": ",", "。": "", "€": "", "£": "", "¥": ""}
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|mathrm)\s*(?=\{)")
_STYLE = re.compile(r"\\(?:math(?:bf|it|sf)|boldsymbol|bm|underline|boxed|fbox)\s*(?=\{)")
_FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec(?= ?\\()|csc|ln|log|exp|sqrt|pi"
_TOKEN = r"(\\[a-zA-Z]+|[0-9a-zA-Z])"


def _rules(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_LAYOUT = _rules(
    (r"\s+", " "),
    (r"<sup>([^<]*)</sup>", r"^{\1}"),
    (r"<sub>([^<]*)</sub>", r"_{\1}"),
    (r"(?<=\d)(?:, ?\\! ?|\{,\}|\\,| |\\ )(?=\d{3}(?!\d))", ""),
    (r"\\\\", r" \\cr "),
    (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|limits)(?![a-zA-Z])", ""),
    (r"\\?\$|\\[][()!]|^\*\*|\*\*$", ""),
    (r"\\[,;: ]|\\q?quad|~", " "),
    (r"\\operatorname\s*\{(\w+)\}", r" \1 "),
    (r"\\(?:mathrm|text) ?\{ ?([eid]) ?\}", r" \1"),
    (r"\\(?:text)?color ?\{\w+\}", ""),
    (r"(?<=\d)(?:st|nd|rd|th|\^\{(?:\\text\{)?(?:st|nd|rd|th)\}\}?)(?![a-zA-Z])", ""),
    (r"\\[dt]?frac\{(\\(?:text|mathrm)\{[^{}]*\})\}\{(\\(?:text|mathrm)\{[^{}]*\}(?:\^\{?\d\}?)?)\}$", r"\1/\2"),
    (r"\{ ?\\rm ", r"\\text{"),
)
_SPELLING = _rules(
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\([lg])eq(?:slant)?(?![a-z])", r"\\\1e "),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\\neq", r"\\ne "),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\*\*", "^"),
    (r"\\times|\\ast|\*", r"\\cdot "),
    (r"(?<=\d) ?[xX] ?(?=10 ?\^)", r"\\cdot "),
    (r"\\div(?![a-z])", "/"),
    (r"\\[lc]dots", r"\\dots"),
    (r"\\(?:mid|[lr]?vert)(?![a-z])", "|"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset "),
    (r"\\var(phi|epsilon|theta)", r"\\\1"),
    (r"\\?%", "%"),
    (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree|\\circ *$", "°"),
    (r"(?<![a-zA-Z\\«])(?:infinity|inf)\b|«infinity»", r"\\infty "),
    (r"(^|[(\[,]) *\+ *", r"\1"),
    (r"\\mathbb ?(?:\{R\}|R)|«(?:all )?real numbers»", r"(-\\infty,\\infty)"),
    (r"\b(?:np|math)\.", ""),
    (rf"«({_FUNCTIONS})»|(?<![a-zA-Z\\«])({_FUNCTIONS})(?![a-zA-Z])", r"\\\1\2 "),
    (r"\\(sin|cos|tan) *\^ ?\{ ?-1 ?\}", r"\\arc\1 "),
    (r"\\sqrt *\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\\sqrt +(\d+)", r"\\sqrt{\1}"),
    (rf"\\sqrt *{_TOKEN}", r"\\sqrt{\1}"),
    (rf"\\frac *{_TOKEN}", r"\\frac{\1}"),
    (rf"(\\frac *\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}) *{_TOKEN}", r"\1{\2}"),
    (r"\^ *\(([^()]*)\)", r"^{\1}"),
    (r"\^ *(-?\d+)", r"^{\1}"),
    (r"_ *\{? *«([^»]*)» *\}", r"_{\1}"),
    (r"_ *«([^»]*)»", r"_{\1}"),
    (r"([_^]) *([a-zA-Z]|\d+)", r"\1{\2}"),
    (r"(?<=[\d.])[eE]([+-]?\d+)", r"\\cdot 10^{\1}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<=[\d})])\.(?![\d.]|\\overline|\\bar|\\dot)", ""),
    (r"«\s*»", " "),
    (r" +", " "),
)
_WORDS_THAT_LIST = re.compile(r"(?<![a-zA-Z\\])(?:and|or)(?![a-zA-Z])|[或和]")


def normalise(text: str) -> str:
    """Drop what only affects the look of an answer, and spell the rest in one way."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda run: f"^{{{run[0]}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda glyph: f" {glyph[0]}", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    if "\\begin" not in text:  # Outside a matrix, a doubled backslash is one that was escaped once too often.
        text = re.sub(r"\\\\(?=[a-zA-Z{}])", r"\\", text)
    for pattern, replacement in _LAYOUT:
        text = pattern.sub(replacement, text)
    text = _unwrap(_unwrap(text, _STYLE, "", ""), _TEXT, "«", "»")
    text = re.sub("«([^«»]*)»", _reopen_words, text)
    text = _WORDS_THAT_LIST.sub(";", text)
    for pattern, replacement in _SPELLING:
        text = pattern.sub(replacement, text)
    return text.strip(" .,;")


def _unwrap(text: str, command: re.Pattern[str], before: str, after: str) -> str:
    while (match := command.search(text)) and (end := closing_braces(text).get(match.end())):
        text = f"{text[: match.start()]}{before}{text[match.end() + 1 : end]}{after}{text[end + 1 :]}"
    return text


def _reopen_words(words: re.Match[str]) -> str:
    """Keep only the words of a text group marked: its numbers, brackets and separators take part in the maths."""
    pieces = re.split(r"(\b(?:and|or)\b|[,;=%<>()\[\]或和]|(?<![\w^{-])-?\d[\d.:/]*)", words[1])
    return " ".join(piece if at % 2 else f"«{piece.strip()}»" for at, piece in enumerate(pieces) if piece.strip())


def compact(text: str) -> str:
    """Normalised text without the marks and spaces that carry no meaning: `1 2` is not `12`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text.replace("«", "").replace("»", ""))


def split(text: str, separator: str) -> list[str]:
    """Split at a pattern, wherever it is outside all brackets."""
    pieces, start, depth = [], 0, 0
    for match in re.finditer(rf"(?P<open>[(\[{{]|\\begin)|(?P<close>[)\]}}]|\\end)|{separator}", text):
        depth += bool(match["open"]) - bool(match["close"])
        if depth == 0 and not match["open"] and not match["close"]:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]


def enclosed(text: str) -> tuple[str, str] | None:
    """The brackets and the content of a text that is one bracketed whole, such as `(1, 2]`."""
    match = re.fullmatch(r"\\?([(\[{])(.*?)\\?([)\]}])", text)
    return (match[1] + match[3], match[2].strip()) if match and min(depths(match[2]), default=0) >= 0 else None


def depths(text: str) -> list[int]:
    """How deeply nested the text is after each of its brackets."""
    return list(accumulate(1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", text)))
