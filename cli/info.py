"""convserve info"""

import dataclasses
import json

from convserve.cli.common import Address, AsJson, Timeout, print_table
from convserve.client import connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.core.units import format_bytes


def info(address: Address = DEFAULT_ADDRESS, timeout: Timeout = 10, as_json: AsJson = False) -> None:
    """Show a server's engine, device, versions and limits."""
    with connect(address, timeout=timeout) as client:
        report = client.info()
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
        return
    rows = [
        ["engine", f"{report.engine}, because {report.engine_reason}"],
        ["device", f"{report.device}, with {format_bytes(report.device_memory_bytes)}"],
        ["versions", ", ".join(f"{name} {version}" for name, version in report.versions.items())],
        ["resident now", format_bytes(report.resident_bytes)],
        [
            "device numbers",
            ", ".join(f"{each}{'' if each in report.serving_devices else ' (no worker)'}" for each in report.devices),
        ],
        ["restarts", str(report.restarts)],
        ["you are", report.identity or "anonymous"],
    ]
    for name, limit in report.limits.items():
        rows.append([name, format_bytes(limit) if name.endswith(("_bytes", "_limit")) else f"{limit:g}"])
    print_table(["", ""], rows)
