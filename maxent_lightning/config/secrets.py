"""Keeping keys, tokens and passwords out of `config.yaml` and reports, both of which get passed around."""

import re

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(
    r"(api|access|secret|private|account|license)[_-]?key|secret|passw(or)?d|passphrase|authorization|credential|cookie"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!per_)token$|webhook|^(auth|headers)$",
    re.IGNORECASE,
)
_SECRETS_IN_TEXT = (
    (r"(?<=://)[^/\s]*@", ""),
    (r'(://[^\s?"]*)\?[^\s"]+', r"\1"),  # the whole query, since signed links give their keys any name
    (r'\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|Bearer [^\s"]+)', HIDDEN),
)


def is_secret(name: object, value: object) -> bool:
    """By the setting's name. A switch or a null gives nothing away."""
    return bool(_SECRET_NAME.search(str(name))) and not isinstance(value, bool | None)


def scrubbed(text: str) -> str:
    """Without the credentials and queries of URLs, and without what looks like a token."""
    for pattern, replacement in _SECRETS_IN_TEXT:
        text = re.sub(pattern, replacement, text)
    return text
