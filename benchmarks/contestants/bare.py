"""The ceiling: 256 signed GETs in flight, with nothing checked, retried or handed to anyone."""

import ctypes
import os
import random
import select
import time

import pycurl

from torchbucket.storage.backends._signing import v4_signer

M_TRIM_THRESHOLD = -1


def loop(count, size):
    # Or glibc hands its heap back after every burst, and page faults cost this loop a third.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    keys = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    headers = {
        "host": endpoint.partition("//")[2],
        "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
        "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
    }
    lines = [f"{name}: {value}" for name, value in headers.items()]
    sign = v4_signer(headers, *keys, "us-east-1")
    paths = [f"/bucket/data/{number:06}.bin" for number in random.sample(range(count), count)]
    poller, multi = select.poll(), pycurl.CurlMulti()
    events = {pycurl.POLL_IN: select.POLLIN, pycurl.POLL_OUT: select.POLLOUT}

    def watch(what, descriptor, multi, data):
        poller.register(descriptor, events.get(what, select.POLLIN | select.POLLOUT))
        if what == pycurl.POLL_REMOVE:
            poller.unregister(descriptor)

    multi.setopt(pycurl.M_SOCKETFUNCTION, watch)
    multi.setopt(pycurl.M_MAXCONNECTS, 256)
    idle = [pycurl.Curl() for _ in range(256)]
    for curl in idle:
        curl.chunks = []
        curl.setopt(pycurl.WRITEFUNCTION, curl.chunks.append)
        curl.setopt(pycurl.BUFFERSIZE, 256 << 10)
        curl.setopt(pycurl.NOSIGNAL, 1)
        if ca_file := os.environ.get("AWS_CA_BUNDLE"):
            curl.setopt(pycurl.CAINFO, ca_file)

    done, start = 0, time.perf_counter()
    while done < count:
        while idle and paths:
            curl, path = idle.pop(), paths.pop()
            signature = sign("GET", path, "")
            curl.setopt(pycurl.URL, endpoint + path)
            curl.setopt(pycurl.HTTPHEADER, [*lines, f"authorization: {signature}"])
            multi.add_handle(curl)
        multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        for descriptor, _ in poller.poll(10):
            multi.socket_action(descriptor, 0)
        _, finished, failed = multi.info_read()
        assert not failed, failed
        for curl in finished:
            multi.remove_handle(curl)
            assert len(b"".join(curl.chunks)) == size
            curl.chunks.clear()
        idle += finished
        done += len(finished)
    seconds = time.perf_counter() - start
    return {"per_s": count / seconds, "seconds": seconds}
