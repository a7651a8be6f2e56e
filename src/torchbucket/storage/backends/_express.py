"""S3 Express One Zone, whose requests are signed with the keys of a session."""

from __future__ import annotations

import time
from collections.abc import Sequence

from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage.backends._bucket_client import BucketClient
from torchbucket.storage.backends._client import Attempts
from torchbucket.storage.backends._dialect import Call, Refusal
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.backends._refusals import STALE_KEYS
from torchbucket.storage.backends._s3 import Session
from torchbucket.storage.backends._xml import parse_xml
from torchbucket.storage.http._messages import Op, Response
from torchbucket.storage.http._single_flight import SingleFlight

_GOOD_FOR_S = 240  # of its five minutes
_FIELDS = "AccessKeyId", "SecretAccessKey", "SessionToken"


class ExpressClient(BucketClient):
    def __init__(self, scheme: str, bucket: str, config: StoreConfig, endpoint: Endpoint) -> None:
        super().__init__(scheme, bucket, config, endpoint)
        self._session: Session | None = None
        self._renew_at, self._single_flight = 0.0, SingleFlight()

    def exchange(
        self,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str] = (),
        into: memoryview | None = None,
    ) -> Op[Response]:
        if _takes_session(call):
            yield from self._single_flight.once(
                "", lambda: time.time() < self._renew_at, self._open()
            )
        return (yield from super().exchange(call, attempts, max_bytes, unsigned, into))

    def _open(self) -> Op[None]:
        def parse(response: Response) -> Session:
            root = parse_xml(bytes(response.body), "CreateSessionResult")
            key_id, secret, token = (root.findtext(f"Credentials/{name}", "") for name in _FIELDS)
            return Session(key_id, secret, token)

        self._session = yield from self.send(Call("GET", query={"session": ""}), parse)
        self._renew_at = time.time() + _GOOD_FOR_S

    def _keys_for(self, call: Call) -> Credentials | None:
        return (_takes_session(call) and self._session) or super()._keys_for(call)

    def _correct(self, response: Response, refusal: Refusal, attempts: Attempts) -> bool:
        if not (isinstance(attempts.credentials, Session) and refusal.code in STALE_KEYS):
            return super()._correct(response, refusal, attempts)
        if attempts.credentials is self._session:
            self._renew_at = 0.0
        return True


def _takes_session(call: Call) -> bool:
    """A copy is signed with the account's own keys."""
    return "session" not in call.query and "x-amz-copy-source" not in call.headers
