"""PyTorch's OpenMP threads do not go on spinning beside Keyrail's."""

import os
import subprocess
import sys

# The test lets threads spin for far longer than it waits for this script.
SCRIPT = """if True:
    import os, pathlib, time, torch, keyrail as kr
    from keyrail.torch._openmp import stop_spinning

    def running_threads():
        states = (path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/stat"))
        return sum(state.rpartition(")")[2].split()[0] == "R" for state in states)

    torch.set_num_threads(2)
    kr.set_num_threads(len(os.sched_getaffinity(0)))
    for _ in range(2):
        assert torch.ones(1 << 20).sum() == 1 << 20
        stop_spinning()
        while running_threads() > 1:
            time.sleep(0.01)
    assert torch.get_num_threads() == 2
"""


def test_they_go_to_sleep_and_work_again_afterwards():
    settings = {"KMP_BLOCKTIME": "1000000", "GOMP_SPINCOUNT": "infinite"}
    env = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", SCRIPT], env=env, check=True, timeout=240)
