"""The cores and GPUs that a node may use, and keeping a task within its share of them."""

import contextlib
import math
import os
from pathlib import Path

_THREAD_VARIABLES = {
    "OMP_NUM_THREADS": "openmp",
    "OPENBLAS_NUM_THREADS": "openblas",
    "MKL_NUM_THREADS": "mkl",
    "BLIS_NUM_THREADS": "blis",
    "VECLIB_MAXIMUM_THREADS": "accelerate",
    "NUMEXPR_NUM_THREADS": "numexpr",
}
_DEVICES = "CUDA_VISIBLE_DEVICES"


def usable_cores(root: Path = Path("/")) -> int:
    """The least of what affinity, Slurm and the cgroups under `root` allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    if slurm and slurm.isdigit():
        limits = [int(slurm)]  # where Slurm pins jobs, affinity says the same
    return max(1, min(limits + _cgroup_quotas(root)))


def _cgroup_quotas(root: Path) -> list[int]:
    quotas = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for level in [Path(group), *Path(group).parents]:
                folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def gpu_ids(wanted: int | list[str] | None) -> list[str]:
    if isinstance(wanted, list):
        return wanted
    visible = os.environ.get(_DEVICES)
    ids = [part.strip() for part in (visible or "").split(",") if part.strip() not in ("", "-1", "NoDevFiles")]
    if wanted is None:
        return ids
    return [str(index) for index in range(wanted)] if visible is None else ids[:wanted]


class Width:
    """Sets a worker's thread counts and visible GPUs to what its task was given."""

    def __init__(self) -> None:
        # The libraries fall back on OMP_NUM_THREADS, so a user who has set that has set them all.
        unset = [name for name in _THREAD_VARIABLES if name not in os.environ]
        self._ours = unset if "OMP_NUM_THREADS" in unset else []
        self._all_devices = os.environ.get(_DEVICES)
        self._current: tuple[int, list[str] | None] = (1, None)
        os.environ.update(dict.fromkeys(self._ours, "1"))

    def change(self, cpus: int, gpus: list[str] | None) -> bool:
        """False if this process has started CUDA on other devices, and only a new one will do."""
        if gpus != self._current[1] and _cuda_is_loaded():
            return False
        devices = self._all_devices if gpus is None else ",".join(gpus)
        os.environ.pop(_DEVICES, None)
        if devices is not None:
            os.environ[_DEVICES] = devices
        if cpus != self._current[0] and self._ours:
            from threadpoolctl import ThreadpoolController

            os.environ.update(dict.fromkeys(self._ours, str(cpus)))  # for libraries that are not loaded yet
            libraries = [_THREAD_VARIABLES[name] for name in self._ours]
            ThreadpoolController().select(internal_api=libraries).limit(limits=cpus)
        self._current = (cpus, gpus)
        return True


def _cuda_is_loaded() -> bool:
    with contextlib.suppress(OSError):
        return "/dev/nvidia" in Path("/proc/self/maps").read_text()
    return False


class LoadWatch:
    """Tells other people's load on the machine from our own."""

    PERIOD = 5.0  # how often the kernel updates its one-minute average

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._own = 0.0

    def is_busy(self, load: float, busy_workers: int) -> bool:
        self._own += (busy_workers - self._own) * (1 - math.exp(-self.PERIOD / 60))
        return load - self._own >= self._limit
