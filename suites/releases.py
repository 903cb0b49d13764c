"""Ranges of torch releases, for `known_defect`."""

from fusecheck.common.releases import NEWEST, OLDEST, release_of


def releases(first=None, last=None):
    """`releases("2.10", "2.12")`, ends included. An open end is the oldest or newest supported."""
    major, low = release_of(first) if first else OLDEST
    last_major, high = release_of(last) if last else NEWEST
    if major != last_major or low > high:
        raise ValueError(f"cannot list the releases from {first} to {last}")
    return [f"{major}.{minor}" for minor in range(low, high + 1)]
