"""Install one of conda-forge's programs into .tools/: install_tool.py PACKAGE PROGRAM."""

import asyncio
import os
import sys
from pathlib import Path

import rattler

TOOLS = Path(__file__).resolve().parent.parent / ".tools"


async def install(package, prefix):
    records = await rattler.solve(["conda-forge"], [package])
    await rattler.install(records, target_prefix=prefix, show_progress=False)


package, program = sys.argv[1:]
if not (TOOLS / program / "bin" / program).exists():
    print(f"Installing {program} from conda-forge", flush=True)
    asyncio.run(install(package, TOOLS / program))
    os._exit(0)  # rattler's threads sometimes crash an interpreter that is shutting down
