"""Recognize keys, tokens and passwords, by their names or their forms, to keep them out of a run.

Names alone would not do: `position_key` and `cls_token` are settings of models.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "HIDDEN"
_SERVICES = (
    "api|access|auth|private|secret|license|wandb|mlflow|comet|neptune|tracker|openai|anthropic"
    "|aws|hf|ssh"
)
# These are matched against a name in lower case, with underscores between its words.
_SECRET_NAME = re.compile(
    r"(secret|password|passwd|passphrase|credential|authorization|cookie|webhook(_url)?"
    rf"|({_SERVICES})_?key|(^|_)(auth|pwd)|^key)s?$|token$|({_SERVICES})_?tokens$"
)
_MODELS_TOKEN = re.compile(r"(^|_)(cls|class|bos|eos|sep|pad|mask|unk|start|end|use|per|n)_token$")
# In source code, these names mostly mean something else.
_COMMON_NAMES = ("key", "keys", "token", "secret", "auth", "pwd")
_SWITCHES = ("", "true", "false", "null", "none")
_RANDOM = re.compile(r"^sk-|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[\da-f]{8}(-[\da-f]{4}){3}", re.I)
# A short word, a path, the name of an environment variable, a template, or a sentence.
_NO_SECRET_VALUE = re.compile(r".{0,5}|[/~.].*|[A-Z]+(_[A-Z]+)+|[<$].*|.*\{.*\}.*|.*\s.*")

_KNOWN_FORM = re.compile(
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z\d]{30,}|(?:wandb_v1|github_pat)_\w{30,}|AKIA[A-Z\d]{16}"
    r"|(?:sk|glpat|xox[abps])-(?=[\w-]*[A-Z\d])[\w-]{20,}|AIza[\w-]{35})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
# Whoever has the address of a webhook can post to it.
_WEBHOOK = re.compile(
    r"(https?://(?:(?:hooks\.[\w.-]+|[\w.-]*webhook[\w.-]*|hc-ping\.com|ntfy\.sh)/"
    r"|api\.telegram\.org/bot|[\w.:/-]+?/(?:web)?hooks?/(?=[\w/-]{16})))[\w-][^\s\"',\]}]{5,}"
)
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_PASSWORD = re.compile(r"://[^/\s:\"']*:[^/\s{$<\"']+@")
# A key of wandb has the form of a commit. Only the text before it tells them apart.
_HEX_KEY = re.compile(r"(?<![\w/@.])[\da-f]{40}(?![\w/])")
_BEFORE_A_DIGEST = re.compile(r"(commit|rev|revision|sha1?|hash|digest|checksum)\W{0,9}$", re.I)

_NAME = r"(?<![\w.-])(?P<name>[\w.-]++)"
# Within a word of a command, as in `{"api_key": "X"}` and `?token=X`.
_NAMED_VALUE = re.compile(rf"""{_NAME}["']?\s*[=:]\s*(?=(?P<value>"[^"]*"|'[^']*'|[^,&}}\]]+))""")
# As in `A = "X"`, `A: str = "X"`, `{"A": "X"}`, `environ["A"] = "X"` and `getenv("A", "X")`.
_NAMED_LITERAL = re.compile(
    rf"""(?:(?P<call>\(\s*["'])|){_NAME}"""
    r"""(?(call)["']\s*,\s*(?:default=)?|["'\]]*(?::[\w |]+)?[ ]*[=:]\s*\(?\s*)"""
    r"""(?=[rb]?["']+(?P<value>[^"'\n]*))"""
)


def is_secret_name(name: str) -> bool:
    """Return whether an option of this name is likely to hold a credential."""
    words = _normalize(name)
    return bool(_SECRET_NAME.search(words)) and not _MODELS_TOKEN.search(words)


def is_secret(name: str, value: str) -> bool:
    """Return whether an option is likely to be a credential, by its name and its value."""
    words, value = _normalize(name), value.strip("\"'")
    if value.lower() in _SWITCHES or (words.endswith("token") and re.fullmatch(r"\d{1,5}", value)):
        return False
    is_vague = words.endswith(("key", "keys", "token", "tokens"))
    return is_secret_name(name) or (is_vague and _RANDOM.search(value) is not None)


def hide_in_word(word: str, previous: str) -> str:
    """Return a word of a command, which follows the word `previous`, without its credentials."""
    is_flags_value = previous.startswith("-") and "=" not in previous and not word.startswith("--")
    if is_flags_value and is_secret(previous, word):
        return HIDDEN
    name, _, value = word.partition("=")
    if re.fullmatch(r"[\w.+-]+", name) and is_secret(name, value):
        return f"{name}={HIDDEN}"
    word = _WEBHOOK.sub(rf"\1{HIDDEN}", _KNOWN_FORM.sub(HIDDEN, _URL_USER.sub(HIDDEN, word)))
    for match in reversed(list(_NAMED_VALUE.finditer(word))):
        if is_secret(match["name"], match["value"]):
            word = word.replace(match[0] + match["value"], match[0] + HIDDEN)
    return _HEX_KEY.sub(lambda match: match[0] if _is_digest(match, previous) else HIDDEN, word)


@functools.lru_cache(maxsize=256)
def holds_secret(source: bytes) -> bool:
    """Return whether a source file seems to hold a credential, in its code or in a comment."""
    text = source.decode(errors="replace")
    return (
        _has_known_form(text)
        or not all(map(_is_digest, _HEX_KEY.finditer(text)))
        or any(_is_secret_literal(m["name"], m["value"]) for m in _NAMED_LITERAL.finditer(text))
    )


def drop_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested options without those that are credentials."""
    return {
        name: drop_secrets(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if not (isinstance(value, str) and (is_secret(str(name), value) or _has_known_form(value)))
    }


def _normalize(name: str) -> str:
    """Return the last part of a dotted name, as in `api_key` for `--wandb.apiKey`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2])
    return words.lower().strip("_+")


def _has_known_form(text: str) -> bool:
    return any(form.search(text) for form in (_KNOWN_FORM, _WEBHOOK, _URL_PASSWORD))


def _is_digest(match: re.Match[str], previous: str = "") -> bool:
    before = match.string[max(match.start() - 40, 0) : match.start()]
    return _BEFORE_A_DIGEST.search(f"{previous} {before}") is not None


def _is_secret_literal(name: str, value: str) -> bool:
    value = value.removeprefix("Bearer ")
    if not is_secret(name, value) or _NO_SECRET_VALUE.fullmatch(value):
        return False
    return _normalize(name) not in _COMMON_NAMES or _RANDOM.search(value) is not None
