"""The handle through which a test starts and steers the loopback server."""

from __future__ import annotations

import base64
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing import Pipe
from typing import Any

from torchbucket.testing._behaviour import Behaviour, Fault
from torchbucket.testing._messages import LoggedRequest

# Or glibc returns each network buffer to the kernel, and page faults limit upload benchmarks.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "64000000", "MALLOC_MMAP_THRESHOLD_": "4000000"}


class Server:
    """An object store in memory, on 127.0.0.1, that speaks BOS, S3, Google's XML and Azure Blob.

    It starts at once, in a process of its own, so it takes neither the GIL nor the descriptors of
    the code under test. Use it in a `with` block, or call `close`. It verifies signatures, MD5 and
    CRC32 checksums, and the rules for parts. It does not verify other checksums, and serves neither
    presigned URLs nor conditional writes. It keeps the memory of deleted objects for later uploads.
    The host `BUCKET.localhost` reaches it in the virtual-host style.

    Args:
        bucket: The name of the bucket to create.
        port: The port to listen on. 0 picks a free one.
        objects: The contents, by key, that the bucket holds before the first request. None means
            an empty bucket.
        certificate: A PEM file with a private key and its certificates, to serve HTTPS. None
            serves HTTP.
        **settings: Any of the settings that `configure` takes.

    Attributes:
        endpoint (str): The server's address, for `StoreConfig.endpoint`.
        port: The port that it listens on.
        bucket (str): The bucket that the methods use unless they are given another.
        access_key_id (str): The id of a made-up access key that the server accepts.
        secret_access_key (str): The secret of that key. It is also accepted as an OAuth token.
        azure_connection_string (str): The address and key for `az://`, as a value for the variable
            `AZURE_STORAGE_CONNECTION_STRING`.

    Raises:
        OSError: The server did not start, as when the port is taken.
        TypeError: A setting is unknown.
        ValueError: A quirk is unknown.
    """

    access_key_id = "LOOPBACKACCESSKEYID0"
    secret_access_key = "loopback-secret-access-key-not-a-real-one"

    def __init__(
        self,
        bucket: str = "bucket",
        *,
        port: int = 0,
        objects: Mapping[str, bytes] | None = None,
        certificate: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        Behaviour(**settings)  # refuse bad settings before there is a process to clean up
        self.bucket = bucket
        self._lock = threading.Lock()
        self._channel, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(port), os.fspath(certificate or "")]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "torchbucket.testing._process", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | _KEEP_FREED_MEMORY,
                start_new_session=True,  # Ctrl-C must not take the store from a job that is saving
            )
        try:
            self.set_credentials(self.access_key_id, self.secret_access_key)
            self.set_credentials("loopback", self.secret_access_key)  # Azure's account
            self.put(objects or {})
            self.configure(**settings)
            # Last, so that a client which is already trying this port meets a whole store.
            self.port: int = self._ask("listen")
        except (EOFError, ConnectionError):
            self.close()
            raise OSError("the loopback server did not start; its error is above") from None
        except BaseException:
            self.close()
            raise
        self.endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        key = base64.b64encode(self.secret_access_key.encode()).decode()
        self.azure_connection_string = (
            f"AccountName=loopback;AccountKey={key};BlobEndpoint={self.endpoint}/loopback"
        )

    def configure(self, **settings: Any) -> None:
        """Change how the server behaves from now on. Settings that are not named stay as they are.

        A quirk makes the server imitate a habit of some real stores:

        | Quirk | Effect | Seen in |
        |---|---|---|
        | "v1_listing_only" | A version 2 listing gets a version 1 reply. | BOS's S3 endpoint |
        | "v2_without_token" | A version 2 listing has no token for its next page. | BOS, OBS |
        | "encoded_marker_sticks" | A listing with escaped keys ignores its marker. | OBS |
        | "encoded_token" | A listing with escaped keys escapes its token too. | OSS |
        | "lists_from_start" | A listing ignores `start-after`. | |
        | "lists_by_folders" | A listing is in the order of folders, not of keys. | File servers |
        | "unlisted_etags" | A listing has no ETags. | AIStore, s3s-fs |
        | "no_etags" | Neither listings nor reads have ETags. | MinIO over existing files |
        | "upper_case_etag" | The ETags of uploads are in upper case. | OSS |
        | "buckets_by_marker" | Pages of buckets have a marker, not a token. | OSS, COS |
        | "virtual_host_only" | A bucket's name in the path is refused. | OBS, OSS, COS, TOS |
        | "md5_only" | S3's checksums are ignored, and `aws-chunked` is refused. | OBS, OSS, COS |
        | "ignore_range_past_end" | A range that passes the end gets the whole object. | OSS |
        | "ignore_if_match" | `If-Match` is ignored. | Older BOS |
        | "equal_parts" | All parts but the last must be of one size. | R2 |
        | "no_batch_delete" | Deleting many keys in one request is refused. | Google |
        | "no_part_copy" | Copying a part is refused. | Google |
        | "padded_replies" | Spaces precede the reply to a copy or a completed upload. | AWS, COS |
        | "bare_503" | A throttled reply has no error code. | OBS |
        | "empty_quiet_delete" | The reply to deleting many keys has no body. | OSS |
        | "unpacks_gzip" | A gzip object comes unpacked unless gzip is accepted. | Google, R2 |
        | "packs_replies" | ETags are weak, and objects are packed if gzip is accepted. | Proxies |

        Keyword Args:
            latency_s (float): The seconds before the first byte of each reply. At first it is 0.
            bytes_per_s (float | None): The rate of each connection, in both directions. None, the
                default, means no limit.
            max_concurrent (int | None): Requests beyond this many at once are throttled. None, the
                default, means no limit.
            idle_timeout_s (float | None): The seconds after which an idle connection is closed.
                None, the default, keeps it open.
            clock_offset_s (float): The seconds by which the server's clock is ahead. At first it
                is 0.
            page_size (int): The most entries in a page of a listing. At first it is 1,000.
            region (str | None): S3 requests that are signed for another region are redirected.
                None, the default, accepts any region.
            public (bool): Whether objects may be read and listed without keys. At first it is
                False.
            quirks (Collection[str]): The quirks to have, from the table. At first there are none.
            log (bool): Whether to keep the requests for `take_log`. At first it is True.

        Raises:
            TypeError: A setting is unknown.
            ValueError: A quirk is unknown.
        """
        self._ask("configure", settings)

    def inject(self, *faults: Fault) -> None:
        """Replace the faults that are in force. With none, the server is healthy again.

        Args:
            *faults: What is to go wrong. A request suffers only the first fault that hits it.
        """
        self._ask("set_faults", faults)

    def set_credentials(
        self,
        access_key_id: str,
        secret_access_key: str,
        session_token: str | None = None,
        *,
        expired: bool = False,
    ) -> None:
        """Add an access key that the server knows, or replace the one with this id.

        Args:
            access_key_id: The id of the key.
            secret_access_key: The secret of the key.
            session_token: The token that requests with this key must carry. None means no token.
            expired: Whether the server refuses the key as expired.
        """
        self._ask("set_account", access_key_id, secret_access_key, session_token, expired)

    def put(
        self,
        objects: Mapping[str, bytes],
        *,
        bucket: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Store objects without a request, and create the bucket if it does not exist.

        Args:
            objects: The contents, by key.
            bucket: The bucket's name. None means the server's own `bucket`.
            headers: The headers to keep with each object, by their names in lower case, such as
                "content-type", or "meta-NAME" for user metadata. None means no headers.
        """
        self._ask("put", bucket or self.bucket, dict(objects), dict(headers or {}))

    def headers(self, key: str, *, bucket: str | None = None) -> dict[str, str]:
        """Look at the headers that are kept with an object, without a request.

        Args:
            key: The object's key.
            bucket: The bucket's name. None means the server's own `bucket`.

        Returns:
            The headers by name, such as "content-type", or "meta-NAME" for user metadata.

        Raises:
            KeyError: There is no such object or bucket.
        """
        return dict(self._ask("headers", bucket or self.bucket, key))

    def get(self, key: str, *, bucket: str | None = None) -> bytes:
        """Read an object without a request.

        Args:
            key: The object's key.
            bucket: The bucket's name. None means the server's own `bucket`.

        Returns:
            The object's content.

        Raises:
            KeyError: There is no such object or bucket.
        """
        return bytes(self._ask("get", bucket or self.bucket, key))

    def delete(self, key: str, *, bucket: str | None = None) -> None:
        """Remove an object without a request. Nothing happens if there is no such object.

        Args:
            key: The object's key.
            bucket: The bucket's name. None means the server's own `bucket`.

        Raises:
            KeyError: There is no such bucket.
        """
        self._ask("delete", bucket or self.bucket, key)

    def keys(self, *, bucket: str | None = None) -> list[str]:
        """List a bucket without a request.

        Args:
            bucket: The bucket's name. None means the server's own `bucket`.

        Returns:
            The keys of all its objects, sorted.

        Raises:
            KeyError: There is no such bucket.
        """
        return list(self._ask("keys", bucket or self.bucket))

    def uploads(self, *, bucket: str | None = None) -> list[str]:
        """List the multipart uploads that were neither completed nor aborted, without a request.

        Args:
            bucket: The bucket's name. None means the server's own `bucket`.

        Returns:
            The key of each such upload, sorted. Azure's uncommitted blocks are not among them.

        Raises:
            KeyError: There is no such bucket.
        """
        return list(self._ask("uploads", bucket or self.bucket))

    def take_log(self) -> list[LoggedRequest]:
        """Take the server's log of requests, and leave it empty.

        Returns:
            The requests that have arrived since the last call, in order.
        """
        return list(self._ask("take_log"))

    def cpu_time_s(self) -> float:
        """Tell how hard the server has worked, to check that it does not limit a benchmark.

        Returns:
            The processor time that its process has used so far, in seconds.
        """
        return float(self._ask("cpu_time_s"))

    def close(self) -> None:
        """Stop the server's process. All its objects are lost."""
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _ask(self, name: str, *arguments: object) -> Any:
        with self._lock:
            self._channel.send((name, arguments))
            result, error = self._channel.recv()
        if error:
            raise error
        return result
