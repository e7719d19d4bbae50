"""Keeping credentials out of everything that canter stores or sends. Nothing here loads torch or Hydra.

A credential is stored as `${oc.env:NAME}`, the environment variable that holds it. One that no variable holds
goes to the user's private folder, under a name that a variable can stand in for on another machine.
"""

import dataclasses
import json
import logging
import os
import re
import secrets
from collections.abc import Callable
from typing import Any

from canter.utils.errors import CanterError
from canter.utils.files import read_json
from canter.utils.private import private_folder, sign, write_private

log = logging.getLogger(__name__)

HIDDEN = "***"
Keys = tuple[str, ...]  # the keys that lead to a value

_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode|(^|_)(pass|pwd|pw))$")
_NAME = re.compile(
    rf"{_PASSWORD.pattern}|(token|secrets?|credentials?|authorization|(^|_)(auth|creds|cookie|bearer|jwt)"
    r"|(api|access|secret|private|licen[cs]e|auth|account|app|client|subscription)_?key(_id)?)$"
)
_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|cls|sep|unk|mask|start|end|stop)_token$")
_FILE = re.compile(r"[\w~./ -]+\.(json|ya?ml|toml|ini|txt|pem|key|token|env)")
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_IN_TEXT = re.compile(
    r"://[^/\s:@]*:(?P<password>[^/\s]+)@"
    r"|://(?P<user>[\w-]{20,})@"
    r"|\bBearer (?P<bearer>[\w.~+/=-]{16,})"
    r"|(?<![\w-])(?P<issued>(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_)(?=[\w-]*[A-Z])[\w-]{30,}"
    r"|AKIA[A-Z0-9]{16}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
    r"|(?s:(?P<pem>-----BEGIN [A-Z ]*PRIVATE KEY-----.+))"
)
_PARAMETER = re.compile(r"""(?<![\w-])([\w-]+)=([^&;#?\s"']+)""")

_seen: dict[str, str] = {}  # each credential that this process has stored or restored, and its reference


def storable(config: Any) -> dict[str, Any]:
    """A config, or plain settings, as a dict in which each credential is a reference. `restored` undoes it."""
    data = dataclasses.asdict(config) if not isinstance(config, dict) else config
    return _without_credentials(data, _reference) | ({"trust": False} if "trust" in data else {})


def hidden(data: dict[str, Any]) -> dict[str, Any]:
    """Settings for display, with `HIDDEN` for each credential. Runs of format 1 hold theirs as they are."""
    data = _without_credentials(data, lambda secret: HIDDEN)
    return _mapped(
        data, lambda keys, value: REFERENCE.sub(HIDDEN, value) if _referenced(keys, value) else value
    )


def restored(data: dict[str, Any]) -> dict[str, Any]:
    """Stored settings with their credentials. Only for trusted ones: a stranger's could ask for any variable."""

    def restore(keys: Keys, value: Any) -> Any:
        names = _referenced(keys, value)
        if names and REFERENCE.fullmatch(value):
            return _look_up(names[0], keys)
        if names:
            return REFERENCE.sub(lambda at: str(_look_up(at[1], keys)) if at[1] in names else at[0], value)
        return value

    return _mapped(data, restore)


def references(data: dict[str, Any]) -> dict[str, str]:
    """The stored settings that refer to a credential, by dotted key."""
    found: dict[str, str] = {}
    _mapped(data, lambda keys, value: _referenced(keys, value) and found.update({".".join(keys): value}))
    return found


def redacted(text: str) -> str:
    """A message or a traceback, without the credentials of the configs that were stored or restored."""
    for secret in sorted(_seen, key=len, reverse=True):
        for form in {secret, repr(secret)[1:-1]} if len(secret) >= 4 else ():
            # A short one may also be part of an innocent word or number.
            pattern = re.escape(form) if len(form) >= 8 else rf"(?<!\w){re.escape(form)}(?!\w)"
            text = re.sub(pattern, _seen[secret], text)
    return text


def _mapped(value: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change, (*keys, *str(key).split("."))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(item, change, (*keys, str(index))) for index, item in enumerate(value)]
    return change(keys, value)


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().rstrip("_0123456789")


def _is_secret_name(name: str) -> bool:
    return bool(_NAME.search(_words(name))) and not _VOCABULARY.search(_words(name))


def _is_secret_variable(name: str) -> bool:
    return name != "PWD" and (_is_secret_name(name) or _words(name).endswith(("_key", "_pat")))


def _is_secret_setting(keys: Keys) -> bool:
    """The keys of datasets and evaluations are names that the user gave them."""
    own = {"dataset": (), "eval_envs": keys[2:]}.get(keys[0], keys)
    return any(map(_is_secret_name, own))


def _is_file(text: str) -> bool:
    """Where a credential is kept is no secret, and a sweep must see the file's name to take it along."""
    return bool(_FILE.fullmatch(text)) or (text.startswith("/") and os.path.exists(text))  # noqa: PTH110


def _without_credentials(data: dict[str, Any], stand_in: Callable[[Any], str]) -> dict[str, Any]:
    variables = {value for name, value in os.environ.items() if _is_secret_variable(name)}
    known = sorted({text for text in {*variables, *_seen} if not _is_file(text)}, key=len, reverse=True)

    def replace(keys: Keys, value: Any) -> Any:
        if type(value) is int and _PASSWORD.search(_words(keys[-1])) and value > 999:
            return stand_in(value)
        if not isinstance(value, str):
            return value
        # With its references blanked, a text that is already stored gives the same result again.
        blanked = REFERENCE.sub(lambda at: "\0" * len(at[0]), value)
        pieces, done = [], 0
        for start, stop in sorted(_spans(keys, blanked, known), key=lambda span: (span[0], -span[1])):
            if start >= done and "\0" not in blanked[start:stop]:
                pieces += [value[done:start], stand_in(value[start:stop])]
                done = stop
        return "".join([*pieces, value[done:]])

    return _mapped(data, replace)


def _spans(keys: Keys, text: str, known: list[str]) -> list[tuple[int, int]]:
    """Where `text` holds credentials, going by the setting's name, the environment and the text's own form."""
    from_variable = _words(keys[-1]).endswith("key") and len(text) >= 8 and text in os.environ.values()
    if text and (_is_secret_setting(keys) or from_variable) and not _is_file(text):
        scheme = re.match(r"(Bearer|Basic|Token) (?=.)", text)
        return [(scheme.end() if scheme else 0, len(text))]
    spans = [at.span(str(at.lastgroup)) for at in _IN_TEXT.finditer(text)]
    for at in _PARAMETER.finditer(text):
        in_query = "://" in text and _words(at[1]).rpartition("_")[2] in ("key", "sig", "signature")
        if (in_query or _is_secret_name(at[1])) and not _is_file(at[2]):
            spans.append(at.span(2))
    # A weak password may also be a word in a path or a task's name, so only free text is searched for those.
    is_free = "kwargs" in keys or keys[0].startswith(("wandb_", "run_name"))
    for secret in known:
        is_weak = len(secret) < 12 or secret.isalpha()
        if not is_weak or (is_free and len(secret) >= (6 if secret == text else 8)):
            spans += [at.span() for at in re.finditer(re.escape(secret), text)]
    return spans


def _reference(secret: str | int) -> str:
    holders = [name for name, value in os.environ.items() if value == secret and re.fullmatch(r"\w+", name)]
    # The shell's own variables equal a weak password by chance, and differ on the next machine.
    holders = [name for name in holders if name not in ("_", "USER", "LOGNAME", "USERNAME", "HOSTNAME")]
    holders = [name for name in holders if _is_secret_variable(name) or len(str(secret)) >= 8]
    name = min(holders, key=lambda name: (not _is_secret_variable(name), name), default=None)
    _seen[str(secret)] = reference = f"${{oc.env:{name or _keep(secret)}}}"
    return reference


def _keep(secret: str | int) -> str:
    """Store a credential that no variable holds. Its name is signed, so that it cannot confirm a guess."""
    try:
        name = f"CANTER_{sign(['credential', secret])[:10].upper()}_SECRET"
        if not (path := private_folder() / "credentials" / name).exists():
            write_private(path, json.dumps(secret).encode())
    except OSError as error:
        name = f"CANTER_{secrets.token_hex(5).upper()}_SECRET"
        log.warning(f"A credential cannot be kept ({error}). To resume, put it in the variable {name}.")
    return name


def _referenced(keys: Keys, value: Any) -> list[str]:
    """The variables that `value` refers to. Where no credential can be, such text is only the user's text."""
    if not isinstance(value, str) or not (names := REFERENCE.findall(value)):
        return []
    may_hold = _is_secret_setting(keys) or "kwargs" in keys or _words(keys[-1]).endswith("key")
    return names if may_hold or re.search("://|=", value) else list(filter(_is_secret_variable, names))


def _look_up(name: str, keys: Keys) -> Any:
    try:
        secret = os.environ.get(name) or read_json(private_folder() / "credentials" / name)
    except (OSError, ValueError):
        raise CanterError(
            f"{'.'.join(keys)} is a credential, which a run does not store. Set the environment variable {name}."
        ) from None
    _seen[str(secret)] = f"${{oc.env:{name}}}"
    return secret
