"""The keys of the agency that a machine on Huawei Cloud has been given."""

from __future__ import annotations

import json
import os
from datetime import datetime
from typing import Any

from torchbucket._util.platform_job import is_platform_job
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage.backends._credentials import Places

_METADATA_HOST = "169.254.169.254"
_TIMEOUT_S = 1.0


def places_of_agency(config: StoreConfig, kept: dict[str, Any]) -> Places:
    """In a ModelArts job, the machine's keys would not be the user's."""
    is_off = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return {} if is_off or is_platform_job() else {"this machine's agency": _from_metadata}


def _from_metadata() -> Credentials | None:
    import http.client

    connection = http.client.HTTPConnection(_METADATA_HOST, timeout=_TIMEOUT_S)
    try:
        lifetime = {"X-securitykey-Token-Ttl-Seconds": "60"}
        connection.request("PUT", "/meta-data/latest/api/token", headers=lifetime)
        token = (reply := connection.getresponse()).read(4096).decode()
        # Older metadata services give no token.
        headers = {"X-securitykey-Token": token} if reply.status == 200 else {}
        connection.close()
        connection.request("GET", "/openstack/latest/securitykey", headers=headers)
        keys = json.loads(connection.getresponse().read(1 << 16))["credential"]
        expiry = datetime.fromisoformat(keys["expires_at"][:19] + "+00:00")
        return Credentials(keys["access"], keys["secret"], keys["securitytoken"], expiry)
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        return None  # it is no such machine, or has no agency
    finally:
        connection.close()
