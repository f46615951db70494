"""AWS's shared config and credentials files, which obstore does not read."""

from __future__ import annotations

import configparser
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

from shardkeep._errors import CheckpointError

_NEED_BOTOCORE = {"role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"}
# obstore asks again five minutes before this ends, so keys that a tool rotates in the file are seen within a minute.
_LIFETIME = timedelta(minutes=6)


@dataclass
class Profile:
    name: str
    values: dict[str, str] = field(repr=False)

    def provider(self, secrets: set[str]) -> Callable[[], dict[str, Any]] | None:
        """An obstore credential provider, or None if the profile has no credentials. It notes what it gives."""
        if _NEED_BOTOCORE & self.values.keys():
            fetch = self._through_botocore()
        elif "aws_access_key_id" in self.values:
            fetch = self._from_files
            fetch()
        else:
            return None

        def provide() -> dict[str, Any]:
            keys = dict(zip(("access_key_id", "secret_access_key", "token"), fetch(), strict=True))
            secrets.update(filter(None, keys.values()))
            return keys | {"expires_at": datetime.now(timezone.utc) + _LIFETIME}

        return provide

    def _from_files(self) -> tuple[str | None, ...]:
        values = find(self.name).values
        keys = tuple(values.get(f"aws_{name}") for name in ("access_key_id", "secret_access_key", "session_token"))
        if not all(keys[:2]):
            raise CheckpointError(f"The AWS profile {self.name!r} needs aws_access_key_id and aws_secret_access_key.")
        return keys

    def _through_botocore(self) -> Callable[[], tuple[str | None, ...]]:
        try:
            session = importlib.import_module("botocore.session").Session(profile=self.name)
        except ImportError:
            raise CheckpointError(
                f"The AWS profile {self.name!r} gets its credentials from a role, SSO or a program. That needs "
                "botocore: pip install botocore."
            ) from None
        return lambda: tuple(session.get_credentials().get_frozen_credentials()[:3])


def find(name: str | None) -> Profile:
    """The profile of that name, or else of AWS_PROFILE, or else the default one, which need not exist."""
    name = name or os.environ.get("AWS_PROFILE") or "default"
    config = os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")
    credentials = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    sections = [_section(config, f"profile {name}"), _section(credentials, name)]
    if name == "default":
        sections.insert(0, _section(config, name))
    elif sections == [None, None]:
        raise CheckpointError(f"The AWS profile {name!r} is in neither {config} nor {credentials}.")
    return Profile(name, {key: value for section in sections for key, value in (section or {}).items()})


def _section(path: str, name: str) -> dict[str, str] | None:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8")
    except (configparser.Error, UnicodeError):
        pass  # the parser's error quotes the line, which may hold a key
    else:
        return dict(parser[name]) if parser.has_section(name) else None
    raise CheckpointError(f"{path} is not a valid AWS settings file. Check its syntax.")
