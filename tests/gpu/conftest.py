"""Only the servers that the selected tests name are started, as many at once as there are cores.

`SERVER_DEADLINE_S` bounds each server's run, and `RESULTS` names the folder for their logs.
"""

import os
from pathlib import Path

import pytest

from .fleet import run_side_by_side
from .launches import LAUNCHES, prepare


@pytest.fixture(scope="session")
def servers(request, tmp_path_factory):
    named = {
        value
        for item in request.session.items
        if "servers" in item.fixturenames and not item.get_closest_marker("skip")
        for value in item.callspec.params.values()
    }
    scratch = tmp_path_factory.mktemp("servers")
    selected = {name: prepare(name, scratch) for name in LAUNCHES if name in named}
    stem = Path(os.environ.get("RESULTS", scratch), "servers")
    deadline_s = float(os.environ.get("SERVER_DEADLINE_S", 600))
    cores = len(os.sched_getaffinity(0))  # an idle scheduler spins
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        run_side_by_side(list(selected.values()), deadline_s, scratch, stem, cores)
    return selected
