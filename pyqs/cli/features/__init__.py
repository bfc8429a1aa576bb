"""The optional parts of `pyqs-server`.

Each module has `add_arguments(parser)` and `attach(runner, options)`. `attach` runs in the main thread, with
the hub's loop running, before the definition's `main`. Beside the flags, `options` has `definition` and
`definition_arguments`. Heavy imports belong inside `attach`.
"""

from pyqs.cli.features import files, gateways, journal, monitor, trial

FEATURES = (journal, files, gateways, trial, monitor)
