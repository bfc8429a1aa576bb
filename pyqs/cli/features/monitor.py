"""Progress, status and the dashboard."""

import argparse

from pyqs.definition.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def attach(runner: Runner, options: argparse.Namespace) -> None:
    pass
