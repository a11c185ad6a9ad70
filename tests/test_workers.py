"""The same result from one process, from several, and from a dask cluster that loses a worker."""

import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from distributed import LocalCluster
from helpers import fit, in_memory

from sbi_vm import calibrate, generate, train_ensemble, workers
from sbi_vm.priors import BasisPrior


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("input"), events=8000, mc_factor=5, progress=False)


@pytest.fixture(scope="module")
def alone(analysis):
    return pd.concat(bin_.draws for bin_ in fit(analysis).bins)


def test_processes(analysis, alone):
    with workers(jobs=2):
        assert pd.concat(bin_.draws for bin_ in fit(analysis).bins).equals(alone)


def test_bootstrap_ensembles_and_sbc(analysis):
    def simulator(theta):
        return theta.numpy() + np.random.normal(size=theta.shape)

    def everything():
        replicated = fit(in_memory(analysis) | {"bootstrap": 20}, method="ml").bins[0].posterior
        ensemble = train_ensemble(BasisPrior(2), simulator, 2500, samples=1, max_num_epochs=1)
        first, second = (next(p.posterior_estimator.parameters()) for p in ensemble.posteriors)
        assert not first.equal(second)
        checked = calibrate(ensemble.posteriors[0], simulator, num_truths=60, progress=False)
        return replicated.theta, second, checked.draws

    in_one_process = everything()
    with workers(jobs=2):
        assert all(map(torch.equal, everything(), in_one_process))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_cluster_that_loses_a_worker(analysis, alone):
    options = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None}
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
