"""Running requests: hundreds at a time in one thread, at a pace that the store can bear."""
