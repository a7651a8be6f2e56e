"""Install conda-forge's MinIO server into .tools/, for the tests. Needs no conda."""

import asyncio
import os
from pathlib import Path

import rattler

PREFIX = Path(__file__).resolve().parent.parent / ".tools" / "minio"


async def install():
    records = await rattler.solve(["conda-forge"], ["minio-server"])
    await rattler.install(records, target_prefix=PREFIX, show_progress=False)


if __name__ == "__main__" and not (PREFIX / "bin" / "minio").exists():
    print("Installing MinIO from conda-forge", flush=True)
    asyncio.run(install())
    os._exit(0)  # rattler's threads sometimes crash an interpreter that is shutting down
