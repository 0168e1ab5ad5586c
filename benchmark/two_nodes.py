"""Run one job on two Ray nodes in two network namespaces, and compare its weights with those of one process.

The namespaces are joined by a veth pair and reach nothing else. It needs Linux, iproute2, and root or user namespaces.
The nodes share a disk, so it does not show that code or checkpoints reach another machine.

Usage: python benchmark/two_nodes.py [torch] [tf]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEAD, OTHER = "10.231.0.1", "10.231.0.2"


def outside():
    """Start this script again in new namespaces, which end with it."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    with tempfile.TemporaryDirectory(prefix="fe", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Ray then asks no cloud where it runs.
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        environment.pop("GLOO_SOCKET_IFNAME", None)
        environment |= {"HOME": home, "RAY_TMPDIR": home, "FE_HISTORY": "0", "RES_OPTIONS": "attempts:0"}
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        unshare = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [sys.executable, __file__, "--head", *(sys.argv[1:] or ["torch", "tf"])]
        return subprocess.call([*unshare, "sh", "-c", '"$@"; exit $?', "sh", *command], env=environment)


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def start_node(address, cluster):
    """A node with one CPU. `ray start` would probe for an outward address."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 200 << 20, "include_dashboard": False}
    return Node(RayParams(node_ip_address=address, gcs_address=cluster, **settings), head=False)


def other_node():
    print("ready", flush=True)
    cluster = input()
    ip("link set lo up", f"address add {OTHER}/24 dev fe1", "link set fe1 up")
    node = start_node(OTHER, cluster)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False)


def head_node(frameworks):
    import ray

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    other = subprocess.Popen(["unshare", "--net", sys.executable, __file__, "--other"], **pipes)
    other.stdout.readline()
    ip("link set lo up", f"link add fe0 type veth peer name fe1 netns {other.pid}")
    ip(f"address add {HEAD}/24 dev fe0", "link set fe0 up")
    settings = {"include_dashboard": False, "log_to_driver": False, "object_store_memory": 200 << 20}
    context = ray.init("local", num_cpus=1, resources={"TPU": 0}, _node_ip_address=HEAD, **settings)
    print(cluster := context.address_info["gcs_address"], file=other.stdin, flush=True)
    while len(ray.nodes()) < 2:
        if other.poll() is not None:
            sys.exit("The second node did not start.")
        time.sleep(0.5)
    # The job is a script of its own, which knows only the cluster's address.
    codes = [subprocess.call([sys.executable, __file__, "--job", name, cluster]) for name in frameworks]
    ray.shutdown()
    other.stdin.close()
    return int(any(codes))


def job(framework, cluster):
    import numpy as np
    from sklearn.datasets import load_digits

    import fe
    from fe.op.tensorop.loss import CrossEntropy
    from fe.op.tensorop.model import ModelOp, UpdateOp
    from fe.trace import Trace
    from fe.trace.metric import Accuracy

    class Whereabouts(Trace):
        every_worker = True

        def on_begin(self, data):
            if self.system.num_devices > 1:
                import ray

                Path.home().joinpath(f"{framework}-at-{ray.util.get_node_ip_address()}").touch()

    def model_fn():
        if framework == "torch":
            from torch import nn

            return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
        import keras

        return keras.Sequential([keras.Input([64]), keras.layers.Dense(32, "tanh"), keras.layers.Dense(10)])

    def train(strategy):
        fe.enable_deterministic(0)
        x, y = load_digits(return_X_y=True)
        pipeline = fe.Pipeline({"x": x / 16, "y": y}, batch_size=63, validation_split=0.2, num_process=0)
        model = fe.build(model_fn, "sgd")
        fe.backend.set_lr(model, 0.2)
        loss = CrossEntropy(("y_pred", "y"), "ce", from_logits=True)
        network = fe.Network([ModelOp(model, "x", "y_pred"), loss, UpdateOp(model, "ce", clip_norm=0.5)])
        traces = [Accuracy("y", "y_pred"), Whereabouts()]
        history = fe.Estimator(pipeline, network, 2, traces=traces, strategy=strategy).fit(verbose=0).history
        weights = model.parameters() if framework == "torch" else model.weights
        return np.concatenate([fe.util.to_number(weight).ravel() for weight in weights]), history["eval"]["accuracy"]

    (alone, expected), (spread, accuracy) = train(None), train(fe.distribute.Ray(2, address=cluster))
    hosts = sorted(path.name.partition("-at-")[2] for path in Path.home().glob(f"{framework}-at-*"))
    gap = np.abs(alone - spread).max()
    print(f"{framework}: workers on {' and '.join(hosts)}; largest weight difference {gap:.1e}; accuracy {accuracy}")
    return int(hosts != [HEAD, OTHER] or not gap < 1e-6 or accuracy != expected)


if __name__ == "__main__":
    role, *arguments = sys.argv[1:] or [""]
    roles = {"--head": lambda: head_node(arguments), "--other": other_node, "--job": lambda: job(*arguments)}
    sys.exit(roles.get(role, outside)())
