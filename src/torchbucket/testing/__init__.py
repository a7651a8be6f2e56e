"""An object store on the loopback address, with latency and faults, to test without an account."""

from torchbucket.testing._behaviour import Fault
from torchbucket.testing._messages import LoggedRequest
from torchbucket.testing._server import Server

__all__ = ["Fault", "LoggedRequest", "Server"]
