"""`python -m tilewright.hf.auto SCRIPT [ARGS]`, or `-m MODULE [ARGS]`."""

import os
import sys
from pathlib import Path

if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
    print("usage: python -m tilewright.hf.auto SCRIPT [ARGS]\n       python -m tilewright.hf.auto -m MODULE [ARGS]")
    sys.exit(2 if len(sys.argv) < 2 else 0)

# Every Python process that starts with this path runs the `sitecustomize` in it, so a launcher's workers do too.
paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
arguments = sys.argv[1:]
rank = [arguments.pop(0)] if arguments[0].startswith(("--local-rank=", "--local_rank=")) else []  # A launcher adds it.
program = 2 if arguments[:1] == ["-m"] else 1
command = [sys.executable, *arguments[:program], *rank, *arguments[program:]]
os.execve(sys.executable, command, os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
