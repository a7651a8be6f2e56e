"""A loopback BOS and S3 server with latency and faults, for our tests and yours."""

from torchbucket.testing._behaviour import Fault
from torchbucket.testing._messages import LoggedRequest
from torchbucket.testing._server import Server

__all__ = ["Fault", "LoggedRequest", "Server"]
