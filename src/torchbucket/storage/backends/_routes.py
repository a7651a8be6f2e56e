"""The proxy and the certificates with which a host is reached."""

from __future__ import annotations

import os
import re
from urllib.parse import urlsplit

from torchbucket._errors import ConfigError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.http._messages import Route

_CA_VARIABLES = ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
_SYSTEM_CA_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_PROXY = re.compile(
    r"(?i)((https?|socks(4a?|5h?)?)://)?([^\s/?#@]*@)?([\w.-]+|\[[\w:.]+])(:\d+)?/?"
)


def resolve_route(endpoint: Endpoint, config: StoreConfig) -> Route:
    return route_to(endpoint.origin, config, endpoint.ca_bundle)


def route_to(origin: str, config: StoreConfig, ca_bundle: str = "") -> Route:
    """Choose the CA file and proxy ourselves: libcurl ignores several of the usual variables."""
    secure = origin.startswith("https:")
    proxy = _proxy_from_variables(origin) if config.proxy is None else config.proxy
    if proxy and not _PROXY.fullmatch(proxy):  # not quoted, since it may hold a password
        raise ConfigError(
            "the proxy (the setting, or a variable such as https_proxy) should look like "
            "http://HOST:PORT or socks5h://USER:PASSWORD@HOST:PORT, with the password %-encoded"
        )
    return Route(
        origin=origin,
        ca_file=_ca_file(ca_bundle, config) if secure and config.verify_tls else None,
        proxy=proxy,
        max_requests=config.max_requests,
        stall_timeout_s=config.stall_timeout_s,
        duplicate_slow_requests=config.duplicate_slow_requests,
    )


def _ca_file(ca_bundle: str, config: StoreConfig) -> str:
    places = {
        "ca_file": config.ca_file,
        "AWS_CA_BUNDLE": os.environ.get("AWS_CA_BUNDLE"),
        "the AWS profile's ca_bundle": ca_bundle,
        **{variable: os.environ.get(variable) for variable in _CA_VARIABLES},
    }
    for place, named in places.items():
        if named:
            path = os.path.expanduser(named)
            if not os.path.isfile(path):
                raise ConfigError(f"{place} names {path}, which is not a file")
            return path
    import certifi

    return next(filter(os.path.isfile, _SYSTEM_CA_FILES), None) or certifi.where()


def _proxy_from_variables(origin: str) -> str:
    parts = urlsplit(origin)
    name = parts.hostname or ""
    is_loopback = re.fullmatch(r"127\.[\d.]+|::1|(.+\.)?localhost", name)
    if is_loopback or not any(variable.lower().endswith("_proxy") for variable in os.environ):
        return ""
    import urllib.request  # slow to import, and rarely needed

    proxies = urllib.request.getproxies_environment()
    if urllib.request.proxy_bypass(parts.netloc):
        return ""
    return proxies.get(parts.scheme) or proxies.get("all", "")
