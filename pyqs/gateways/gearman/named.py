"""`NamedTask`: the server as a client of its own Gearman gateway."""

from collections.abc import Callable

from pyqs.errors import Error, Refused, RemoteError
from pyqs.gateways.gearman.broker import GearmanBroker
from pyqs.gateways.gearman.codec import Type
from pyqs.gateways.gearman.functions import FunctionJob

Conclude = Callable[[bytes | None, Error | None], object]
_LONGEST_DETAIL = 2000


def submit(broker: GearmanBroker, label: bytes, data: bytes, priority: float, conclude: Conclude) -> None:
    function = broker.open_queue(label)
    if broker.submit(function, b"", data, -priority, _Caller(conclude)):
        broker.offer(function)
    else:
        conclude(None, Refused(f"{function.title} is full; raise its limit with the `maxqueue` command"))


class _Caller:
    def __init__(self, conclude: Conclude) -> None:
        self._conclude = conclude
        self._output: list[bytes] = []

    def report(self, job: FunctionJob, type: int, data: bytes) -> None:
        if type in (Type.WORK_STATUS, Type.WORK_WARNING):
            return
        self._output.append(data)
        if type == Type.WORK_COMPLETE:
            self._conclude(b"".join(self._output), None)
        elif type != Type.WORK_DATA:
            detail = b"".join(self._output)[-_LONGEST_DETAIL:].decode(errors="replace").strip()
            message = f"job {job.id} of {job.queue.title} failed"
            self._conclude(None, RemoteError(f"{message}: {detail}" if detail else message))
