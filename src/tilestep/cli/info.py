"""`tilestep info`."""

from tilestep._runtime.tuned import active_table
from tilestep.cli.console import out
from tilestep.cli.options import Backend, Device
from tilestep.harness.explain.sglang.installation import describe_sglang
from tilestep.harness.measure.machine import Machine
from tilestep.integrations.vllm.report import describe_installation


def info(device: Device = None, backend: Backend = None) -> None:
    """Say which device and back end are in use, and whether each part of the plugin fits each installed engine."""
    machine = Machine.find(device, backend)
    for name, value in {**machine.describe(), "why": machine.reason}.items():
        out.print(f"{name + ':':10}{value}")
    table = active_table()
    if target := machine.target:
        tuned = sum(key.card == target.name for key in table.entries)
        out.print(f"{'tiles:':10}" + (f"{tuned} for this card from {table.source}" if table.entries else "built in"))
    elif table.entries:
        out.print(f'{"tiles:":10}{table.source} is not used, since the "{machine.backend}" back end has none')
    for name, value in (*describe_installation().items(), *describe_sglang().items()):
        out.print(f"{name + ':':10}{value}")
