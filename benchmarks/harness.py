"""Runs contestants in turn, each in a fresh process, and prints medians and ratios."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchbucket.testing import Fault, Server

HERE = Path(__file__).parent
PEERS_PYTHON = HERE.parent / ".venv-peers" / "bin" / "python"
OTHER_VERSION = "BENCHMARK_BESIDE"  # the Python of an environment with another torchbucket
STANDARD_PROFILE = {"latency_s": 0.02, "bytes_per_s": 90e6, "log": False}


class ContestantError(Exception):
    """A contestant's process failed. The message has all that it printed."""


@dataclass
class Contestant:
    """`function` is "module.name" in contestants/; it is called with `arguments`."""

    title: str
    function: str
    server: Server
    arguments: dict = field(default_factory=dict)
    is_peer: bool = False
    faults: tuple[Fault, ...] = ()
    ca_file: str = ""
    under_run: bool = False
    python: str = sys.executable
    results: list = field(default_factory=list)

    def median(self, name):
        return statistics.median(result[name] for result in self.results)

    def run(self):
        self.server.inject(*self.faults)
        python = PEERS_PYTHON if self.is_peer else self.python
        command = [python, HERE / "contestants", self.function, json.dumps(self.arguments)]
        if self.under_run:
            command = [python, "-m", "torchbucket", "run", *command]
        cpu_before = self.server.cpu_time_s()
        with tempfile.TemporaryDirectory() as home:
            process = subprocess.run(
                command, env=self._environment(home), cwd=home, capture_output=True, text=True
            )
        if process.returncode:
            raise ContestantError(f"{self.title} failed:\n{process.stdout}{process.stderr}")
        result = json.loads(re.search(r"^RESULT (.*)", process.stdout, re.MULTILINE)[1])
        result["server_load"] = (self.server.cpu_time_s() - cpu_before) / result["seconds"]
        self.results.append(result)

    def _environment(self, home):
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "TMPDIR": home,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.server.endpoint,
            "BOS_ENDPOINT": self.server.endpoint,
            "STORAGE_EMULATOR_HOST": self.server.endpoint,
            "GS_ACCESS_KEY_ID": self.server.access_key_id,
            "GS_SECRET_ACCESS_KEY": self.server.secret_access_key,
            "AZURE_STORAGE_CONNECTION_STRING": self.server.azure_connection_string,
            "LITDATA_DISABLE_VERSION_CHECK": "1",
        }
        for vendor in ("AWS", "BCE"):
            variables[f"{vendor}_ACCESS_KEY_ID"] = self.server.access_key_id
            variables[f"{vendor}_SECRET_ACCESS_KEY"] = self.server.secret_access_key
        for vendor, key_id, secret in [
            ("OSS", "ACCESS_KEY_ID", "ACCESS_KEY_SECRET"),
            ("COS", "SECRET_ID", "SECRET_KEY"),
        ]:
            variables[f"{vendor}_ENDPOINT"] = self.server.endpoint
            variables[f"{vendor}_{key_id}"] = self.server.access_key_id
            variables[f"{vendor}_{secret}"] = self.server.secret_access_key
        if self.ca_file:
            variables |= dict.fromkeys(["AWS_CA_BUNDLE", "SSL_CERT_FILE"], self.ca_file)
        return variables


def compare(title, rows, rounds, columns):
    """Interleave the contestants and print a Markdown table.

    `rows` maps each contestant's title to (contestant, titles of those to compare it with), and
    `columns` maps result names to (heading, format). Ratios are of the first, to the best rival.
    """
    if other := os.environ.get(OTHER_VERSION):
        rows = _beside(other, rows)
    for number in range(rounds):
        # The second of two versions finds the disk's own cache warm, so they take turns.
        for contestant, _ in reversed(rows.values()) if other and number % 2 else rows.values():
            contestant.run()
            print(
                f"  {number + 1}/{rounds} {contestant.title}: {contestant.results[-1]}",
                file=sys.stderr,
            )

    first, (_, first_form) = next(iter(columns.items()))
    is_time = first in ("seconds", "lost_s")
    headings = [
        title,
        *(heading for heading, _ in columns.values()),
        "Range",
        "Speed-up",
        "Server load",
    ]
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for contestant, rivals in rows.values():
        values = [result[first] for result in contestant.results]
        ratios = []
        for rival in rivals:
            ratio = contestant.median(first) / rows[rival][0].median(first)
            ratios.append(f"{1 / ratio if is_time else ratio:.2f} × {rival}")
        cells = [
            contestant.title,
            *(form.format(contestant.median(name)) for name, (_, form) in columns.items()),
            f"{first_form.format(min(values))} to {first_form.format(max(values))}",
            "; ".join(ratios),
            f"{contestant.median('server_load'):.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _beside(python, rows):
    """In place of the peers, each of our contestants runs in both versions."""
    paired = {}
    # These two import private modules, which the other version may keep elsewhere.
    rows = {
        title: row
        for title, row in rows.items()
        if not row[0].is_peer and not row[0].function.startswith(("bare.", "manifests."))
    }
    for title, (ours, rivals) in rows.items():
        other = replace(ours, title=f"{title}, other version", python=python, results=[])
        paired[title] = ours, [other.title, *(r for r in rivals if r in rows)]
        paired[other.title] = other, []
    return paired


class Table(dict):
    """The rows for `compare`, on one server unless a row names another."""

    def __init__(self, server):
        self.server = server

    def add(self, title, function, *, against=(), server=None, faults=(), ca_file="", **arguments):
        under_run = arguments.pop("under_run", False)
        is_peer = arguments.pop("is_peer", function.startswith("peers.") and not under_run)
        contestant = Contestant(
            title, function, server or self.server, arguments, is_peer, faults, ca_file, under_run
        )
        self[title] = contestant, against
