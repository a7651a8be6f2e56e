"""Where a redirect may lead, and whether the keys go along. Nothing here connects.

A request is signed again only for the store's own hosts. Anywhere else only a read goes, without
keys, and only for the same object: a gateway's login page must not pass for the content.
"""

from __future__ import annotations

from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from torchbucket.storage.backends._dialect import Call
from torchbucket.storage.backends._endpoint import Endpoint, region_of_sibling, split_endpoint


class Redirect(NamedTuple):
    endpoint: Endpoint
    url: str = ""  # if set, ask for exactly this, and without keys


def plan_redirect(
    scheme: str, bucket: str, own: Endpoint, call: Call, asked: str, location: str
) -> Redirect:
    """`asked` is the URL that was answered with `location`. Raises ValueError with the reason."""
    if not (location.isascii() and location.isprintable()) or " " in location:
        raise ValueError("the store redirects to something that is no address")
    try:
        parts = urlsplit(url := urljoin(asked, location))
        protocol, name, port = split_endpoint(f"{parts.scheme}://{parts.netloc}")
    except ValueError:
        raise ValueError("the store redirects to something that is no address") from None
    moved = own._replace(origin=f"{protocol}://{name}{port}", host=name + port)
    refusal = f"the store redirects to {moved.origin}"
    if protocol == "http" and asked.startswith("https:"):
        raise ValueError(f"{refusal}, which has no TLS")

    path = unquote(parts.path) or "/"
    roots = [root for root in ("/", f"/{bucket}/") if path == root + call.key]
    if not call.key and path == f"/{bucket}":
        roots = [f"/{bucket}/"]
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    region = region_of_sibling(scheme, bucket, own, moved.host)
    if roots and query.items() <= call.query.items() and region is not None:
        return Redirect(moved._replace(root=roots[0], region=region or own.region))
    if call.method not in ("GET", "HEAD"):
        raise ValueError(f"{refusal}, where neither keys nor data are sent")
    if not (path.endswith(f"/{call.key}") if call.key else call.query.items() <= query.items()):
        raise ValueError(f"{refusal}, but not to the same object")
    return Redirect(moved, url)
