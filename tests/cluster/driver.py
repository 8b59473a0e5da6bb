"""A Ray cluster of several nodes with logical GPUs, and ways to disturb it.

`Driver` lives in a process of its own, because `quiet_ray.prepare` must come before Ray is
imported. Tests reach it through `driven_cluster`.
"""

import json
import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from serve_app.cluster import private_ray, quiet_ray
from tests.support.forks import descendants
from tests.support.server import wait_until

APPLICATION = "logprobe"
_drivers = []


class Driver:
    def start(self, port, gpus_by_node, folder):
        # A folder of its own keeps a developer's `serve run` from finding and joining this cluster.
        os.environ.update(RAY_TMPDIR=folder)
        quiet_ray.prepare()
        private_ray.start_fewer_processes(has_runtime_envs=False)
        import ray
        from ray import serve
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        # Ray's default takes the better part of a minute to give a node up.
        quick = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
        quick["health_check_timeout_ms"] = 3000
        self._cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=quick)
        for gpus in gpus_by_node:
            self._cluster.add_node(num_cpus=0, num_gpus=gpus)
        ray.init(address=self._cluster.address)
        # All nodes have one address, so only one can have a proxy.
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": "127.0.0.1", "port": port},
            logging_config={"enable_access_log": False},
        )

    def deploy(self, settings, wait=True):
        """As `serve deploy` does."""
        from ray import serve
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        application = {"name": APPLICATION, "import_path": "serve_app:build", "args": settings}
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))

        def is_running():
            status = serve.status().applications[APPLICATION]
            assert status.status != "DEPLOY_FAILED", status.message
            return status.status == "RUNNING"

        wait_until(lambda: not wait or is_running(), 600, "the deployment")

    def replicas(self, deployment):
        """Serve's own view: each replica's state, process and node, by id."""
        return {
            replica["replica_id"]: replica for replica in self._deployment(deployment)["replicas"]
        }

    def target(self, deployment):
        return self._deployment(deployment)["target_num_replicas"]

    def message(self, deployment):
        return self._deployment(deployment)["message"]

    def resources(self, deployment):
        return self._deployment(deployment)["required_resources"]

    def kill_node(self, node_id):
        processes = self._processes(node_id)
        self._cluster.remove_node(self._node(node_id), allow_graceful=False)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def freeze_node(self, node_id):
        """As after a power cut: the node answers nothing, and closes no connection."""
        for process in self._processes(node_id):
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def slow_down(self, deployment, replicas, seconds=1):
        """Each step of these engines waits, so that work stays under way while a test acts."""

        def slow_down(engine):
            step, engine.released = engine._core.step, threading.Event()
            engine._core.step = lambda flush: (engine.released.wait(seconds), step(flush))[1]

        self._in_engines(deployment, replicas, slow_down)

    def speed_up(self, deployment, replicas):
        def speed_up(engine):
            del engine._core.step
            engine.released.set()

        self._in_engines(deployment, replicas, speed_up)

    def _in_engines(self, deployment, replicas, action):
        import ray

        def act(_):
            [thread] = [thread for thread in threading.enumerate() if thread.name == "engine"]
            action(thread._target.__self__)

        for replica in replicas:
            actor = ray.get_actor(f"SERVE_REPLICA::{APPLICATION}#{deployment}#{replica}", "serve")
            ray.get(actor.__ray_call__.remote(act))

    def _node(self, node_id):
        return next(node for node in self._cluster.worker_nodes if node.node_id == node_id)

    def _processes(self, node_id):
        raylet = psutil.Process(self._node(node_id).all_processes["raylet"][0].process.pid)
        return [raylet, *descendants(raylet.pid)]

    def _deployment(self, name):
        from ray.serve.context import _get_global_client

        def listed():  # none is while an update is being built
            details = _get_global_client().get_serve_details()
            return details["applications"][APPLICATION]["deployments"].get(name)

        deployment = wait_until(listed, 120, f"{name} to be listed")
        # Unpickling Serve's enums would import Ray into the tests' own process.
        return json.loads(json.dumps(deployment, default=str))


def _call(name, *arguments):
    if not _drivers:
        _drivers.append(Driver())
    return getattr(_drivers[0], name)(*arguments)


class _Remote:
    def __init__(self, pool):
        self._pool = pool

    def __getattr__(self, name):
        return lambda *arguments: self._pool.submit(_call, name, *arguments).result(600)


@contextmanager
def driven_cluster(port, gpus_by_node):
    context = multiprocessing.get_context("spawn")
    # Not under pytest's folder: Ray's socket paths must be short.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        ProcessPoolExecutor(1, context) as pool,
    ):
        process = psutil.Process(pool.submit(os.getpid).result())
        try:
            driver = _Remote(pool)
            driver.start(port, gpus_by_node, folder)
            yield driver
        finally:
            for member in [process, *descendants(process.pid)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
