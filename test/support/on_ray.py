"""Runs on a real Ray. Usage: on_ray.py FRAMEWORK FOLDER. Each case takes a Setting, whose strategy may be None."""

import contextlib
import io
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import spread
import tiny

import fe
from fe.dataset import GeneratorDataset, NumpyDataset
from fe.op import numpyop
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.meta import Sometimes
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EMA, Freeze
from fe.trace.io import BestModelSaver, RestoreWizard, TestCase, TestReport, Traceability
from fe.trace.metric import Accuracy


class Tally(Trace):
    """Keeps plain and other attributes, prints and warns."""

    def __init__(self, steps):
        super().__init__(mode="train")
        self.steps, self.table = steps, None

    def on_batch_end(self, data):
        self.steps.append(self.system.global_step)

    def on_end(self, data):
        self.table = pd.DataFrame({"step": self.steps})
        Path("relative.txt").write_text(f"{os.path.expanduser('~')}\n{self.system.num_devices}")
        print("From the trace")
        warnings.warn("Take care", DeprecationWarning, stacklevel=1)


class Kill(Trace):
    """Kills the last worker at a step, unless `mark` shows that it has. All note their GPU, and rank 0 its steps."""

    every_worker = True

    def __init__(self, mark, step):
        super().__init__(mode="train")
        self.mark, self.step = mark, step

    def on_begin(self, data):
        if self.system.engine.group.size > 1:
            with open(self.mark.with_name("gpus"), "a") as file:
                print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_RANK"], file=file)

    def on_batch_end(self, data):
        group, step = self.system.engine.group, self.system.global_step
        assert not {"torch", "tensorflow"} <= set(sys.modules) or group.size == 1
        if not group.rank:
            with open(self.mark.with_name("steps"), "a") as file:
                print(step, file=file)
        if step == self.step and group.rank == group.size - 1 and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_close(self, error):
        if error and not self.system.engine.group.rank:
            time.sleep(3)  # Longer than Ray Train takes to notice the death.
            self.mark.with_name("closed").touch()


class Refusal(Exception):
    def __init__(self, sample, *, reason):
        super().__init__(f"sample {sample} is {reason}")
        self.sample = sample


def three_models(framework):
    """One that exists before `fe.build`, one that makes its weights late, and one around a layer of the first."""
    net = tiny.native_mlp(framework)
    fe.enable_deterministic(3)
    first = fe.build(lambda: net, tiny.sgd(framework, momentum=0.9), model_name="first")
    if framework == "torch":
        from torch import nn

        def others():
            return nn.Sequential(nn.LazyLinear(3), nn.Dropout(0.5)), nn.Sequential(first[0], nn.Linear(4, 3))

    else:
        import keras

        class Late(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = keras.layers.Dense(3)

            def call(self, x):
                return self.dense(x)

        def others():
            return Late(), keras.Sequential([keras.Input([3]), first.layers[0], keras.layers.Dense(3)])

    late, around = fe.build(others, [tiny.sgd(framework), None], model_name=["late", "around"])
    if framework == "torch":  # What the script changes after building must reach the workers.
        late[1].p = 0.0
        first[2].bias.requires_grad_(False)
    else:
        first.layers[2].trainable = False
    return first, late, around


def the_rich_estimator(setting, traces=()):
    first, late, around = three_models(setting.framework)
    ops = [
        Sometimes(ModelOp(first, "x", "x", mode="train"), 0.5),
        ModelOp(first, "x", ["a", "hidden"], intermediate_layers=0),
        ModelOp(around, "a", "b"),
        ModelOp(late, "b", "y_pred"),
        MeanSquaredError(("y_pred", "y"), "mse"),
        UpdateOp(first, "mse", clip_norm=0.5, merge_grad=2),
        UpdateOp(late, "mse", clip_norm=0.5),
    ]
    saver = BestModelSaver(first, setting.folder / "best", "mse")
    report = TestReport(TestCase("exact", lambda mse: mse < 1e-9), setting.folder / "test", resamples=0)
    traces = [saver, Accuracy("label", "y_pred"), Freeze(first, 0, 1), EMA(late, 0.5), report, *traces]
    return setting.estimator(ops, traces=traces, log_steps=2)


def first_fit(setting, kept):
    steps = []
    tally = Tally(steps)
    kept.append(estimator := the_rich_estimator(setting, [tally, Traceability(setting.folder / "report")]))
    setting.folder.mkdir(exist_ok=True)
    with contextlib.chdir(setting.folder), warnings.catch_warnings(record=True, action="always") as caught:
        history = estimator.fit("rich")
    places = {str(item.message)[:9]: Path(item.filename).name for item in caught}
    assert places["Take care"] == places["Data leak"] == "on_ray.py"
    assert history is estimator.system.summary and history.name == "rich"
    saver = estimator.traces[0]
    path = Path(saver.model_path).relative_to(setting.folder)
    return spread.seen(estimator, steps=steps, table=list(tally.table["step"]), best=saver.best, path=str(path))


def second_fit_and_test(setting, kept):
    (estimator,) = kept
    estimator.traces = estimator.traces[:5]
    estimator.fit(verbose=0)
    with pytest.raises(fe.CriteriaError, match="exact"):
        estimator.test(verbose=0, strict=True)
    return spread.seen(estimator, best=estimator.traces[0].best)


def killed(setting, kept):
    setting.folder.mkdir(exist_ok=True)
    kill = Kill(setting.folder / "mark", 8 if setting.strategy else None)
    kept[:] = [estimator := the_rich_estimator(setting, [kill])]
    estimator.fit()
    return spread.seen(estimator)


def sharded(setting, kept):
    fe.enable_deterministic(3)
    model, kinds = setting.model(), tiny.Hook(on_epoch_end=lambda *_: seen.add(type(model[0].weight).__name__))
    seen = kinds.seen = set()
    kinds.every_worker, strategy = True, setting.strategy and fe.distribute.Ray(2, shard=True)
    ops = tiny.regression(model, merge_grad=2, clip_norm=0.5)
    found = spread.fitted(setting.estimator(ops, traces=[EMA(model, 0.5), kinds], strategy=strategy))
    assert kinds.seen == {"DTensor" if strategy else "Parameter"}
    return found


def evaluated(setting, kept):
    kept[0].evaluate(verbose=0)
    return spread.seen(kept[0])


def interrupted(setting, kept):
    """SIGTERM reaches the caller, the workers save, and one process goes on. The data is a stream."""

    def hold(system, data):
        if system.global_step == 3 and system.num_devices == 2:
            os.kill(caller, signal.SIGTERM)
            while not system.engine.signal:
                time.sleep(0.05)

    for strategy in dict.fromkeys([setting.strategy, None]):
        fe.enable_deterministic(3)
        caller, wizard = os.getpid(), RestoreWizard(setting.folder / "saved")
        data = GeneratorDataset(lambda: spread.samples(50), 21)
        traces = [tiny.Hook(mode="train", on_batch_end=hold), wizard]
        estimator = setting.estimator(tiny.regression(setting.model()), data, traces=traces, strategy=strategy)
        with pytest.raises(SystemExit, match="143") if strategy else warnings.catch_warnings(action="ignore"):
            estimator.fit(verbose=0)
    return spread.seen(estimator, resumes=[resume["step"] for resume in estimator.system.engine.resumes])


def raising(setting, kept):
    """The second worker meets a bad sample, after the trial batches. The data stays in the object store."""
    tries = setting.folder / "tries"

    def refuse(at, wide):
        if at == 19:
            with open(tries, "a") as file:
                file.write("x")
            raise Refusal(19, reason="unreadable")
        return wide[:3]

    data = NumpyDataset({**spread.rows(21), "wide": np.ones((21, 1 << 18), "f4")})
    pipeline = fe.Pipeline(data, batch_size=5, ops=numpyop.LambdaOp(refuse, ("id", "wide"), "x"), shuffle=False)
    pipeline.num_process = 0
    estimator = fe.Estimator(pipeline, fe.Network(tiny.regression(setting.model())), 1, strategy=setting.strategy)
    with pytest.raises(Refusal) as caught:
        estimator.fit(verbose=0)
    text = "".join(traceback.format_exception(caught.value))
    return {"sample": caught.value.sample, "text": text, "tries": tries.read_text()}


def out_of_retries(setting, kept):
    """The one worker has a loader process of its own, and dies."""
    model, kill = setting.model(), Kill(setting.folder / "again", 2)
    before, strategy = tiny.weights(model), fe.distribute.Ray(1, max_retries=0)
    ops = [numpyop.LambdaOp(lambda x: x + 1, "x", "x")]
    estimator = setting.estimator(tiny.regression(model), pipeline=ops, traces=kill, strategy=strategy)
    estimator.pipeline.num_process = 1
    with pytest.raises(ConnectionError) as caught:
        estimator.fit(verbose=0)
    return {"text": str(caught.value), "unchanged": np.array_equal(before, tiny.weights(model))}


def stalled(setting, kept):
    """The second worker sleeps, while the first waits for its gradients."""

    def hold(system, data):
        if system.engine.group.rank and system.global_step == 2:
            time.sleep(600)

    sleeper = tiny.Hook(mode="train", on_batch_end=hold, on_close=lambda system, _: closed.touch())
    sleeper.every_worker, closed = True, setting.folder / "closed_after_stall"
    strategy = fe.distribute.Ray(2, timeout=20)
    with pytest.raises(TimeoutError) as caught:
        setting.estimator(tiny.regression(setting.model()), traces=sleeper, strategy=strategy).fit(verbose=0)
    return {"text": str(caught.value), "closed": closed.exists()}


def abandoned(setting, kept):
    """Ctrl-C reaches a caller that has no RestoreWizard, while its worker is busy."""
    import ray

    def hold(system, data):
        import ray.train

        size = ray.train.get_context().get_world_size()
        note.write_text(f"{os.getpid()} {size} {'ray::TrainController' in _processes()}")
        os.kill(caller, signal.SIGINT)
        time.sleep(600)

    caller, note, strategy = os.getpid(), setting.folder / "note", fe.distribute.Ray(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    traces = tiny.Hook(mode="train", on_batch_end=hold)
    with pytest.raises(KeyboardInterrupt):
        setting.estimator(tiny.regression(setting.model()), traces=traces, strategy=strategy).fit(verbose=0)
    worker, *surroundings = note.read_text().split()
    for _ in range(300):
        alive = os.path.exists(f"/proc/{worker}")
        taken = ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)
        if not (alive or taken):
            break
        time.sleep(0.1)
    return {"alive": alive, "taken": taken, "surroundings": surroundings}


def _processes():
    return subprocess.getoutput("cat /proc/[0-9]*/cmdline | tr '\\0' ' '")


def _surroundings():
    rays = [name for name in ("raylet", "gcs_server", "ray::") if name in _processes()]
    return dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook, rays


def main(framework, folder):
    import ray

    results, kept = {}, []
    setting = spread.Setting(framework, fe.distribute.Ray(2, storage_path=folder / "storage"), folder)

    def run(case):
        printed, began = io.StringIO(), time.monotonic()
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                results[case.__name__] = {"seen": case(setting, kept), "printed": printed.getvalue()}
        except BaseException:
            print(printed.getvalue(), traceback.format_exc(), file=sys.stderr)
        print(f"{case.__name__}: {time.monotonic() - began:.0f} s", flush=True)
        (folder / "results.pickle").write_bytes(pickle.dumps(results))

    def surroundings(setting, kept):
        deadline = time.monotonic() + 30  # Ray's workers leave once they notice that their raylet has.
        while (after := _surroundings())[3] and time.monotonic() < deadline:
            time.sleep(0.1)
        changed = {name for name, _ in set(after[0].items()) ^ set(before[0].items()) if "TORCH" not in name}
        hooks, home = after[1:3] == before[1:3], os.path.expanduser("~")
        return {"variables": changed, "hooks": hooks, "left": after[3], "up": ray.is_initialized(), "home": home}

    def with_the_scripts_ray(setting, kept):
        with pytest.raises(ValueError, match="2 workers need 2 antenna, but Ray has 0"):
            strategy = fe.distribute.Ray(2, resources_per_worker={"antenna": 1})
            setting.estimator(tiny.regression(setting.model()), strategy=strategy).fit()
        return {"up": ray.is_initialized()}

    def undisturbed(setting, kept):
        """Whether anything has called the port at which another Ray's dashboard would be."""
        return {"called": bool(select.select([dashboard], [], [], 0)[0])}

    dashboard = socket.create_server(("127.0.0.1", 8265))
    if framework == "torch":
        before = _surroundings()
        run(first_fit)
        run(surroundings)
    from fe.distribute._local_ray import local_ray

    os.environ.update(RAY_OVERRIDE_RESOURCES='{"GPU": 2}', CUDA_VISIBLE_DEVICES="98,99")  # They exist in name only.
    setting.strategy = fe.distribute.Ray(2, use_gpu=True, storage_path=folder / "storage")
    with local_ray(2):
        on_torch = [second_fit_and_test, sharded, killed, raising, interrupted, out_of_retries, abandoned]
        on_torch.append(with_the_scripts_ray)
        for case in on_torch if framework == "torch" else [killed, evaluated, stalled]:
            run(case)
    run(undisturbed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
