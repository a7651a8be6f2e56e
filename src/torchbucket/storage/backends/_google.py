"""Google Cloud Storage, through its XML interface: S3's, with other headers under OAuth."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Mapping
from datetime import timezone
from functools import partial
from typing import Any

from torchbucket._errors import AccessError, ConfigError
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage.backends._credentials import Places
from torchbucket.storage.backends._dialect import Call
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.backends._s3 import S3
from torchbucket.storage.backends._signing import BEARER, Signer

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_ONLY_GOOGLES = ("x-goog-user-project", "x-goog-encryption-kms-key-name")


class Google(S3):
    prefix, signs_region, payer_header = "x-goog-", False, "user-project"
    setting_headers: Mapping[str, str] = {
        "storage_class": "storage-class",
        "encryption_key": "encryption-kms-key-name",
    }

    def __init__(self, config: StoreConfig) -> None:
        if config.requester_pays is True:
            raise ConfigError("for gs://, requester_pays is the id of the project that pays")
        super().__init__(config)

    def headers(
        self, call: Call, endpoint: Endpoint, credentials: Credentials | None, now: int
    ) -> tuple[dict[str, str], Signer | None]:
        if credentials and credentials.access_key_id == BEARER:
            headers, _ = super().headers(call, endpoint, None, now)
            return headers | {"authorization": f"Bearer {credentials.secret_access_key}"}, None
        # With HMAC keys, a request is signed as S3's, and takes S3's names.
        renamed = {
            name if name in _ONLY_GOOGLES else name.replace(self.prefix, S3.prefix, 1): value
            for name, value in call.headers.items()
        }
        return super().headers(call._replace(headers=renamed), endpoint, credentials, now)

    def list_buckets_call(self, endpoint: Endpoint, cursor: Mapping[str, str]) -> Call:
        """Buckets belong to a project. Without one, Google takes the default that the keys have."""
        project = os.environ.get("GOOGLE_CLOUD_PROJECT", "").strip()
        if not re.fullmatch(r"[A-Za-z0-9.:-]*", project):
            raise ConfigError(f"GOOGLE_CLOUD_PROJECT is {project!r}, which is no id of a project")
        return Call("GET", query=cursor, headers={"x-goog-project-id": project} if project else {})

    def kept_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        renamed = {n.replace(S3.prefix, self.prefix, 1): value for n, value in headers.items()}
        return super().kept_headers(renamed)


def places_of_tokens(config: StoreConfig, kept: dict[str, Any]) -> Places:
    if importlib.util.find_spec("google") and importlib.util.find_spec("google.auth"):
        return {"Google's application default credentials": partial(_token, kept)}
    return {"not Google's default credentials, which need the extra 'google'": lambda: None}


def _token(kept: dict[str, Any]) -> Credentials | None:
    import google.auth
    import google.auth.exceptions
    import google.auth.transport.requests

    try:
        if "account" not in kept:
            kept["account"], _ = google.auth.default([_SCOPE])
        if not (account := kept["account"]).valid:
            account.refresh(google.auth.transport.requests.Request())
    except google.auth.exceptions.GoogleAuthError as error:
        if "default credentials were not found" in str(error):
            return None
        raise AccessError(f"Google's credentials failed: {error}") from error
    expiry = account.expiry and account.expiry.replace(tzinfo=timezone.utc)
    return Credentials(BEARER, account.token, None, expiry)
