"""Hides the credentials in text that others will read, such as a report's command and addresses."""

import re

HIDDEN = "***"

# A password may hold a slash or an @. In hf://NAME@REVISION, the @ follows no user.
_USER = re.compile(r"(?<=://)[^/\s:@]*:\S*@|(?<=://)(?<!hf://)[^/\s]+@")
_QUERY = re.compile(r"(://[^\s?#]*[?#])(?!\*\*\*)\S+")
_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}\b|gh[pousr]_\w{30,}|github_pat_\w{30,}"
    r"|sk-[\w-]{30,}|(?<=Bearer )[\w.~+/=-]{16,})"
)
_SECRET_NAME = (
    r"token|secrets?|pass(word|wd|phrase)|(?<![a-z])(pass|pwd|auth)|credentials?|authorization"
    r"|cookies?|(api|access|secret|private|license)[_-]?key(_id)?|headers"
)
_SECRET_VALUE = re.compile(
    rf"""((?:(?:{_SECRET_NAME})(?:\.[\w.-]+)?|\bresources\b.*?\benv\b[\w.]*)['"]?\s*[=:]).+""",
    re.IGNORECASE | re.DOTALL,
)


def without_credentials(text: str) -> str:
    """Hides the user, password and query of each address, and tokens of well-known forms."""
    if "://" in text:
        text = _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(f"{HIDDEN}@", text))
    return _TOKEN.sub(HIDDEN, text)


def shown_value(key: str, value: str) -> str:
    """Returns a config key's value without credentials.

    That also hides the values of `resources.env`, and of any key that is named like a secret. If
    such a key is nested in the value, all that follows it is hidden, whatever the quoting.
    """
    word = _SECRET_VALUE.sub(rf"\1{HIDDEN}", f"{key}={without_credentials(value)}")
    return word.removeprefix(f"{key}=") if word.startswith(f"{key}=") else HIDDEN
