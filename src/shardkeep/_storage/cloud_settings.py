"""The arguments of an obstore store, built from `storage_options` and the environment."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardkeep._errors import CheckpointError, log
from shardkeep._storage.aws_profiles import Profile

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_storage_"}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_AWS_SOURCES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE")
_SECRET = re.compile(r"key|secret|token|password|sas|signature|authorization", re.IGNORECASE)


@dataclass
class Settings:
    config: dict[str, Any] = field(repr=False)
    client_options: dict[str, Any] = field(repr=False)
    credential_provider: Any = field(repr=False)
    #: The strings that no message may show. A credential provider adds the keys that it fetches.
    secrets: set[str] = field(repr=False)


def cloud_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}


def settings_for(scheme: str, options: Mapping[str, Any]) -> Settings:
    """Return the settings for a store. obstore reads any that are left unset from the environment."""
    config = {name.lower().removeprefix(_PREFIXES[scheme]): value for name, value in options.items()}
    config = {name: value for name, value in config.items() if value is not None}
    client_options = config.pop("client_options", {})
    if not isinstance(client_options, Mapping):
        raise CheckpointError("storage_options['client_options'] must be a dict.")
    secrets = {
        value
        for name, value in [*cloud_environment().items(), *config.items()]
        if isinstance(value, str) and _SECRET.search(name) and value.lower() not in ("true", "false")
    }
    settings = Settings(config, dict(client_options), config.pop("credential_provider", None), secrets)
    given = [config.pop(name) for name in ("endpoint", "endpoint_url", "base_url") if name in config]
    given += [os.environ.get(name) for name in _ENDPOINTS[scheme]]
    if scheme == "s3":
        given.append(_apply_aws_profile(settings, needs_endpoint=not any(given)))
    if endpoint := next(filter(None, given), None):
        if not isinstance(endpoint, str) or not re.fullmatch(r"https?://[^\s@/?#]+(/[^\s?#]*)?", endpoint):
            raise CheckpointError("An object store's endpoint is a URL such as https://host:9000, with no credentials.")
        config["base_url" if scheme == "gs" else "endpoint"] = endpoint.rstrip("/")
        if scheme == "s3" and "AWS_ENDPOINT_URL_S3" in os.environ:  # This variable would override `endpoint`.
            config["aws_endpoint_url_s3"] = config["endpoint"]
        settings.client_options.setdefault("allow_http", endpoint.startswith("http://"))
    return settings


def _apply_aws_profile(settings: Settings, needs_endpoint: bool) -> str | None:
    """Choose the credentials and the region in the order that AWS's own tools use. Return the profile's endpoint."""
    config = settings.config
    named, has_keys = config.pop("profile", None), bool({"access_key_id", "secret_access_key"} & config.keys())
    needs_keys = not (has_keys or settings.credential_provider or config.get("skip_signature")) and (
        named or not any(map(os.environ.get, _AWS_SOURCES))
    )
    profile = None
    try:
        profile = Profile(named)
    except CheckpointError as error:
        if named or needs_keys or needs_endpoint:
            raise
        _say_unused(str(error))
    if not {"region", "default_region"} & config.keys() and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & {*os.environ}:
        config["region"] = (profile.values if profile else {}).get("region", "us-east-1")
    if has_keys:
        # A provider keeps obstore from mixing these keys with a session token from the environment.
        keys = {name: config.pop(name, None) for name in ("access_key_id", "secret_access_key")}
        if not all(isinstance(value, str) for value in keys.values()):
            raise CheckpointError("storage_options needs both access_key_id and secret_access_key, as strings.")
        credentials = keys | {"token": config.pop("session_token", config.pop("token", None)), "expires_at": None}
        settings.credential_provider = lambda: credentials
    elif profile and needs_keys:
        region = config.get("region") or config.get("default_region") or os.environ.get("AWS_REGION")
        settings.credential_provider = profile.provider(settings.secrets, region)
    return profile.endpoint() if profile and needs_endpoint else None


@functools.cache
def _say_unused(reason: str) -> None:
    log.warning("%s The endpoint and the keys are given, so no AWS profile is used.", reason)
