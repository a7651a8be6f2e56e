"""The table of URI schemes, and of what is known about the vendors behind them.

A store that speaks S3 is one more entry. Any other is a subclass of `Store` in a file of its own,
and an entry that names it. Classes are named as text, so that each is imported only when used.
"""

from __future__ import annotations

import pkgutil
from typing import Any, NamedTuple


class Vendor(NamedTuple):
    hosts: str  # a pattern whose group, if it matches, is the region
    virtual_host: bool = True
    list_version: int = 2
    url_encoding: bool = True
    checksum: str = "md5"
    equal_parts: bool = False


AWS = Vendor(
    r"s3(?:-fips|-accelerate|-external-1)?(?:\.dualstack)?(?:[.-]([a-z]+(?:-[a-z]+)+-\d))?"
    r"\.amazonaws\.com(?:\.cn)?",
    checksum="crc32",
)
_OBS = Vendor(r"obs\.([\w-]+)\.myhuaweicloud\.\w+", list_version=1, url_encoding=False)
_BOS = Vendor(r"([a-z]+)\.bcebos\.com", checksum="crc32")
_S3_VENDORS = (
    AWS,
    _OBS,
    Vendor(r"s3\.([a-z]+)\.bcebos\.com", list_version=1, url_encoding=False),
    Vendor(r"(?:s3\.)?oss-(?:accelerate[\w-]*|([\w-]+?)(?:-internal)?)\.aliyuncs\.com"),
    Vendor(
        r"cos(?:-internal)?\.(?:accelerate|([\w-]+))\.(?:myqcloud\.com|tencentcos\.cn)",
        list_version=1,
    ),
    Vendor(r"tos-s3-([\w-]+)\.i?volces\.com", list_version=1),
    Vendor(r"()[\w.]+\.r2\.cloudflarestorage\.com", virtual_host=False, equal_parts=True),
)


class Provider(NamedTuple):
    """All but `store` are for `RemoteStore`."""

    store: str = "torchbucket.storage.backends._remote:RemoteStore"
    dialect: str = "torchbucket.storage.backends._s3:S3"
    host: str = ""  # the default endpoint, with {region} in it
    region: str = ""  # the default one; without it, the user must give a region or an endpoint
    endpoint_variables: tuple[str, ...] = ()
    https_variable: str = ""  # if it is 0, an endpoint without a protocol means http://
    key_variables: tuple[str, ...] = ()  # of the id, the secret and the token
    key_files: tuple[str, ...] = ()  # with Ak and Sk; they come before the variables
    without_keys: str = ""  # advice
    follows_aws_profile: bool = False  # for the endpoint, the region and the keys
    vendors: tuple[Vendor, ...] = _S3_VENDORS
    other_hosts: Vendor = Vendor("", virtual_host=False)


PROVIDERS = {
    "bos": Provider(
        dialect="torchbucket.storage.backends._bos:Bos",
        host="{region}.bcebos.com",
        region="bj",
        endpoint_variables=("BOS_ENDPOINT",),
        key_variables=("BCE_ACCESS_KEY_ID", "BCE_SECRET_ACCESS_KEY", "BCE_SESSION_TOKEN"),
        key_files=("~/.baidubce/credentials", "~/.go-bcecli/credentials"),
        vendors=(_BOS,),
        other_hosts=_BOS._replace(virtual_host=False),
    ),
    "obs": Provider(
        host="obs.{region}.myhuaweicloud.com",
        endpoint_variables=("OBS_ENDPOINT", "S3_ENDPOINT"),
        https_variable="S3_USE_HTTPS",
        key_variables=("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN"),
        without_keys=". On ModelArts or OpenI copies work without, but streaming needs keys",
        other_hosts=_OBS,
    ),
    "s3": Provider(
        endpoint_variables=("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        key_variables=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
        follows_aws_profile=True,
    ),
    "file": Provider("torchbucket.storage.backends._local:LocalStore"),
}


def bucket_schemes() -> list[str]:
    return [scheme for scheme in PROVIDERS if scheme != "file"]


def class_of(scheme: str, part: str) -> Any:
    """The scheme's "store" or "dialect"."""
    return pkgutil.resolve_name(getattr(PROVIDERS[scheme], part))
