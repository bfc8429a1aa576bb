"""pyqs-execute"""

import argparse
import functools
import os

from pyqs.cli.common import log, log_to_file, make_parser, run_command, split_at_dashes
from pyqs.cli.detach import detach
from pyqs.errors import UsageError
from pyqs.execute.file import read
from pyqs.execute.logs import Logs
from pyqs.execute.options import ServerSpec, check_server_option_names, node_of, port_number, server_of
from pyqs.execute.plan import Entry, Plan, listed
from pyqs.execute.run import OutsideServer, Run
from pyqs.launch.description import Node

LOG_FOLDER = "pyqs_execute_log"


def main() -> int:
    return run_command("pyqs-execute", _run)


def start(server: ServerSpec | OutsideServer, nodes: dict[str, Node], folder: str, *, detached: bool) -> int:
    let_go = detach(None) if detached else None
    logs = Logs(folder)
    log_to_file(logs.folder / "execute.log")

    def leave_terminal() -> None:
        assert let_go
        log.warning("going on as process %d, with its output in %s", os.getpid(), logs.folder)
        let_go()

    return Run(server, nodes, logs, leave_terminal if detached else None).run()


@functools.cache
def server_parser() -> argparse.ArgumentParser:
    from pyqs.cli import server

    return server.server_parser()


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("pyqs-execute", "Start the server and the nodes of an execute file.", add_help=False)
    parser.usage = "%(prog)s FILE [options] [-- ARGS]"
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="the execute file; ARGS are the definition's own options")
    add("-h", "--help", action="store_true", help="show this help, the file's usage and the definition's options")
    add("-i", "--information", action="store_true", help="list the file's servers and nodes, and start nothing")
    add("-p", "--port", help="the server's port; 0 picks a free one")
    add("-s", "--server", metavar="NAME", help="start this server (the file's default, or its first)")
    nodes = parser.add_mutually_exclusive_group().add_argument
    nodes("-n", "--node", action="extend", type=listed, metavar="A,B", help="start these (the default, or all)")
    nodes("--no-node", action="store_true", help="start the server alone")
    add("--no-server", action="store_true", help="start nodes alone, for a server that runs already")
    add("--detach", action="store_true", help="go on in the background; pyqs-manage finds and stops the run")
    add("--resume", action="store_true", help="take finished tasks from the journal of an earlier run")
    add("--force", action="store_true", help="resume although the code has changed")
    return parser


def _run(argv: list[str]) -> int:
    own, theirs = split_at_dashes(argv)
    parser = _parser()
    given = parser.parse_args(own)
    if given.help:
        parser.print_help()
        return _show_usage(read(given.file), given.server) if given.file else 0
    if not given.file:
        parser.error("name an execute file")
    plan = read(given.file)
    for entry in plan.servers.by_name.values():
        check_server_option_names(entry, server_parser)
    server = plan.server(given.server)
    nodes = [] if given.no_node else plan.chosen_nodes(given.node)
    spec = _server_spec(plan, server, given, theirs)
    if given.information:
        _show_entries(plan, [*nodes, *([server] if server and not given.no_server else [])], spec)
        return 0
    if given.no_server:
        if not nodes:
            raise UsageError("with --no-server and no node, there is nothing to start")
        if theirs or given.resume:
            raise UsageError("--resume and what follows -- are for a server, and --no-server starts none")
    elif not server:
        raise UsageError(f"{given.file} has no server to start; add server(NAME, load=FILE), or give --no-server")
    elif not spec.files and not spec.options.get("serve"):
        raise UsageError(f"server {server.name!r} has no definition; give it load=FILE, or serve=True")
    return start(
        OutsideServer(spec.address(), spec.options.get("key")) if given.no_server else spec,
        {entry.name: node_of(entry, plan.folder) for entry in nodes},
        plan.defaults.get("log") or LOG_FOLDER,
        detached=given.detach,
    )


def _server_spec(plan: Plan, server: Entry | None, given: argparse.Namespace, args: list[str]) -> ServerSpec:
    spec = server_of(server or Entry("", {}), plan.folder, server_parser)
    if given.port is not None:
        spec.options.pop("unix", None)
    port = plan.port(server) if given.port is None else given.port
    if port is not None and "unix" not in spec.options:
        spec.options["port"] = port_number(port)
    spec.options |= {switch: True for switch in ("resume", "force") if getattr(given, switch)}
    spec.args += args
    return spec


def _show_usage(plan: Plan, name: str | None) -> int:
    from pyqs.definition.loading import load

    if plan.usage:
        print(f"\n{plan.usage}")
    if server := plan.server(name):
        check_server_option_names(server, server_parser)
        definition = load(server_of(server, plan.folder, server_parser).files)
        if definition.add_options:
            parser = definition.parser()
            parser.prog = "pyqs-execute FILE --"
            print(f"\nThe definition's own options:\n{parser.format_help()}", end="")
    return 0


def _show_entries(plan: Plan, chosen: list[Entry], spec: ServerSpec) -> None:
    for entries in plan.servers, plan.nodes:
        print(f"{entries.kind.title()}s:")
        width = max(map(len, entries.by_name), default=0)
        for entry in entries.by_name.values():
            if entry.members is not None:
                mark, place = "#", ", ".join(entry.members)
            else:
                mark = "-" if entry.template else "*" if any(entry is other for other in chosen) else " "
                ssh, slurm = entry.options.get("ssh"), entry.options.get("slurm") is not None
                place = ", ".join(filter(None, ["slurm" * slurm, ssh and f"ssh {ssh}"])) or "local"
            print(f"  {mark} {entry.name:{width}}  {place}")
    address = spec.address()
    print(f"Socket: {address.path}" if address.path else f"Port: {address.port}")
    print("\n* would start   - template   # set of nodes")
