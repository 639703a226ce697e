r"""LaTeX in double quotes, where JSON and YAML read `\boxed` as a backspace and `oxed`."""

import re

SWALLOWED_COMMAND = re.compile(r"[\a\b\f\v\x1b][a-z]{2}|\t(?:ext\{|frac|imes\b|heta\b)|\r(?:ight|ho\b)")
"""What is left of a command whose backslash was read as an escape."""
