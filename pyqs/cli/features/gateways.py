"""The beanstalk and Gearman gateways."""

import argparse
import os
import pwd
import re
import signal
from pathlib import Path

from pyqs.definition.runner import Runner
from pyqs.errors import UsageError
from pyqs.wire.address import LOOPBACK, Address

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})")
_LARGEST_JOB = 512 << 20  # SQLite takes no row of a gigabyte


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("jobs from other languages").add_argument
    for flag, clients in ("--beanstalk", "beanstalkd's"), ("--gearman", "Gearman's"):
        add(flag, metavar="[HOST:]PORT", help=f"serve {clients} clients here ({LOOPBACK}), or at unix:PATH")
    add("--max-job-size", type=int, metavar="BYTES", help="(65535 for beanstalk, 64 MiB for Gearman)")
    add(
        "--job-retries",
        type=int,
        default=0,
        metavar="N",
        help="give up a Gearman job when it has lost N workers (0: never)",
    )
    add("--user", metavar="NAME", help="run as this user, if started by root")


def attach(runner: Runner, options: argparse.Namespace) -> None:
    beanstalk, gearman = _address("--beanstalk", options.beanstalk), _address("--gearman", options.gearman)
    if not (beanstalk or gearman):
        return
    if getattr(options, "test", None) is not None:  # a test run opens no port
        runner.server.add_handler = lambda name, function: None
        return
    from pyqs.gateways.service import Service, Settings

    size, sync_interval = options.max_job_size, (options.fsync or 0) / 1000
    if size is not None and not 0 <= size <= _LARGEST_JOB:
        raise UsageError(f"--max-job-size must be from 0 to {_LARGEST_JOB} bytes, not {size}")
    if options.job_retries < 0:
        raise UsageError(f"--job-retries must be 1 or more, or 0 for no limit, not {options.job_retries}")
    folder = Path(options.journal).absolute() if options.journal else None
    settings = Settings(beanstalk, gearman, size, options.job_retries, not options.no_journal, folder, sync_interval)
    service = Service(runner, settings)
    signal.signal(signal.SIGUSR1, lambda *_: service.drain())


def switch_user(name: str | None) -> None:
    """Become that user, with that user's home, and so with that user's key and journals."""
    if name is None:
        return
    try:
        user = pwd.getpwnam(name)
        if user.pw_uid == os.getuid():
            return
        os.initgroups(name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    except KeyError:
        raise UsageError(f"--user: there is no user named {name!r}") from None
    except PermissionError:
        raise UsageError(f"only root can run as {name}; leave out --user, or start as root") from None
    for variable in [variable for variable in os.environ if variable.startswith("XDG_")]:
        del os.environ[variable]
    os.environ.update(HOME=user.pw_dir, USER=name, LOGNAME=name)


def _address(flag: str, value: str | int | None) -> Address | None:
    if value is None:
        return None
    text = str(value).strip()
    if text.startswith("unix:") and text != "unix:":
        return Address(path=os.path.abspath(text.removeprefix("unix:")))
    if match := _ADDRESS.fullmatch(text):
        return Address(match["ipv6"] or match["host"] or LOOPBACK, int(match["port"]))
    raise UsageError(f"{flag} takes PORT, HOST:PORT or unix:PATH, not {text!r}")
