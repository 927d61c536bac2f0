"""The script through which `serve-bench` starts vLLM."""

import subprocess
import sys

from tilestep.harness.serving.server import COMMAND

# The two ways in which vLLM opens a store under data parallelism, and then a second tenant of one of them.
STORES = """
import runpy, socket, sys
runpy.run_path(sys.argv[1], run_name="__mp_main__")
import psutil, torch.distributed as dist
from vllm.distributed.utils import create_tcp_store
own = create_tcp_store("127.0.0.1", 0, is_master=True, world_size=-1, wait_for_workers=False)
with socket.create_server(("127.0.0.1", 0)) as free:
    address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
first, second = (next(dist.rendezvous(address, 0, 1))[0] for _ in range(2))
own.set("a", "1"), first.set("b", "2")
assert create_tcp_store("127.0.0.1", own.port, is_master=False).get("a") + second.get("b") == b"12"
print([each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"])
"""


def test_torchs_stores_work_and_listen_on_loopback_alone():
    done = subprocess.run([sys.executable, "-c", STORES, COMMAND[2]], capture_output=True, text=True, check=False)
    assert done.stdout.endswith("['127.0.0.1', '127.0.0.1']\n"), done.stdout + done.stderr
