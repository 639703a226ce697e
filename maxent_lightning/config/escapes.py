r"""LaTeX in double quotes, where JSON and YAML read `\boxed` as a backspace and `oxed`."""

import re

SWALLOWED_COMMAND = re.compile(
    r"[\a\b\f\v\x1b][a-z]{2}"
    r"|\t(?:ext[a-z]{0,2}\{|frac|ilde\{|(?:imes|heta|an|au|o|riangle)\b)"
    r"|\r(?:ight|(?:ho|angle|floor|ceil)\b)"
    r"|\n(?:eq|abla)\b"
    r"|\u2028(?:eft|ambda\b)|\u2029(?:i|hi|si)\b"  # YAML's \L and \P
)
"""What is left of a command whose backslash was read as an escape."""
