"""Finding keys in each vendor's usual places, and finding them again when they go stale."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torchbucket._errors import AccessError, ConfigError, Error
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage._providers import PROVIDERS, KeyFile, class_of
from torchbucket.storage.backends._profiles import (
    AwsProfile,
    credentials_path,
    find_section,
    key_files,
    profile_name,
    read_sections,
    settings_in,
)

_LOOK_AGAIN_S = 60.0
_LOOK_AFTER_DENIAL_EVERY_S = 10.0
_RENEW_BEFORE_EXPIRY_S = 300.0
_AWS_NAMES = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")

Places = dict[str, Callable[[], Credentials | None]]  # by their descriptions, in order


class _NoKeysError(AccessError):
    pass


class CredentialSource:
    """The current keys for one store, renewed every minute, near expiry and on rejection.

    Attributes:
        absence: Where they were looked for in vain, if there are none.
    """

    def __init__(self, scheme: str, config: StoreConfig) -> None:
        self._scheme, self._config = scheme, config
        self._current: Credentials | None = None
        self._kept: dict[str, Any] = {}  # a vendor's library's own source, until a rejection
        self._found_at = self._stale_at = self._next_denial_look_at = 0.0
        self.origin = self.absence = ""

    def current(self) -> Credentials:
        if self._current is None:
            self._current = self._find()
        elif time.monotonic() >= self._stale_at:
            self._renew()
        return self._current

    def if_any(self) -> Credentials | None:
        """Looking in vain is slow, so that is done again only after a denial."""
        try:
            return None if self.absence else self.current()
        except _NoKeysError:
            return None

    def replace(self, rejected: Credentials | None, *, is_stale: bool) -> bool:
        """Look for other keys than those that a store rejected; tell whether there are any.

        Unless the store calls the keys stale, a permission is most likely missing, and new keys
        would not help. But revoked keys get the same reply, so a look is taken now and then.
        """
        now = time.monotonic()
        # Hundreds of requests are rejected at once; one look serves them all.
        is_time = now - self._found_at > 0.02 if is_stale else now >= self._next_denial_look_at
        if self._current == rejected and is_time and (rejected or now - self._found_at > 1):
            if not is_stale:
                self._next_denial_look_at = now + _LOOK_AFTER_DENIAL_EVERY_S
            self._kept.clear()
            self._renew()
        return self._current != rejected

    def _renew(self) -> None:
        try:
            self._current = self._find()
        except Error:
            # A file may be half rewritten. If the keys in hand are bad too, the store says so.
            self._found_at = time.monotonic()
            self._stale_at = self._found_at + 1.0

    def _find(self) -> Credentials:
        places = self._places()
        for origin, look in places.items():
            if found := look():
                self.origin, self.absence = origin, ""
                break
        else:
            message = (
                f"no credentials found for {self._scheme}://. Looked in: {'; '.join(places)}"
                " (a file that may not be read counts as absent). Put keys in one of these, or "
                "pass tb.StoreConfig(credentials=...)" + PROVIDERS[self._scheme].without_keys
            )
            self._found_at, self.absence = time.monotonic(), "" if self._current else message
            raise _NoKeysError(message)
        good_for_s = _LOOK_AGAIN_S
        if found.expires_at:
            left_s = found.expires_at.timestamp() - time.time()
            good_for_s = min(good_for_s, max(left_s - _RENEW_BEFORE_EXPIRY_S, left_s / 2, 1.0))
        self._found_at = time.monotonic()
        self._stale_at = self._found_at + good_for_s
        return found

    def _places(self) -> Places:
        config, provider = self._config, PROVIDERS[self._scheme]
        if config.credentials is not None:
            return {"StoreConfig.credentials": self._from_config}
        variables: Places = {
            " and ".join(names[:2]): partial(_from_values, os.environ, names, "the environment")
            for names in provider.key_variables
        }
        if not provider.follows_aws_profile:
            found, is_named = key_files(self._scheme, config), bool(config.credentials_file)
            if found and is_named and not any(read_sections(path := found[0].path).values()):
                # Going on to the next place would quietly use another identity.
                raise AccessError(f"the credentials_file {path} cannot be read, or is empty")
            is_first = provider.files_come_first or is_named
            files: Places = {file.path: partial(_from_file, file, is_first) for file in found}
            places = files | variables if is_first else variables | files
            if provider.more_places:
                places |= class_of(self._scheme, "more_places")(config, self._kept)
            return places
        path, profile = credentials_path(config), profile_name(config)
        if config.credentials_file and not find_section(read_sections(path), profile):
            raise AccessError(f"the credentials_file {path} cannot be read, or has no [{profile}]")
        return {
            **({} if config.profile or config.credentials_file else variables),
            f"[{profile}] of {path}": lambda: _from_aws(path, config),
            "the rest of the AWS chain (roles, SSO, container and instance)": self._from_botocore,
        }

    def _from_config(self) -> Credentials:
        given = self._config.credentials
        try:
            found = given() if callable(given) else given
        except Exception as error:
            raise AccessError(f"the credentials function raised {type(error).__name__}") from error
        if not isinstance(found, Credentials):
            kind = type(found).__name__
            raise ConfigError(f"the credentials function must return tb.Credentials, not {kind}")
        return found

    def _from_botocore(self) -> Credentials | None:
        import botocore.exceptions
        import botocore.session

        try:
            if not self._kept.get("chain"):
                profile = self._config.profile
                if not profile and os.environ.get("AWS_DEFAULT_PROFILE"):
                    profile = os.environ.get("AWS_PROFILE")  # botocore ranks the two the other way
                session = botocore.session.Session(profile=profile or None)
                if path := self._config.credentials_file:
                    session.set_config_variable("credentials_file", os.path.expanduser(path))
                self._kept["chain"] = session.get_credentials()
            keys = self._kept["chain"] and self._kept["chain"].get_frozen_credentials()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
            raise AccessError(f"the AWS credential chain failed: {error}") from error
        return Credentials(keys.access_key, keys.secret_key, keys.token) if keys else None


def _from_file(file: KeyFile, must_have_keys: bool) -> Credentials | None:
    names = tuple(name.lower() for name in file.names)
    found = _from_values(settings_in(file), names, file.path)
    sections = read_sections(file.path).values()
    if must_have_keys and any(sections) and not settings_in(file).keys() & {*names[:2]}:
        needed = f"[{file.sections[0]}] with {file.names[0]} = ... and {file.names[1]} = ..."
        raise AccessError(f"{file.path} has no keys; it needs {needed}")
    return found


def _from_aws(path: str, config: StoreConfig) -> Credentials | None:
    values = find_section(read_sections(path), profile_name(config)) or {}
    # With a role to assume, plain keys are only the first step, and botocore takes them all.
    uses_role = {"role_arn", "sso_session", "sso_start_url"} & AwsProfile(config).settings.keys()
    if uses_role or (os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE") and not config.profile):
        return None
    return _from_values(values, _AWS_NAMES, path)


def _from_values(
    values: Mapping[str, str], names: tuple[str, ...], place: str
) -> Credentials | None:
    key_id, secret, token = (values.get(name, "").strip() for name in names)
    if not key_id and not secret:
        return None
    if not key_id or not secret:
        present, absent = names[:2] if key_id else (names[1], names[0])
        raise AccessError(f"{place} has {present} but no {absent}")
    try:
        return Credentials(key_id, secret, token)
    except ConfigError as error:
        raise AccessError(f"{place}: {error}") from None
