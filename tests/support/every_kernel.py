"""Runs both passes of each kernel's case, for compute-sanitizer. Under it, the references would take minutes.

python -m tests.support.every_kernel [BACKEND]...
"""

import sys

import torch

import tilewright as tw
from tests.support import DEVICE
from tilewright.cli.console import kernel_backends
from tilewright.verify.accuracy import Maker, differentiated
from tilewright.verify.cases import CASES

if __name__ == "__main__":
    for backend in sys.argv[1:] or kernel_backends(None):
        for case in (case for case in CASES.values() if case.essential and case.serves(backend, DEVICE)):
            with tw.backend(backend):
                differentiated(case.ours, case.inputs(Maker(case.dtype, DEVICE)) | case.options)
            torch.cuda.synchronize()
            print(f"ran {backend} {case.name}", flush=True)
