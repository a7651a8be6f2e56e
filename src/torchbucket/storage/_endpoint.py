"""Where a bucket is and what its vendor supports, worked out without connecting."""

from __future__ import annotations

import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from torchbucket._errors import ConfigError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._credentials import aws_settings
from torchbucket.storage._http import Route


class _Vendor(NamedTuple):
    hosts: str  # a pattern whose group, if it matches, is the region
    virtual_host: bool = True
    list_version: int = 2
    url_encoding: bool = True
    checksum: str = "md5"
    equal_parts: bool = False


_AWS = _Vendor(r"s3(?:[.-](?:dualstack\.)?([a-z]+(?:-[a-z]+)+-\d))?\.amazonaws\.com(?:\.cn)?")
_OBS = _Vendor(r"obs\.([\w-]+)\.myhuaweicloud\.\w+", list_version=1, url_encoding=False)
_BOS = _Vendor(r"([a-z]+)\.bcebos\.com", checksum="crc32")
_S3_VENDORS = (
    _AWS._replace(checksum="crc32"),
    _OBS,
    _Vendor(r"s3\.([a-z]+)\.bcebos\.com", list_version=1, url_encoding=False),
    _Vendor(r"(?:s3\.)?oss-([\w-]+?)(?:-internal)?\.aliyuncs\.com"),
    _Vendor(r"cos\.([\w-]+)\.myqcloud\.com", list_version=1),
    _Vendor(r"tos-s3-([\w-]+)\.i?volces\.com", list_version=1),
    _Vendor(r"()[\w.]+\.r2\.cloudflarestorage\.com", virtual_host=False, equal_parts=True),
)
_ENDPOINT_VARIABLES = {
    "bos": ["BOS_ENDPOINT"],
    "obs": ["OBS_ENDPOINT", "S3_ENDPOINT"],
    "s3": ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"],
}
_CA_VARIABLES = ("AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
_SYSTEM_CA_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_DNS_LABEL = re.compile(r"[a-z0-9-]+")
_PROXY = re.compile(
    r"(?i)((https?|socks(4a?|5h?)?)://)?([^\s/?#@]*@)?([\w.-]+|\[[\w:.]+])(:\d+)?/?"
)
_REGION = re.compile(r"[A-Za-z0-9_-]+")


class Endpoint(NamedTuple):
    origin: str  # scheme and host
    host: str
    root: str  # the path in front of a key: "/" or "/<bucket>/"
    region: str
    list_version: int
    url_encoding: bool
    checksum: str
    equal_parts: bool


def resolve_endpoint(
    scheme: str, bucket: str, config: StoreConfig, redirected_to: str | None = None
) -> Endpoint:
    """Work out a bucket's address. `redirected_to` is a region that the store has named."""
    region = redirected_to or config.region
    if region and not _REGION.fullmatch(region):
        raise ConfigError(f"{region!r} is not the name of a region")
    from_variables = filter(None, map(os.environ.get, _ENDPOINT_VARIABLES[scheme]))
    url = config.endpoint or next(from_variables, None)
    plain_http = scheme == "obs" and not config.endpoint and os.environ.get("S3_USE_HTTPS") == "0"
    protocol, name, port = _split(url or _default_host(scheme, region, config), plain_http)

    addressing: str = config.addressing
    bare_name = name.removeprefix(f"{bucket}.")
    vendor, named_region = _vendor_of(scheme, bare_name)
    if bare_name != name and (named_region is not None or name.endswith(".cdn.bcebos.com")):
        addressing, name = ("virtual", bare_name) if addressing == "auto" else (addressing, name)
    else:
        vendor, named_region = _vendor_of(scheme, name)
    if redirected_to and vendor.hosts == _AWS.hosts:
        name = _default_host(scheme, redirected_to, config)
    if addressing == "auto":
        # A dotted bucket name would not match a wildcard certificate.
        fits_host = _DNS_LABEL.fullmatch(bucket.replace(".", "" if protocol == "http" else "."))
        by_host = vendor.virtual_host and fits_host and not _is_address(name)
        addressing = "virtual" if by_host else "path"
    host = (f"{bucket}.{name}" if addressing == "virtual" else name) + port
    return Endpoint(
        origin=f"{protocol}://{host}",
        host=host,
        root=f"/{bucket}/" if addressing == "path" else "/",
        region=region or named_region or (_aws_region(config) if scheme == "s3" else "us-east-1"),
        list_version=vendor.list_version if config.list_version == "auto" else config.list_version,
        url_encoding=vendor.url_encoding,
        checksum=vendor.checksum if config.checksum == "auto" else config.checksum,
        equal_parts=vendor.equal_parts,
    )


def endpoint_source(scheme: str, config: StoreConfig) -> str:
    variables = filter(os.environ.get, _ENDPOINT_VARIABLES[scheme])
    return "the settings" if config.endpoint else next(variables, "the default")


def resolve_route(endpoint: Endpoint, config: StoreConfig) -> Route:
    """Choose the CA file and proxy ourselves: libcurl ignores several of the usual variables."""
    secure = endpoint.origin.startswith("https:")
    proxy = _proxy_from_variables(endpoint.origin) if config.proxy is None else config.proxy
    if proxy and not _PROXY.fullmatch(proxy):  # not quoted, since it may hold a password
        raise ConfigError(
            "the proxy (the setting, or a variable such as https_proxy) should look like "
            "http://HOST:PORT or socks5h://USER:PASSWORD@HOST:PORT, with the password %-encoded"
        )
    return Route(
        origin=endpoint.origin,
        ca_file=_ca_file(config) if secure and config.verify_tls else None,
        proxy=proxy,
        max_requests=config.max_requests,
        stall_timeout_s=config.stall_timeout_s,
        duplicate_slow_requests=config.duplicate_slow_requests,
    )


def _default_host(scheme: str, region: str | None, config: StoreConfig) -> str:
    if scheme == "bos":
        return f"{region or 'bj'}.bcebos.com"
    if scheme == "s3":
        region = region or _aws_region(config)
        return f"s3.{region}.amazonaws.com" + (".cn" if region.startswith("cn-") else "")
    if not region:
        raise ConfigError(
            "obs:// needs an endpoint such as https://obs.cn-north-4.myhuaweicloud.com: set "
            "OBS_ENDPOINT, or pass tb.StoreConfig(endpoint=...) or (region=...)"
        )
    return f"obs.{region}.myhuaweicloud.com"


def _aws_region(config: StoreConfig) -> str:
    variable = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return (variable or aws_settings(config).get("region") or "us-east-1").strip()


def _split(url: str, plain_http: bool) -> tuple[str, str, str]:
    url = url.strip()
    wrong = ConfigError(
        f"the endpoint {url.rpartition('@')[2].partition('?')[0]!r} should look like "
        "https://HOST or http://HOST:PORT, with no path or user"
    )
    try:
        parts = urlsplit(url if "://" in url else f"{'http' if plain_http else 'https'}://{url}")
        name, port = parts.hostname or "", parts.port
    except ValueError:
        raise wrong from None
    extras = parts.path.strip("/") or parts.query or parts.username
    if parts.scheme not in ("http", "https") or extras or not re.fullmatch(r"[a-z0-9_.:-]+", name):
        raise wrong
    is_default = port in (None, 443 if parts.scheme == "https" else 80)
    return parts.scheme, f"[{name}]" if ":" in name else name, "" if is_default else f":{port}"


def _vendor_of(scheme: str, name: str) -> tuple[_Vendor, str | None]:
    """The vendor behind a host, and the region in its name (None for an unknown host)."""
    for vendor in [_BOS] if scheme == "bos" else _S3_VENDORS:
        if match := re.fullmatch(vendor.hosts, name):
            return vendor, match[1] or ""
    if scheme == "obs":
        return _OBS, None
    return (_BOS if scheme == "bos" else _Vendor(""))._replace(virtual_host=False), None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name == "localhost"
    return True


def _ca_file(config: StoreConfig) -> str:
    named = config.ca_file or next(filter(None, map(os.environ.get, _CA_VARIABLES)), None)
    if named:
        path = os.path.expanduser(named)
        if not os.path.isfile(path):
            where = "ca_file" if config.ca_file else f"one of {', '.join(_CA_VARIABLES)}"
            raise ConfigError(f"{where} names {path}, which is not a file")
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
