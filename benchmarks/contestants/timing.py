"""The stopwatch that all contestants share."""

import time

OBJECT_SIZE = 110_000
LONGEST_RUN_S = 8  # the slowest would need six minutes for an epoch


def read_all(file):
    return len(file.read())


def time_epoch(loader, size=OBJECT_SIZE):
    """Objects a second from starting the loader. Each sample is the count of its bytes read."""
    count, start = 0, time.perf_counter()
    for number, batch in enumerate(loader, start=1):
        seconds = time.perf_counter() - start
        assert batch.tolist() == [size] * len(batch)
        count += len(batch)
        if seconds > LONGEST_RUN_S and number % 2 == 0:  # once both workers have delivered
            break
    return {"per_s": count / seconds, "seconds": seconds}


def time_listing(make_dataset):
    start = time.perf_counter()
    assert len(make_dataset()) == 300_000
    return {"seconds": time.perf_counter() - start}
