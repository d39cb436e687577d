import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def users_environment():
    """Without the interpreter, unless it is asked for."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {"OMP_NUM_THREADS": "1"}


def run_python(*arguments, **variables):
    """In a new process, from the checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *map(str, arguments)], users_environment() | {"PYTHONPATH": path}
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment | variables, check=False)
