"""How to reach a store, and with which keys."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from torchbucket._errors import ConfigError, require_at_least, require_one_of

LARGEST_PART_MIB = 5114  # R2's limit, the lowest
SENT_AS_HEADERS = "storage_class", "encryption", "encryption_key", "requester_pays"


@dataclass(frozen=True, repr=False)
class Credentials:
    """The keys with which requests to a store are signed, for `StoreConfig.credentials`.

    Spaces around each value are removed, and `repr` hides the secret. Other kinds of key take
    these forms:

    - The key of an Azure account is `Credentials(account, key)`.
    - A shared access signature of Azure's is `Credentials("SAS", signature)`.
    - An OAuth token for Google or Azure is `Credentials("Bearer", token)`.

    Attributes:
        access_key_id: The id of the access key.
        secret_access_key: The secret of the access key.
        session_token: The token that comes with temporary keys, or None for permanent ones.
        expires_at: When temporary keys expire, or None if that is unknown. A function that gave
            them is called again before that time. A time without a zone is taken as local time.

    Raises:
        ConfigError: The id or the secret is empty, a key or the token is not one line of ASCII
            text, or `expires_at` is not a `datetime`.
    """

    access_key_id: str
    secret_access_key: str
    session_token: str | None = None
    expires_at: datetime | None = None

    def __post_init__(self) -> None:
        for name in ("access_key_id", "secret_access_key", "session_token"):
            value = getattr(self, name)
            if isinstance(value, str):
                value = value.strip() or None
            if not fits_header(value) and (value is not None or name != "session_token"):
                raise ConfigError(f"{name} must be one line of ASCII text, and not empty")
            object.__setattr__(self, name, value)
        if not isinstance(self.expires_at, datetime | None):
            raise ConfigError("expires_at must be a datetime or None")

    def __repr__(self) -> str:
        return f"Credentials({self.access_key_id[:4]}..., secret hidden)"


@dataclass(frozen=True, kw_only=True)
class StoreConfig:
    """How to reach a store, with which keys, and how many requests and how much memory to use.

    Pass it as `config=` wherever a URI is taken. Every setting is optional and is given by
    keyword. It cannot be changed; `dataclasses.replace` makes a copy with other settings.

    Attributes:
        endpoint: The store's address, such as "https://bj.bcebos.com" or "http://localhost:9000".
            A bare host means HTTPS. For `hf://` it is a mirror of the Hub. None takes it from the
            vendor's environment variables or configuration files, or else from the region.
        region: The bucket's region, such as "bj" or "eu-west-1". None takes it from the endpoint's
            name, or from the vendor's variables or files.
        credentials: The keys, or a function without arguments that returns them. The function is
            called again every minute, before the keys expire, and when the store rejects them.
            Spawned workers must be able to import it. A pickled dataset holds any keys that are
            given here. None looks in the vendor's usual variables and files, and tries to read
            without keys if there are none.
        credentials_file: A file of keys to read in place of the vendor's usual one, for `s3://`,
            `bos://`, `oss://` and `cos://`. It must exist, and comes before the variables. None
            means the usual file.
        profile: The AWS profile to follow, for `s3://` only. None means `AWS_PROFILE`, then
            `AWS_DEFAULT_PROFILE`, then "default".
        anonymous: Whether to send no keys or token, even if some could be found.
        ca_file: A PEM file of the certificates to trust. None means the first that is set of
            `AWS_CA_BUNDLE`, the AWS profile's `ca_bundle`, `CURL_CA_BUNDLE`, `REQUESTS_CA_BUNDLE`
            and `SSL_CERT_FILE`, or else the system's certificates.
        verify_tls: Whether to verify the store's certificate. No variable turns this off.
        proxy: The proxy, such as "http://HOST:PORT" or "socks5h://USER:PASSWORD@HOST:PORT", or ""
            for none. None follows `https_proxy`, `http_proxy`, `all_proxy` and `no_proxy`, in
            lower or upper case. Those variables never apply to a store on the loopback address.
        addressing: Where a request names the bucket. "virtual" puts it in the host's name and
            "path" in the path. "custom-domain" says that the endpoint itself stands for the
            bucket. "auto" chooses what the vendor needs, and "path" for an unknown host of
            `s3://` or `bos://`.
        list_version: The version of S3's listing request, 1 or 2. "auto" chooses by the vendor. A
            store that mishandles version 2 is noticed, and asked with version 1.
        checksum: The checksum that is sent with uploads, "crc32" or "md5". "auto" means "crc32"
            for BOS and AWS, and the slower "md5" for other stores. Azure always gets "md5".
        requester_pays: True accepts the charges of a bucket whose requester pays. For `gs://`,
            give the id of the project that pays. `bos://` and `az://` refuse this setting.
        storage_class: The storage class of new objects, by the vendor's name for it. On Azure it
            is the access tier. None leaves the choice to the bucket.
        encryption: The server-side encryption of new objects, such as "AES256" or "aws:kms".
            `gs://` and `az://` refuse this setting. None leaves the choice to the bucket.
        encryption_key: The id of the key that encrypts new objects. On Google it is the key's
            name, and on Azure an encryption scope. None leaves the choice to the bucket.
        max_requests: The most requests that one thread has in flight to one host. Throttling and
            the limit on open files lower it, and the Hugging Face Hub gets at most 64.
        max_list_requests: The most ranges of keys that are listed at once. A store that cannot be
            listed in ranges is noticed, and listed page by page.
        memory_budget_mib: The MiB that one process may hold for all that it has read ahead or has
            yet to upload. Each reader, writer or loader takes up to half of what the others leave.
        part_size_mib: The MiB in a part of an upload, from 5 to 5,114. The parts of a file that is
            opened for writing double in size after every thousand. One part is always held in
            memory, even beyond the budget.
        max_attempts: How often a request is tried before `UnavailableError` is raised. With the
            pauses between them, 16 attempts take one to two minutes, and each further one adds
            about 11 seconds. An endpoint that has never answered gets at most four attempts, so
            that a typo shows at once, unless this setting is above 16.
        stall_timeout_s: The seconds that a request may go without moving a byte before it is tried
            again. Only the time in which your code waits for the store counts.
        duplicate_slow_requests: Whether to ask again for a sample that takes twice the usual time,
            and use the first reply. This adds at most 3% more requests.

    Raises:
        ConfigError: A setting has the wrong type or is out of range, or `anonymous` is combined
            with `credentials`. Settings that depend on the store are checked when it is first used.
    """

    endpoint: str | None = None
    region: str | None = None
    credentials: Credentials | Callable[[], Credentials] | None = field(
        default=None, hash=False, repr=False
    )
    credentials_file: str | os.PathLike[str] | None = None
    profile: str | None = None
    anonymous: bool = False

    ca_file: str | os.PathLike[str] | None = None
    verify_tls: bool = True
    proxy: str | None = field(default=None, repr=False)  # may hold a password
    addressing: Literal["auto", "path", "virtual", "custom-domain"] = "auto"
    list_version: Literal["auto", 1, 2] = "auto"
    checksum: Literal["auto", "crc32", "md5"] = "auto"

    requester_pays: bool | str = False
    storage_class: str | None = None
    encryption: str | None = None
    encryption_key: str | None = None

    max_requests: int = 256
    max_list_requests: int = 32
    memory_budget_mib: int = 384
    part_size_mib: int = 8
    max_attempts: int = 16
    stall_timeout_s: float = 30.0
    duplicate_slow_requests: bool = True

    def __post_init__(self) -> None:
        require_one_of(("auto", "path", "virtual", "custom-domain"), addressing=self.addressing)
        require_one_of(("auto", 1, 2), list_version=self.list_version)
        require_one_of(("auto", "crc32", "md5"), checksum=self.checksum)
        require_one_of(
            (True, False),
            anonymous=self.anonymous,
            verify_tls=self.verify_tls,
            duplicate_slow_requests=self.duplicate_slow_requests,
        )
        require_at_least(
            1,
            max_requests=self.max_requests,
            max_list_requests=self.max_list_requests,
            memory_budget_mib=self.memory_budget_mib,
            max_attempts=self.max_attempts,
        )
        require_at_least(0.01, stall_timeout_s=self.stall_timeout_s)
        require_at_least(5, part_size_mib=self.part_size_mib)
        if self.part_size_mib > LARGEST_PART_MIB:
            raise ConfigError(f"part_size_mib must be at most {LARGEST_PART_MIB}")
        for name in ("endpoint", "region", "profile", "proxy", "credentials_file", "ca_file"):
            allowed = str | os.PathLike if name.endswith("_file") else str
            if not isinstance(getattr(self, name), allowed | None):
                raise ConfigError(f"{name} must be a string")
        for name in SENT_AS_HEADERS:
            value = getattr(self, name)
            other_type = bool if name == "requester_pays" else type(None)
            if not (fits_header(value) or isinstance(value, other_type)):
                raise ConfigError(f"{name} must be one line of ASCII text, not {value!r}")
        if self.endpoint and "@" in self.endpoint:
            raise ConfigError("endpoint must not hold a user or password; pass credentials")
        given = self.credentials
        if not (given is None or isinstance(given, Credentials) or callable(given)):
            raise ConfigError("credentials must be tb.Credentials, or a function that returns them")
        if self.anonymous and given is not None:
            raise ConfigError("anonymous=True and credentials contradict each other")

    def __getstate__(self) -> dict[str, object]:
        """A cache's key is made from this, so settings that are not used stay out of it."""
        return {n: v for n, v in vars(self).items() if v or n not in SENT_AS_HEADERS}


def fits_header(value: object) -> bool:
    """Whether it is one line of ASCII text. A line break would start another header."""
    return isinstance(value, str) and value.isascii() and value.isprintable()
