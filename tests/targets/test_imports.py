"""Nothing reads from a library that another thread is still importing."""

import subprocess
import sys

WHILE_IMPORTING = """
import importlib, importlib.machinery, sys, threading
import numpy as np, samebits as sb

NAMES = "torch", "jax", "flax"
started, never = threading.Semaphore(0), threading.Event()

class Stalled:
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name in NAMES else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        started.release()
        never.wait()

sys.meta_path.insert(0, Stalled())
for name in NAMES:
    threading.Thread(target=importlib.import_module, args=[name], daemon=True).start()
    started.acquire()
sys.modules["torch.distributed.tensor"] = sys.modules["torch"]

params = {"w": np.ones(3, np.float32)}
sb.digest(params)
opt = sb.adamw(sb.schedules.cosine(0.1, 9, 0.0), compiled=False)
opt.step(params, params, opt.init(params))
sb.softmax(params["w"], compiled=False)
with sb.autocast("float16"):
    sb.Variable(params["w"])
"""


def test_a_library_that_is_half_imported_counts_as_absent():
    subprocess.run([sys.executable, "-c", WHILE_IMPORTING], check=True, timeout=60)
