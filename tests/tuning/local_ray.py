"""A one-node Ray cluster that talks to nothing but loopback. It lives until its standard input closes."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile


@contextlib.contextmanager
def local_ray(env, gpus):
    """Gives its address, and the variables that a driver needs. Workers inherit `env`."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # pytest's are too long for a socket
        variables = {
            "RAY_TMPDIR": folder,
            # Loopback. Otherwise Ray finds its own address by the route to a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_memory_monitor_refresh_ms": "0",
        }
        inherited = {
            name: value
            for name, value in env.items()
            if not name.startswith(("RAY_", "TPU_", "CUDA_VISIBLE"))
        }
        with subprocess.Popen(
            [sys.executable, __file__, str(gpus)],
            env=inherited | variables,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, variables


def _serve(gpus):
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    # With the dashboard and usage statistics both off, Ray still starts this server, which asks the clouds'
    # metadata addresses where it is. Accelerator detection can ask too. Neither has a switch.
    # Reading each attribute first makes a Ray that has renamed it fail here, before anything starts.
    assert Node.start_api_server and ResourceAndLabelSpec._get_current_node_accelerator
    Node.start_api_server = lambda *_, **__: None
    ResourceAndLabelSpec._get_current_node_accelerator = staticmethod(lambda *_: (None, 0))

    params = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=2,
        num_gpus=gpus,
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = Node(params, head=True)
    os.write(1, f"{node.gcs_address}\n".encode())
    sys.stdin.read()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
