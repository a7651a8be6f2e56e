"""An Azure storage account's address and keys, from the places where Azure's own tools look."""

from __future__ import annotations

import importlib.util
import os
import re
from datetime import datetime, timezone
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from torchbucket._errors import ConfigError
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage.backends._credentials import Places
from torchbucket.storage.backends._endpoint import Endpoint, split_endpoint
from torchbucket.storage.backends._profiles import find_section, read_sections
from torchbucket.storage.backends._signing import BEARER, SAS

# By their names in a connection string. The first variable, in lower case, is the CLI's setting.
_VARIABLES = {
    "accountname": ("ACCOUNT", "ACCOUNT_NAME"),
    "accountkey": ("KEY", "ACCOUNT_KEY"),
    "sharedaccesssignature": ("SAS_TOKEN",),
    "blobendpoint": ("SERVICE_ENDPOINT",),
    "": ("CONNECTION_STRING",),
}
_SCOPE = "https://storage.azure.com/.default"


def resolve_endpoint(scheme: str, container: str, config: StoreConfig) -> Endpoint:
    settings, source = _settings()
    url, account = config.endpoint or settings.get("blobendpoint"), settings.get("accountname")
    keys = config.credentials
    if isinstance(keys, Credentials) and keys.access_key_id not in (BEARER, SAS):
        account, source = keys.access_key_id, "the settings"
        url = url if config.endpoint or account == settings.get("accountname") else None
    if not (url or account):
        raise ConfigError(
            "az:// needs an account: set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING, "
            "or pass tb.StoreConfig(endpoint='https://ACCOUNT.blob.core.windows.net')"
        )
    protocol = settings.get("defaultendpointsprotocol", "https")
    url = url or f"{protocol}://{account}.blob.{settings.get('endpointsuffix', 'core.windows.net')}"
    # An emulator has the account in its path.
    path = re.search(r"(?<![:/])(/[a-z0-9]+)/?\Z", url)
    protocol, name, port = split_endpoint(url[: path.start()] if path else url)
    origin, root = f"{protocol}://{name}{port}", f"{path[1] if path else ''}/{container}/"
    source = "the settings" if config.endpoint else source
    return Endpoint(origin, name + port, root, "", 2, False, "md5", False, origin, source=source)


def places_of_keys(config: StoreConfig, kept: dict[str, Any]) -> Places:
    places: Places = {
        "AZURE_STORAGE_CONNECTION_STRING, _KEY or _SAS_TOKEN, or ~/.azure/config": partial(
            _keys, config
        )
    }
    if importlib.util.find_spec("azure") and importlib.util.find_spec("azure.identity"):
        return places | {"Azure's default credential": partial(_token, kept)}
    return places | {"not Azure's default credential, which needs the extra 'azure'": lambda: None}


def _settings() -> tuple[dict[str, str], str]:
    """From the variables, or else from the CLI's file, and which of the two that is."""
    path = os.path.join(os.environ.get("AZURE_CONFIG_DIR", "~/.azure"), "config")
    in_file = find_section(read_sections(path), "storage") or {}
    sources = {
        "AZURE_STORAGE_ variables": lambda name: os.environ.get(f"AZURE_STORAGE_{name}"),
        path: lambda name: in_file.get(name.lower()),
    }
    for source, look in sources.items():
        found = {
            name: next(filter(None, map(look, names)), "") for name, names in _VARIABLES.items()
        }
        pairs = (pair.partition("=") for pair in found.pop("").split(";"))
        found |= {name.strip().lower(): value for name, _, value in pairs}
        if settings := {name: value.strip() for name, value in found.items() if value.strip()}:
            return settings, source
    return {}, ""


def _keys(config: StoreConfig) -> Credentials | None:
    """A signature is sent as it is, so one account's must not go to another's endpoint."""
    settings, _ = _settings()
    account, given = settings.get("accountname"), config.endpoint
    if given and (own := settings.get("blobendpoint")):
        if given.rpartition("//")[2].rstrip("/") != own.rpartition("//")[2].rstrip("/"):
            return None
    elif given and account:
        address = urlsplit(f"//{given.rpartition('//')[2]}")
        named = address.path.strip("/") or (address.hostname or "").partition(".blob.")[0]
        if named not in (account, address.hostname):
            return None
    if key := settings.get("accountkey"):
        if not account:
            raise ConfigError(
                "an Azure account's key needs its name too; set AZURE_STORAGE_ACCOUNT"
            )
        return Credentials(account, key)
    signature = settings.get("sharedaccesssignature")
    return Credentials(SAS, signature.lstrip("?")) if signature else None


def _token(kept: dict[str, Any]) -> Credentials | None:
    from azure.core.exceptions import ClientAuthenticationError
    from azure.identity import DefaultAzureCredential

    if "account" not in kept:
        kept["account"] = DefaultAzureCredential()
    try:
        token, expiry_s = kept["account"].get_token(_SCOPE)
    except ClientAuthenticationError:  # it has logged what it tried
        return None
    return Credentials(BEARER, token, None, datetime.fromtimestamp(expiry_s, timezone.utc))
