"""Keeps the default run short: of a test marked `sampled`, only some cases run without `-m exhaustive`."""

import signal
from collections import defaultdict

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases_of = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases_of[item.function].append(item)
    for cases in cases_of.values():
        kept = sample(cases, *cases[0].get_closest_marker("sampled").args)
        for case in cases:
            if case not in kept:
                case.add_marker(pytest.mark.exhaustive)


def sample(cases, *choice):
    """The cases with the given ids, or the given number of them, evenly spaced."""
    if isinstance(count := choice[0], int):
        return [cases[index * len(cases) // count] for index in range(count)]
    return [case for case in cases if case.callspec.id in choice]


@pytest.fixture
def ctrl_c():
    """Has SIGINT raise KeyboardInterrupt, as it does not in a shell's background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
