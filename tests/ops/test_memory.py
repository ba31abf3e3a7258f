import subprocess
import sys

FORKS = """
import os, psutil, torch
from host.ops.memory import lazy_zeros

size = psutil.virtual_memory().total + psutil.swap_memory().total
held = [lazy_zeros((size // 2,), torch.uint8) for _ in range(8)]
if not os.fork():
    os._exit(0)
"""


def test_a_process_can_fork_with_more_untouched_tensors_than_there_is_memory():
    subprocess.run([sys.executable, "-c", FORKS], check=True)
