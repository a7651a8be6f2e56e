"""What a failed request means: whether it is worth retrying, and the error to raise."""

from __future__ import annotations

from torchbucket._errors import (
    AccessError,
    ChangedError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from torchbucket.storage.backends._dialect import Refusal
from torchbucket.storage.http._messages import Failure, Response

SKEWED = {"RequestTimeTooSkewed", "RequestExpired"}
STALE_KEYS = {
    "ExpiredToken", "ExpiredTokenException", "InvalidAccessKeyId", "InvalidSessionToken",
    "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch", "TokenRefreshRequired",
    "AuthenticationRequired",  # Google's, for a token that has expired
}  # fmt: skip
_THROTTLED = {
    "BandwidthLimitExceeded", "QpsLimitExceeded", "RequestLimitExceeded",
    "RequestRateLimitExceeded", "RequestThrottled", "RequestThrottledException", "SlowDown",
    "SlowDownRead", "SlowDownWrite", "ThrottledException", "Throttling", "ThrottlingException",
    "TooManyRequests", "TooManyRequestsException",
    "UserNetworkTooSlow",  # COS; fewer parts at a time each get more of the link
}  # fmt: skip
_TRANSIENT = {
    "BadDigest", "Http400", "IncompleteBody", "InternalError", "InvalidDigest", "OperationAborted",
    "PriorRequestNotComplete", "RequestTimeout", "RequestTimeoutException", "ServiceUnavailable",
}  # fmt: skip
_SERVER_TROUBLE = {500, 502, 503, 504, 520, 521, 522, 523, 524}  # from 520: a proxy's, about it
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name, and that the endpoint is its region's",
    "AccountOverdue": "The account has an unpaid bill",
    "InvalidObjectState": "The object is archived; restore it first",
    "RequestTimeTooSkewed": "Set this machine's clock",
    "PermanentRedirect": "Use the endpoint of the bucket's region",
    "VirtualHostDomainRequired": "Set addressing='virtual'",
    "SecondLevelDomainForbidden": "Set addressing='virtual'",
    "PathStyleDomainForbidden": "Set addressing='virtual'",
}


def is_throttled(response: Response, refusal: Refusal) -> bool:
    return response.status in (429, 503) or refusal.code in _THROTTLED


def is_transient(response: Response, refusal: Refusal) -> bool:
    if response.failure is Failure.UNTRUSTED:
        return False
    return (
        response.failure in (Failure.UNREACHABLE, Failure.BROKEN)
        or response.status in _SERVER_TROUBLE
        or response.status == 408
        or refusal.code in _TRANSIENT
        or is_throttled(response, refusal)
    )


def is_unserved(response: Response) -> bool:
    """Whether no working store was behind the reply, as in an outage."""
    return response.status in (0, 429) or response.status in _SERVER_TROUBLE


def cause_of(response: Response, refusal: Refusal) -> str:
    if response.failure and not refusal.code:
        return response.reason
    return " ".join(filter(None, [f"HTTP {response.status}", refusal.code, refusal.message]))


def kind_and_remedy(
    response: Response, refusal: Refusal, *, has_given_up: bool
) -> tuple[type[StoreError], str]:
    status, code = response.status, refusal.code
    kind, remedy = StoreError, ""
    if response.failure is Failure.UNTRUSTED:
        remedy = "If the store has a private CA, pass its certificate as ca_file"
    elif code in (*STALE_KEYS, "AccessDenied") or (status in (401, 403) and code not in _THROTTLED):
        kind = AccessError
    elif has_given_up:
        kind, remedy = UnavailableError, "Check the endpoint and the network, or raise max_attempts"
    elif status == 404:
        kind, remedy = NotFoundError, "" if code else "There is no such object, or bucket"
    elif status == 412:
        kind = ChangedError
    return kind, _REMEDIES.get(code, remedy)
