"""AWS profiles, which botocore reads and obstore does not.

Reading a profile contacts no host. botocore's credential chain ends at the metadata service, so it runs only when a
request needs the keys of a profile that names a role, SSO or a program.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Any

from shardkeep._errors import CheckpointError

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_NEED_CHAIN = {"role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"}
# obstore asks again five minutes before keys expire, so it sees keys that a tool rotates in the file within a minute.
_LIFETIME = timedelta(minutes=6)


class Profile:
    """The profile called `name`, or else that of AWS_PROFILE, or else the default one, which need not exist."""

    def __init__(self, name: str | None) -> None:
        self.name = name or os.environ.get("AWS_PROFILE") or "default"
        paths = [os.environ.get(*each) for each in _FILES.items()]
        profiles = {}
        if any(os.path.isfile(os.path.expanduser(path)) for path in paths):  # botocore takes 0.2 s to import
            self._session = _read_session(self.name)
            profiles = _profiles_of(self._session, self.name, paths[0])
        if self.name not in (*profiles, "default"):
            raise CheckpointError(f"The AWS profile {self.name!r} is in neither {' nor '.join(paths)}.")
        self.values: dict[str, Any] = profiles.get(self.name, {})

    def endpoint(self) -> str | None:
        """Return the S3 endpoint of the profile's `services` section, or else the profile's `endpoint_url`."""
        s3 = None
        if section := self.values.get("services"):
            if not (services := self._session.full_config.get("services", {}).get(section)):
                raise CheckpointError(f"The AWS profile {self.name!r} needs a [services {section}] section. Add it.")
            s3 = services.get("s3")
        return (s3.get("endpoint_url") if isinstance(s3, dict) else None) or self.values.get("endpoint_url")

    def provider(self, secrets: set[str], region: str | None) -> Callable[[], dict[str, Any]] | None:
        """Return an obstore credential provider that adds its keys to `secrets`, or None if the profile has no keys."""
        if _NEED_CHAIN & self.values.keys():
            fetch = self._keys_from_chain
            if not self._session.get_config_variable("region"):  # STS needs one, and botocore ignores AWS_REGION
                self._session.set_config_variable("region", region)
        elif "aws_access_key_id" in self.values:
            fetch = self._keys_from_files
            fetch()
        else:
            return None

        def provide() -> dict[str, Any]:
            keys = dict(zip(("access_key_id", "secret_access_key", "token"), fetch(), strict=True))
            secrets.update(filter(None, keys.values()))
            return keys | {"expires_at": datetime.now(timezone.utc) + _LIFETIME}

        return provide

    def _keys_from_files(self) -> tuple[str | None, ...]:
        values = Profile(self.name).values
        keys = tuple(values.get(f"aws_{name}") for name in ("access_key_id", "secret_access_key", "session_token"))
        if not all(keys[:2]):
            raise CheckpointError(f"The AWS profile {self.name!r} needs aws_access_key_id and aws_secret_access_key.")
        return keys

    def _keys_from_chain(self) -> tuple[str | None, ...]:
        return tuple(self._session.get_credentials().get_frozen_credentials()[:3])


def _read_session(profile: str) -> Any:
    """Return a botocore session that has parsed the config and credentials files."""
    try:
        from botocore.exceptions import ConfigParseError  # type: ignore[import-untyped]
        from botocore.session import Session  # type: ignore[import-untyped]
    except ImportError:
        raise CheckpointError(
            "Reading the AWS profiles on this machine needs botocore: pip install botocore."
        ) from None
    session = Session(profile=profile)
    try:
        _ = session.full_config
    except ConfigParseError as error:
        path = error.kwargs["path"]  # The error is not chained: it holds the bad line, which may have a key.
    else:
        return session
    raise CheckpointError(f"{path} is not a valid AWS settings file. Check its syntax, and that no name is repeated.")


def _profiles_of(session: Any, name: str, config_path: str) -> dict[str, dict[str, Any]]:
    """Return botocore's profiles, with the sections it drops: `[profile a b]`, or one of two for the default."""
    from botocore.configloader import raw_config_parse  # type: ignore[import-untyped]

    profiles = dict(session.full_config["profiles"])
    sections = raw_config_parse(config_path) if os.path.isfile(os.path.expanduser(config_path)) else {}
    for title in [f"profile {name}", *["default"] * (name == "default")]:
        if title in sections:
            profiles[name] = sections[title] | profiles.get(name, {})
    return profiles
