"""Where a bucket is and what its vendor supports, worked out without connecting."""

from __future__ import annotations

import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from torchbucket._errors import ConfigError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._providers import AWS, PROVIDERS, Vendor
from torchbucket.storage.backends._profiles import AwsProfile, key_files, settings_in

_AWS_VARIANTS = ("fips", "dualstack", "accelerate")
_DNS_LABEL = re.compile(r"[a-z0-9-]+")
_EXPRESS = re.compile(r".+--([a-z0-9-]+-az\d+)--x-s3")  # the name has the zone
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
    service: str  # the origin without the bucket
    ca_bundle: str = ""  # of the AWS profile
    source: str = ""  # where the user has chosen it
    copies_parts: bool = True
    is_express: bool = False
    pages_buckets: bool = False


def resolve_endpoint(
    scheme: str, bucket: str, config: StoreConfig, redirected_to: str | None = None
) -> Endpoint:
    """Work out a bucket's address, or without a bucket the service's own.

    Args:
        redirected_to: A region that the store has named.
    """
    region = redirected_to or config.region
    if region and not _REGION.fullmatch(region):
        raise ConfigError(f"{region!r} is not the name of a region")
    profile = _profile_of(scheme, config)
    settings = profile.settings if profile else {}
    url, source = _chosen_url(scheme, config, profile)
    zone = _EXPRESS.fullmatch(bucket) if profile else None
    if zone and profile and not url:
        region = region or profile.region()
        url = f"s3express-{zone[1]}.{region}.amazonaws.com"
    plain_http = not config.endpoint and os.environ.get(PROVIDERS[scheme].https_variable) == "0"
    protocol, name, port = split_endpoint(
        url or _default_host(scheme, region, profile, config), plain_http
    )

    addressing: str = config.addressing
    bare_name = name.removeprefix(f"{bucket}.")
    vendor, named_region = _vendor_of(scheme, bare_name)
    if bare_name != name and (named_region is not None or name.endswith(".cdn.bcebos.com")):
        addressing, name = ("virtual", bare_name) if addressing == "auto" else (addressing, name)
    else:
        vendor, named_region = _vendor_of(scheme, name)
    if redirected_to and vendor is AWS:
        name = _aws_host(redirected_to, *(word in name for word in _AWS_VARIANTS))
    if not bucket:
        if addressing == "custom-domain":
            raise ConfigError(f"{name} is one bucket's own domain; to list buckets use the store's")
        if profile and vendor is AWS and "s3-accelerate." in name:  # which serves only buckets
            name = _aws_host(region or profile.region(), False, "dualstack" in name, False)
        addressing = "service"
    if addressing == "auto":
        # A dotted bucket name would not match a wildcard certificate.
        fits_host = _DNS_LABEL.fullmatch(bucket.replace(".", "" if protocol == "http" else "."))
        style = settings.get("s3.addressing_style")
        wants_host = style == "virtual" or (vendor.virtual_host and style != "path")
        by_host = (wants_host or "s3-accelerate." in name) and fits_host and not _is_address(name)
        addressing = "virtual" if by_host else "path"
    host = (f"{bucket}.{name}" if addressing == "virtual" else name) + port
    return Endpoint(
        origin=f"{protocol}://{host}",
        host=host,
        root=f"/{bucket}/" if addressing == "path" else "/",
        region=region
        or named_region
        or (profile.region() if profile else PROVIDERS[scheme].region or "us-east-1"),
        list_version=vendor.list_version if config.list_version == "auto" else config.list_version,
        url_encoding=vendor.url_encoding,
        checksum=vendor.checksum if config.checksum == "auto" else config.checksum,
        equal_parts=vendor.equal_parts,
        service=f"{protocol}://{name}{port}",
        ca_bundle=settings.get("ca_bundle", ""),
        source=source,
        copies_parts=vendor.copies_parts,
        is_express=bool(zone),
        pages_buckets=vendor.pages_buckets,
    )


def region_of_sibling(scheme: str, bucket: str, own: Endpoint, host: str) -> str | None:
    """If `host` is the same store's, its region, or "" if its name has none; else None.

    Sharing a domain is not enough: anyone can rent a host under amazonaws.com.
    """
    service = own.service.partition("://")[2]
    if host in (own.host, service) or host.endswith(f".{service}"):
        return ""
    vendor, own_region = _vendor_of(scheme, service)
    other, region = _vendor_of(scheme, host.removeprefix(f"{bucket}."))
    # An R2 host names an account, and another account is another store.
    is_sibling = own_region is not None and other.hosts == vendor.hosts and vendor.virtual_host
    return region if is_sibling else None


def _profile_of(scheme: str, config: StoreConfig) -> AwsProfile | None:
    return AwsProfile(config) if PROVIDERS[scheme].follows_aws_profile else None


def _chosen_url(scheme: str, config: StoreConfig, profile: AwsProfile | None) -> tuple[str, str]:
    """The endpoint that the user has chosen, or "", and where they did so."""
    if config.endpoint:
        return config.endpoint, "the settings"
    if not (profile and profile.is_on("ignore_configured_endpoint_urls")):
        if variable := next(filter(os.environ.get, PROVIDERS[scheme].endpoint_variables), None):
            return os.environ[variable], variable
        if profile and (url := profile.endpoint_url()):
            return url, f"the AWS profile {profile.name}"
    if not _chosen_region(scheme, config, in_files=False):
        for path, settings in _vendors_settings(scheme, config):
            if url := settings.get("endpoint"):
                return url, path
    return "", "the default"


def _vendors_settings(scheme: str, config: StoreConfig) -> list[tuple[str, dict[str, str]]]:
    files = [] if PROVIDERS[scheme].files_come_first else key_files(scheme, config)
    return [(file.path, settings_in(file)) for file in files]


def _chosen_region(scheme: str, config: StoreConfig, *, in_files: bool) -> str:
    places = [config.region, *map(os.environ.get, PROVIDERS[scheme].region_variables)]
    places += [each.get("region") for _, each in _vendors_settings(scheme, config) if in_files]
    return next(filter(None, places), "").strip().removeprefix("oss-")  # as Alibaba's SDKs take it


def _default_host(
    scheme: str, region: str | None, profile: AwsProfile | None, config: StoreConfig
) -> str:
    if profile:
        switches = (profile.is_on(f"use_{word}_endpoint") for word in _AWS_VARIANTS)
        return _aws_host(region or profile.region(), *switches)
    provider, region = PROVIDERS[scheme], _chosen_region(scheme, config, in_files=True)
    if not (region or provider.region):
        raise ConfigError(
            f"{scheme}:// needs an endpoint such as https://{provider.host.format(region='REGION')}"
            f": set {provider.endpoint_variables[0]}, or pass tb.StoreConfig(endpoint=...) or "
            "(region=...)"
        )
    return provider.host.format(region=region or provider.region)


def _aws_host(region: str, fips: bool, dualstack: bool, accelerate: bool) -> str:
    if accelerate and not fips:
        return f"s3-accelerate{'.dualstack' * dualstack}.amazonaws.com"
    domain = "amazonaws.com" + ".cn" * region.startswith("cn-")
    return f"s3{'-fips' * fips}{'.dualstack' * dualstack}.{region}.{domain}"


def split_endpoint(url: str, plain_http: bool = False) -> tuple[str, str, str]:
    """The protocol, the host's name, and the port with its colon unless it is the usual one."""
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


def origin_of(url: str) -> str:
    """The protocol, the host and any unusual port. Raises ValueError if it has none."""
    parts = urlsplit(url)
    return "{}://{}{}".format(*split_endpoint(f"{parts.scheme}://{parts.netloc}"))


def _vendor_of(scheme: str, name: str) -> tuple[Vendor, str | None]:
    """The vendor behind a host, and the region in its name (None for an unknown host)."""
    for vendor in PROVIDERS[scheme].vendors:
        if match := re.fullmatch(vendor.hosts, name):
            return vendor, match[1] or ""
    return PROVIDERS[scheme].other_hosts, None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name == "localhost"
    return True
