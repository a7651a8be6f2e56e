"""The buckets of an account."""

from __future__ import annotations

from collections.abc import Mapping

from torchbucket._errors import ConfigError, StoreError
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage._providers import bucket_schemes, class_of
from torchbucket.storage.backends._bucket_client import BucketClient
from torchbucket.storage.backends._client import Attempts
from torchbucket.storage.backends._dialect import BucketInfo, Call, Refusal
from torchbucket.storage.backends._refusals import STALE_KEYS
from torchbucket.storage.http._futures import run
from torchbucket.storage.http._messages import Op, Response


def list_buckets(scheme: str, config: StoreConfig) -> list[BucketInfo]:
    """The buckets that the keys for `scheme` may see, in the order of their names."""
    if scheme not in bucket_schemes():
        others = ", ".join(f"{each}://" for each in bucket_schemes())
        raise ConfigError(
            f"{scheme}:// has no buckets to list; name a file or a folder, or one of {others}"
        )
    client = _AccountClient(scheme, "", config, class_of(scheme, "locate")(scheme, "", config))
    return sorted(run(client.buckets))


class _AccountClient(BucketClient):
    """Its requests go to the service itself, and name no bucket."""

    def buckets(self) -> Op[list[BucketInfo]]:
        found: dict[str, BucketInfo] = {}
        cursors: list[Mapping[str, str]] = [{}]
        while True:
            call = self.dialect.list_buckets_call(self.endpoint, cursors[-1])
            buckets, cursor = yield from self.send(
                call, lambda response: self.dialect.parse_buckets(bytes(response.body))
            )
            known = len(found)
            found |= {bucket.name: bucket for bucket in buckets}
            if not cursor:
                return list(found.values())
            if cursor in cursors or (buckets and len(found) == known):
                raise StoreError(
                    f"{self._name(call)}: the list of buckets does not move on after "
                    f"{len(found):,}, since {self.route.origin} ignores the cursor"
                )
            cursors.append(cursor)

    def _keys_for(self, call: Call) -> Credentials | None:
        """Unlike a bucket, an account is never public, so missing keys are an error at once."""
        return self.keys.current() if self.keys else None

    def _denial(self, response: Response, refusal: Refusal, attempts: Attempts) -> str:
        if not self.keys:
            return "Listing buckets needs keys, and the request was anonymous"
        if refusal.code in (*STALE_KEYS, "AuthenticationFailed"):
            return super()._denial(response, refusal, attempts)
        return (
            f"The keys from {self.keys.origin} may not list buckets, which is a permission of its "
            f"own. They may still work in a bucket that you name: {self._scheme}://BUCKET"
        )

    def _name(self, call: Call) -> str:
        return f"{call.method} {self._scheme}://"
