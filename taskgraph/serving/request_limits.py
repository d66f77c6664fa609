"""The default limits on the size of a request."""

MAX_RECORDS = 10_000
MAX_MEGABYTES = 16.0
