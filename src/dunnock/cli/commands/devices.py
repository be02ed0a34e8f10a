"""`dunnock devices`."""

from __future__ import annotations

import platform
from typing import Annotated, Any

import typer

from dunnock.backends.registry import describe_devices
from dunnock.cli.options import JsonOption
from dunnock.cli.printing import errors_reported, plain, print_json, print_line, print_table


def devices(
    tests: Annotated[bool, typer.Option("--test", help="Run a short table of cases on each, against the CPU.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the back ends, and the device that each would run on."""
    with errors_reported(as_json):
        found: list[dict[str, Any]] = list(describe_devices())
    report: dict[str, Any] = {"devices": found} | ({"system": _system()} if tests else {})
    if tests and not as_json:
        print_line(report["system"])
    for device in found:
        if not as_json:
            _print_description(device)
        if tests and device["backend"] != "reference" and "reason" not in device:
            device["cases"] = _tried(device["backend"], is_quiet=as_json)
    if as_json:
        print_json(report)
    if any(case["fault"] for device in found for case in device.get("cases", ())):
        raise typer.Exit(1)


def _system() -> str:
    """With nothing that names the machine or its owner, since the report is for sending."""
    from importlib.metadata import version

    return (
        f"dunnock {version('dunnock')}, Python {platform.python_version()}, {platform.system()} on {platform.machine()}"
    )


def _print_description(device: dict[str, Any]) -> None:
    print_line(f"{device['backend']}: {device['name']}")
    if details := {key: value for key, value in device.items() if key not in ("backend", "name")}:
        print_table(None, [(f"  {key.replace('_', ' ')}", value) for key, value in details.items()])


def _tried(backend: str, *, is_quiet: bool) -> list[dict[str, Any]]:
    """Each line is printed at once, so that a driver which crashes leaves the name of the case before."""
    from dunnock.plugin.self_test import try_device

    outcomes = []
    for outcome in try_device(backend):
        outcomes.append(outcome._asdict())
        if not is_quiet:
            verdict = f"FAILS: {outcome.fault}" if outcome.fault else "agrees"
            print(f"  {outcome.case:<40}{outcome.seconds:5.1f} s  {plain(verdict)}", flush=True)
    if not is_quiet:
        print_line(f"  {sum(not each['fault'] for each in outcomes)} of {len(outcomes)} cases agree.")
    return outcomes
