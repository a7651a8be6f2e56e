import resource

import pytest

import torchbucket as tb
from support import config_for, read
from torchbucket.testing import Fault


def test_a_lack_of_descriptors_is_not_blamed_on_the_store(server):
    config = config_for(server, max_attempts=1)
    server.inject(Fault("reset", times=None))  # so that no connection stays open
    with pytest.raises(tb.UnavailableError, match="Check the endpoint"):
        read("s3://bucket/a", config)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(tb.UnavailableError) as caught:
            read("s3://bucket/a", config)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "Too many open files" in str(caught.value)
