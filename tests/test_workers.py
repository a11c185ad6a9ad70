"""The same result from one process, from several, and from a dask cluster that loses a worker."""

import os
import signal
import threading
import time

import pandas as pd
import pytest
from distributed import LocalCluster
from helpers import fit

from sbi_vm import generate, workers


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("input"), events=8000, mc_factor=5, progress=False)


@pytest.fixture(scope="module")
def alone(analysis):
    return pd.concat(bin_.draws for bin_ in fit(analysis).bins)


def test_processes(analysis, alone):
    with workers(jobs=2):
        assert pd.concat(bin_.draws for bin_ in fit(analysis).bins).equals(alone)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_cluster_that_loses_a_worker(analysis, alone):
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster:
        killed = []

        def kill_a_busy_worker():
            deadline = time.monotonic() + 120
            while not killed and time.monotonic() < deadline:
                for nanny in list(cluster.workers.values()):
                    state = cluster.scheduler.workers.get(nanny.worker_address)
                    if state and state.processing and not killed:
                        os.kill(nanny.pid, signal.SIGKILL)
                        killed.append(nanny.pid)
                time.sleep(0.01)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        with workers(scheduler=cluster.scheduler_address):
            result = fit(analysis)
        killer.join()
    assert killed
    assert pd.concat(bin_.draws for bin_ in result.bins).equals(alone)
