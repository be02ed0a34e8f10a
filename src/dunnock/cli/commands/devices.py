"""`dunnock devices`."""

from __future__ import annotations

from dunnock.backends.registry import describe_devices
from dunnock.cli.options import JsonOption
from dunnock.cli.printing import errors_reported, print_json, print_line, print_table


def devices(as_json: JsonOption = False) -> None:
    """List the back ends, and the device that each would run on."""
    with errors_reported(as_json):
        found = describe_devices()
    if as_json:
        print_json({"devices": found})
        return
    for device in found:
        print_line(f"{device['backend']}: {device['name']}")
        details = {key: value for key, value in device.items() if key not in ("backend", "name")}
        if details:
            print_table(None, [(f"  {key.replace('_', ' ')}", value) for key, value in details.items()])
