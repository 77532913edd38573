"""A short set of checks and benchmarks for a machine with a GPU. It ends within 8 minutes."""

import os
import subprocess
import sys
import time

SECONDS = 460
CHECKS = (
    "tests/optimizers/test_formulas.py",
    "tests/optimizers/test_compensation.py",
    "tests/sweeps/test_sweep.py",
    "tests/engine/test_gpu_path.py",
)
# The most telling come first, in case the time runs out.
COMMANDS = (
    ("pytest", "-q", "-n", "8", *CHECKS),
    ("benchmarks", "large-steps", "large-sweeps", "map"),
)

# Several processes, and torch, share the card.
settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
deadline, failed = time.monotonic() + SECONDS, False
for command in COMMANDS:
    try:
        left = deadline - time.monotonic()
        done = subprocess.run([sys.executable, "-m", *command], env=settings, timeout=left)
    except subprocess.TimeoutExpired:
        sys.exit(f"The time ran out in: python -m {' '.join(command)}")
    failed |= bool(done.returncode)
sys.exit(failed)
