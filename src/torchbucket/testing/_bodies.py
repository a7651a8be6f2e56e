"""Decoding and checking of uploaded bodies."""

from __future__ import annotations

import base64
import hashlib

from zlib_ng import zlib_ng

from torchbucket.testing._messages import Chunk, Refusal, Request


def checked_body(request: Request, *, md5_only: bool) -> tuple[list[Chunk], int]:
    """Return the content and its CRC32, after verifying the MD5 and CRC32 that came with it."""
    headers = request.headers
    chunks: list[Chunk] = [request.body]
    if headers.get("x-amz-content-sha256", "").startswith("STREAMING-"):
        if md5_only:
            raise Refusal(400, "XAmzContentSHA256Mismatch")
        chunks, trailers = _decode_aws_chunked(request.body)
        headers.update(trailers)

    crc = 0
    for chunk in chunks:
        crc = zlib_ng.crc32(chunk, crc)
    expected = {"x-bce-content-crc32": str(crc)}
    if not md5_only:
        expected["x-amz-checksum-crc32"] = base64.b64encode(crc.to_bytes(4, "big")).decode()
    if "content-md5" in headers:
        expected["content-md5"] = base64.b64encode(md5_of(chunks)).decode()
    for name, value in expected.items():
        if headers.get(name, value) != value:
            raise Refusal(400, "BadDigest", f"The {name} did not match what was received.")
    return chunks, crc


def md5_of(chunks: list[Chunk]) -> bytes:
    digest = hashlib.md5()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


def _decode_aws_chunked(body: Chunk) -> tuple[list[Chunk], dict[str, str]]:
    chunks: list[Chunk] = []
    at = 0
    while True:
        line, _ = bytes(body[at : at + 256]).split(b"\r\n", 1)
        size = int(line.partition(b";")[0], 16)
        at += len(line) + 2
        if not size:
            lines = (line.partition(":") for line in str(body[at:], "ascii").split("\r\n") if line)
            return chunks, {name.lower(): value.strip() for name, _, value in lines}
        chunks.append(memoryview(body)[at : at + size])
        at += size + 2
