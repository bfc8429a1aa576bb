"""pyqs and its peers behind one small interface, each with its defaults and two workers.

Each imports its library only when it starts, so that start-up can be timed.
"""

import os

WORKERS = 2


class Racer:
    """By default, as a `concurrent.futures.Executor` is used."""

    scale = 1.0  # a slow library gets fewer tasks, so that the race ends

    def submit(self, function, *args, **kwargs):
        return self.pool.submit(function, *args, **kwargs)

    def result(self, handle):
        return handle.result()

    def gather(self, handles):
        return [self.result(handle) for handle in handles]

    def map(self, function, items):
        return list(self.pool.map(function, items))

    def close(self):
        self.pool.shutdown()


class Pyqs(Racer):
    name = "pyqs"

    def __init__(self):
        import pyqs

        self.pool = pyqs.Cluster(WORKERS)


class Executor(Racer):
    name, scale = "ProcessPoolExecutor", 0.2

    def __init__(self):
        from concurrent.futures import ProcessPoolExecutor

        self.pool = ProcessPoolExecutor(WORKERS)


class Pool(Racer):
    name = "multiprocessing.Pool"

    def __init__(self):
        import multiprocessing

        self.pool = multiprocessing.Pool(WORKERS)

    def submit(self, function, *args, **kwargs):
        return self.pool.apply_async(function, args, kwargs)

    def result(self, handle):
        return handle.get()

    def close(self):
        self.pool.terminate()


class Dask(Racer):
    name, scale = "Dask", 0.02

    def __init__(self):
        from distributed import Client

        self.pool = Client(n_workers=WORKERS, threads_per_worker=1, dashboard_address=None)

    def submit(self, function, *args, **kwargs):
        return self.pool.submit(function, *args, pure=False, **kwargs)

    def gather(self, handles):
        return self.pool.gather(handles)

    def map(self, function, items):
        return self.gather(self.pool.map(function, list(items), pure=False))


class Ray(Racer):
    name, scale = "Ray", 0.1

    def __init__(self):
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=os.urandom(16).hex())  # or it writes one to ~
        import ray

        ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="error")
        self.ray, self.remotes = ray, {}

    def submit(self, function, *args, **kwargs):
        if function not in self.remotes:
            self.remotes[function] = self.ray.remote(function)
        return self.remotes[function].remote(*args, **kwargs)

    def result(self, handle):
        return self.ray.get(handle)

    gather = result

    def map(self, function, items):
        return self.gather([self.submit(function, item) for item in items])

    def close(self):
        self.ray.shutdown()


class Parsl(Racer):
    name, scale = "Parsl", 0.02

    def __init__(self):
        import tempfile

        import parsl

        self.folder = tempfile.TemporaryDirectory()
        executor = parsl.HighThroughputExecutor(max_workers_per_node=WORKERS, address="127.0.0.1")
        parsl.load(parsl.Config(executors=[executor], run_dir=self.folder.name, usage_tracking=0))
        self.parsl, self.apps = parsl, {}

    def submit(self, function, *args, **kwargs):
        if function not in self.apps:
            self.apps[function] = self.parsl.python_app(function)
        return self.apps[function](*args, **kwargs)

    def map(self, function, items):
        return self.gather([self.submit(function, item) for item in items])

    def close(self):
        self.parsl.dfk().cleanup()
        self.folder.cleanup()


RACERS = {racer.name: racer for racer in (Pyqs, Executor, Pool, Dask, Ray, Parsl)}
