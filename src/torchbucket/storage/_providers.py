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
    copies_parts: bool = True
    pages_buckets: bool = False  # only when asked to, in a way that others may refuse


AWS = Vendor(
    r"s3(?:-fips|-accelerate|-external-1|express-[a-z0-9-]+)?(?:\.dualstack)?(?:[.-]([a-z]+(?:-[a-z]+)+-\d))?"
    r"\.amazonaws\.com(?:\.cn)?",
    checksum="crc32",
    pages_buckets=True,
)
_OBS = Vendor(r"obs\.([\w-]+)\.myhuaweicloud\.\w+", list_version=1, url_encoding=False)
_BOS = Vendor(r"([a-z]+)\.bcebos\.com", checksum="crc32")
_OSS = Vendor(r"(?:s3\.)?oss-(?:accelerate[\w-]*|([\w-]+?)(?:-internal)?)\.aliyuncs\.com")
_COS = Vendor(
    r"cos(?:-internal)?\.(?:accelerate|([\w-]+))\.(?:myqcloud\.com|tencentcos\.cn)", list_version=1
)
_GOOGLE = Vendor(r"()storage\.googleapis\.com", virtual_host=False, copies_parts=False)
_S3_VENDORS = (
    AWS,
    _OBS,
    Vendor(r"s3\.([a-z]+)\.bcebos\.com", list_version=1, url_encoding=False),
    _OSS,
    _COS,
    _GOOGLE,
    Vendor(r"tos-s3-([\w-]+)\.i?volces\.com", list_version=1),
    Vendor(r"()[\w.]+\.r2\.cloudflarestorage\.com", virtual_host=False, equal_parts=True),
)


class KeyFile(NamedTuple):
    """An INI file. Beside the keys, its section may have an `endpoint` and a `region`."""

    path: str
    sections: tuple[str, ...]  # the first that is there counts
    names: tuple[str, str, str]  # of the id, the secret and the token


class Provider(NamedTuple):
    """All after `has_buckets` are for `RemoteStore`. Classes and functions lie in `backends`."""

    store: str = "_multipart:MultipartStore"
    has_buckets: bool = True
    dialect: str = "_s3:S3"
    locate: str = "_endpoint:resolve_endpoint"
    host: str = ""  # the default endpoint, with {region} in it
    region: str = ""  # the default one; without it, the user must give a region or an endpoint
    region_variables: tuple[str, ...] = ()
    endpoint_variables: tuple[str, ...] = ()
    https_variable: str = ""  # if it is 0, an endpoint without a protocol means http://
    key_variables: tuple[tuple[str, str, str], ...] = ()  # of the id, the secret and the token
    key_files: tuple[KeyFile, ...] = ()
    files_come_first: bool = False  # before the variables; such files have only keys
    more_places: str = ""  # a function that gives further places in which to look for keys
    without_keys: str = ""  # ends the message that no keys were found
    follows_aws_profile: bool = False  # for the endpoint, the region and the keys
    vendors: tuple[Vendor, ...] = _S3_VENDORS
    other_hosts: Vendor = Vendor("", virtual_host=False)


PROVIDERS = {
    "bos": Provider(
        dialect="_bos:Bos",
        host="{region}.bcebos.com",
        region="bj",
        endpoint_variables=("BOS_ENDPOINT",),
        key_variables=(("BCE_ACCESS_KEY_ID", "BCE_SECRET_ACCESS_KEY", "BCE_SESSION_TOKEN"),),
        key_files=tuple(
            KeyFile(f"~/.{tool}/credentials", ("Defaults", "default", ""), ("Ak", "Sk", "Sts"))
            for tool in ("baidubce", "go-bcecli")
        ),
        files_come_first=True,
        vendors=(_BOS,),
        other_hosts=_BOS._replace(virtual_host=False),
    ),
    "obs": Provider(
        host="obs.{region}.myhuaweicloud.com",
        endpoint_variables=("OBS_ENDPOINT", "S3_ENDPOINT"),
        https_variable="S3_USE_HTTPS",
        key_variables=(("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN"),),
        more_places="_huawei:places_of_agency",
        without_keys=". On ModelArts or OpenI copies work without, but streaming needs keys",
        other_hosts=_OBS,
    ),
    "s3": Provider(
        endpoint_variables=("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        key_variables=(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),),
        follows_aws_profile=True,
    ),
    "oss": Provider(
        host="oss-{region}.aliyuncs.com",
        region_variables=("OSS_REGION",),
        endpoint_variables=("OSS_ENDPOINT",),
        key_variables=(
            ("OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN"),
            (
                "ALIBABA_CLOUD_ACCESS_KEY_ID",
                "ALIBABA_CLOUD_ACCESS_KEY_SECRET",
                "ALIBABA_CLOUD_SECURITY_TOKEN",
            ),
        ),
        key_files=(
            KeyFile(
                "~/.ossutilconfig",
                ("Credentials", "default"),
                ("accessKeyID", "accessKeySecret", "stsToken"),
            ),
        ),
        other_hosts=_OSS,
    ),
    "cos": Provider(
        host="cos.{region}.myqcloud.com",
        region_variables=("COS_REGION", "TENCENTCLOUD_REGION"),
        endpoint_variables=("COS_ENDPOINT",),
        key_variables=(
            ("TENCENTCLOUD_SECRET_ID", "TENCENTCLOUD_SECRET_KEY", "TENCENTCLOUD_SESSION_TOKEN"),
            ("COS_SECRET_ID", "COS_SECRET_KEY", "COS_SESSION_TOKEN"),
        ),
        key_files=tuple(
            KeyFile(path, ("common", "default"), ("secret_id", "secret_key", "token"))
            for path in ("~/.cos.conf", "~/.tencentcloud/credentials")
        ),
        other_hosts=_COS,
    ),
    "gs": Provider(
        dialect="_google:Google",
        host="storage.googleapis.com",
        region="auto",
        endpoint_variables=("STORAGE_EMULATOR_HOST",),
        key_variables=(("GS_ACCESS_KEY_ID", "GS_SECRET_ACCESS_KEY", ""),),
        more_places="_google:places_of_tokens",
        vendors=(_GOOGLE,),
        other_hosts=_GOOGLE,
    ),
    "az": Provider(
        "_azure:AzureStore",
        dialect="_azure:Azure",
        locate="_azure_account:resolve_endpoint",
        more_places="_azure_account:places_of_keys",
        vendors=(),
    ),
    "hf": Provider("_hub:HubStore", has_buckets=False),
    "https": Provider("_web:WebStore", has_buckets=False),
    "http": Provider("_web:WebStore", has_buckets=False),
    "file": Provider("_local:LocalStore", has_buckets=False),
}
_THROUGH_FSSPEC = Provider("_fsspec:FsspecStore", has_buckets=False)


def bucket_schemes() -> list[str]:
    return [scheme for scheme, provider in PROVIDERS.items() if provider.has_buckets]


def class_of(scheme: str, part: str) -> Any:
    """The class or function that the scheme's entry names under `part`."""
    name: str = getattr(PROVIDERS.get(scheme, _THROUGH_FSSPEC), part)
    return pkgutil.resolve_name("torchbucket.storage.backends." * name.startswith("_") + name)
