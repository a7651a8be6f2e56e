"""A bucket that has S3's uploads in parts, its copies and its batch delete."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Mapping, Sequence

from zlib_ng import zlib_ng

from torchbucket._errors import (
    AccessError,
    ChangedError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from torchbucket.storage._store import BY_TIME, Checksum, ObjectInfo, Part, Store, Upload
from torchbucket.storage.backends._client import Attempts
from torchbucket.storage.backends._dialect import (
    MARK,
    Call,
    MultipartDialect,
    bare_etag,
    md5_header,
)
from torchbucket.storage.backends._remote import RemoteStore
from torchbucket.storage.backends._signing import escape_path
from torchbucket.storage.http._messages import Body, Gathered, Op, Response

_MOST_DELETES = 1000
_COMPLETE_ATTEMPTS = 5


class MultipartStore(RemoteStore):
    _dialect: MultipartDialect

    @property
    def can_copy_parts(self) -> bool:  # type: ignore[override]
        return self.client.endpoint.copies_parts

    def shares_endpoint(self, other: Store) -> bool:
        if not isinstance(other, MultipartStore):
            return False
        ours, theirs = (s.client.endpoint.host.removeprefix(f"{s.bucket}.") for s in (self, other))
        return ours == theirs

    def copy(self, source: Store, info: ObjectInfo, key: str) -> Op[None]:
        yield from self._copy(
            source, info, self._call_for("PUT", key), {**self._dialect.new_object_headers}
        )

    def create_upload(
        self, key: str, *, for_copy: bool = False, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[Upload]:
        checksum = "" if for_copy else self.client.endpoint.checksum
        mark = secrets.token_hex(16)
        upload = Upload(self._call_for("POST", key).key, "", mark, checksum, origin, headers)
        call, attempts = self._dialect.create_call(upload), Attempts()
        upload_id = yield from self.client.send(
            call._replace(headers={**call.headers, **self._dialect.new_object_headers}),
            lambda response: self._dialect.parse_field(bytes(response.body), "UploadId"),
            attempts,
        )
        upload = upload._replace(upload_id=upload_id)
        if attempts.unanswered:
            yield from self._abort_duplicates(upload, attempts.unanswered)
        return upload

    def put_part(
        self, upload: Upload, number: int, offset: int, data: Body, checksum: Checksum = None
    ) -> Op[Part]:
        checksum = checksum or self.checksum(data, upload.checksum)
        call = _on_part(upload, number)._replace(headers=checksum, body=data)
        etag = yield from self.client.send(call, lambda response: response.header("etag"))
        return Part(number, bare_etag(etag), checksum.get("x-amz-checksum-crc32", ""))

    def copy_part(
        self, upload: Upload, number: int, source: Store, info: ObjectInfo, start: int, stop: int
    ) -> Op[Part]:
        span = {f"{self._dialect.prefix}copy-source-range": f"bytes={start}-{stop - 1}"}
        return Part(number, (yield from self._copy(source, info, _on_part(upload, number), span)))

    def complete_upload(self, upload: Upload, parts: Sequence[Part]) -> Op[None]:
        call = self._dialect.complete_call(upload, parts)
        for attempts_left in reversed(range(_COMPLETE_ATTEMPTS)):
            try:
                yield from self.client.send(call, self._etag_in)
            except StoreError as error:
                if error.status == 400 and attempts_left:
                    continue  # the list of parts has no checksum, and may have been damaged
                # An attempt whose reply was lost may have completed it.
                if error.code != "NoSuchUpload" or not (yield from self._was_completed(upload)):
                    raise
            return

    def abort_upload(self, upload: Upload) -> Op[None]:
        yield from self._remove(Call("DELETE", upload.key, {"uploadId": upload.upload_id}))

    def list_uploads(self, prefix: str) -> Op[list[Upload]]:
        uploads: list[Upload] = []
        while True:
            found, has_more = yield from self.client.send(
                self._dialect.list_uploads_call(prefix, uploads[-1] if uploads else None),
                lambda response: self._dialect.parse_uploads(bytes(response.body)),
            )
            if has_more and (not found or found[-1] in uploads):
                raise StoreError(f"the list of uploads in {self.uri(prefix)} does not move on")
            uploads += found
            if not has_more:
                return uploads

    def delete_many(self, keys: Sequence[str]) -> Op[None]:
        for first in range(0, len(keys), _MOST_DELETES):
            batch = keys[first : first + _MOST_DELETES]
            try:
                codes = yield from self.client.send(
                    self._dialect.delete_call(batch),
                    lambda response: self._dialect.parse_undeleted(bytes(response.body)),
                )
                batch = [key for key, code in codes.items() if code != "NoSuchKey"]
            except StoreError as error:
                # Some stores lack batch delete, and XML cannot carry every key.
                if error.status not in (400, 405, 501):
                    raise
            # Singly, what is left is either retried or fails with its reason.
            yield from super().delete_many(batch)

    def checksum(self, data: Body, kind: str) -> dict[str, str]:
        if kind == "crc32":
            return self._dialect.crc32_header(
                data.crc32 if isinstance(data, Gathered) else zlib_ng.crc32(data)
            )
        return md5_header(data)

    def _copy(
        self, source: Store, info: ObjectInfo, call: Call, headers: dict[str, str]
    ) -> Op[str]:
        name = f"{self._dialect.prefix}copy-source"
        headers[name] = escape_path(f"/{source.bucket}/{info.key}")
        if info.etag.startswith(BY_TIME):
            from email.utils import formatdate  # slow to import, and rarely needed

            seconds = int(info.etag.removeprefix(BY_TIME))
            headers[f"{name}-if-unmodified-since"] = formatdate(seconds, usegmt=True)
        else:
            headers[f"{name}-if-match"] = f'"{info.etag}"'
        call = call._replace(headers=headers, body=b"", is_slow=True)
        try:
            return (yield from self.client.send(call, self._etag_in))
        except ChangedError:
            raise source.changed(info, "another version") from None
        except NotFoundError as error:
            if error.code != "NoSuchKey":
                raise
            raise NotFoundError(f"cannot copy {source.uri(info.key)}: no such object") from error

    def _etag_in(self, response: Response) -> str:
        return bare_etag(self._dialect.parse_field(bytes(response.body), "ETag"))

    def _abort_duplicates(self, upload: Upload, most: int) -> Op[None]:
        """Attempts whose replies were lost may have made up to `most` uploads too.

        If there are more, some belong to another writer, so all are left alone.
        """
        with contextlib.suppress(StoreError):  # they hold no parts, so this is only tidiness
            same_key = [
                u for u in (yield from self.list_uploads(upload.key)) if u.key == upload.key
            ]
            duplicates = [other for other in same_key if other.upload_id != upload.upload_id]
            for duplicate in duplicates if len(duplicates) <= most else ():
                yield from self.abort_upload(duplicate)

    def _was_completed(self, upload: Upload) -> Op[bool]:
        try:
            mark = yield from self.client.send(
                Call("HEAD", upload.key), lambda response: self._dialect.metadata_in(response, MARK)
            )
        except (NotFoundError, AccessError, UnavailableError):
            return False
        return mark == upload.mark


def _on_part(upload: Upload, number: int) -> Call:
    return Call("PUT", upload.key, {"partNumber": str(number), "uploadId": upload.upload_id})
