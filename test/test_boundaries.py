"""The rules between packages that no import shows: private names, types, and the names left free for subclasses."""

import ast
import functools
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from tiny import mlp

import fe
from fe.op import Op
from fe.op.numpyop import NumpyOp
from fe.op.tensorop import TensorOp
from fe.op.tensorop.loss import LossOp
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.slicer import Slicer
from fe.trace import Trace
from fe.trace.io import RestoreWizard
from fe.trace.meta import per_ds
from fe.trace.metric import Metric

ROOT = Path(fe.__file__).parents[1]


@functools.cache
def sources():
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in (ROOT / "fe").rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


class PrivateNames(ast.NodeVisitor):
    """The private attributes that a file's classes define, and those that it uses on anything but `self`."""

    def __init__(self, tree):
        self.defined, self.used = set(), []
        self.visit(tree)

    def visit_ClassDef(self, node):
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                self.defined.add(statement.name)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                stored = (name for name in ast.walk(statement) if isinstance(getattr(name, "ctx", None), ast.Store))
                self.defined.update(name.id for name in stored if isinstance(name, ast.Name))
        self.generic_visit(node)

    def visit_Attribute(self, node):
        self.note(node.value, node.attr, isinstance(node.ctx, ast.Store))
        self.generic_visit(node)

    def visit_Call(self, node):
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr" | "delattr"), [owner, ast.Constant(name), *_]):
                self.note(owner, name, False)
        self.generic_visit(node)

    def note(self, owner, name, is_stored):
        if ast.unparse(owner) not in ("self", "cls", "super()"):
            if is_private(name):
                self.used.append((owner.lineno, name))
        elif is_stored:
            self.defined.add(name)


def trespasses(trees):
    """Each use of a private attribute that only the classes of other top-level packages define."""
    names, homes = {file: PrivateNames(tree) for file, tree in trees.items()}, defaultdict(set)
    for file, found in names.items():
        for name in found.defined:
            homes[name].add(file.split("/")[1])
    return [
        f"{file}:{line} uses {name} of {' or '.join(sorted(homes[name]))}"
        for file, found in sorted(names.items())
        for line, name in found.used
        if name in homes and file.split("/")[1] not in homes[name]
    ]


def test_no_package_uses_a_private_attribute_of_another():
    assert trespasses(sources()) == []


@pytest.mark.parametrize("use", ["box._size", "box._size = 1", "box._open()", "getattr(box, '_lid', 0)"])
def test_such_a_use_is_found(use):
    box = ast.parse("class Box:\n _lid = 0\n def _open(self):\n  self._size, self.name = 0, ''")
    assert len(trespasses({"fe/a/box.py": box, "fe/b/user.py": ast.parse(use)})) == 1
    assert trespasses({"fe/a/box.py": box, "fe/a/user.py": ast.parse(use)}) == []


OURS = re.compile(
    r"_*(system|estimator|pipeline|network|job|phase|plan|node|handle|trace|slicer|metric|(tensor_|numpy_)?op|pop)s?"
)
"""The names under which fe's own objects go."""
GIVES_OURS = re.compile(r"_*(walk|all_ops|all_nodes|network_of|handle_of|handles|traces|traces_beside)")
UNTYPED = re.compile(r"(\w+\[)?Any(, \.\.\.)?\]?( \| None)?")


def typed_any(trees):
    """Each parameter, attribute and result that is named as one of fe's objects, but typed as Any or a list of Any."""
    found = []
    for file, tree in sorted(trees.items()):
        for node in ast.walk(tree):
            match node:
                case ast.arg(name, hint) | ast.AnnAssign(ast.Name(name) | ast.Attribute(_, name), hint):
                    is_ours = OURS.fullmatch(name)
                case ast.FunctionDef(name, returns=hint):
                    is_ours = GIVES_OURS.fullmatch(name)
                case _:
                    continue
            # A framework's graph has ops and nodes of its own.
            is_theirs = file.startswith("fe/backend/_") and name.strip("_s") in ("op", "node")
            if is_ours and not is_theirs and hint and UNTYPED.fullmatch(ast.unparse(hint).strip("'")):
                found.append(f"{file}:{node.lineno} {name}")
    return found


def test_no_object_of_fe_is_typed_any():
    assert typed_any(sources()) == []


@pytest.mark.parametrize(
    "code", ["def f(system: Any): ...", "self._ops: list[Any] = []", "op: Any", "def walk() -> tuple[Any, ...]: ..."]
)
def test_such_a_type_is_found(code):
    assert len(typed_any({"fe/a.py": ast.parse(code)})) == 1
    assert typed_any({"fe/a.py": ast.parse(code.replace("Any", "Op"))}) == []


class Stage(NumpyOp):
    pass


class Twice(TensorOp):
    def forward(self, data, state):
        return 2 * data


class Squared(LossOp):
    def forward(self, data, state):
        return fe.backend.reduce_mean(data * data)


class Halves(Slicer):
    def _slice_batch(self, batch):
        return [batch[:1], batch[1:]]

    def _unslice_batch(self, slices, key):
        return fe.backend.concat(list(slices))


class Count(Metric):
    def measure(self, data):
        return {"count": len(data["x"])}

    def result(self, state):
        return state["count"]


class Watch(Trace):
    pass


@per_ds
class WatchEach(Trace):
    pass


def test_a_subclass_has_all_private_names_to_itself(tmp_path):
    model, data = mlp("torch"), {"x": np.ones((4, 3), np.float32)}
    stage, twice, loss = Stage("x", "x"), Twice("y", "y"), Squared("y", "loss")
    slicer, traces = Halves("x", "y", mode="infer"), [Count("x", "count"), Watch(), WatchEach()]
    pipeline = fe.Pipeline(data, {"a": data, "b": dict(data)}, batch_size=2, ops=stage, num_process=0)
    network = fe.Network([ModelOp(model, "x", "y"), twice, loss, UpdateOp(model, "loss")], slicers=slicer)
    estimator = fe.Estimator(pipeline, network, 1, traces=[*traces, RestoreWizard(tmp_path)])
    assert list(estimator.fit("run", verbose=0).history["eval"]["count"].values()) == [8]
    assert estimator.predict(data)["y"].shape == (4, 3)
    for part in (Op(), stage, twice, loss, slicer, *traces):
        hooks = ["_slice_batch", "_unslice_batch"] if part is slicer else []  # These are for a subclass to define.
        assert list(filter(is_private, dir(part))) == hooks, type(part)


def test_the_estimator_loads_no_heavy_library():
    code = "import fe, sys; fe.Estimator; print(*{'torch', 'tensorflow', 'pandas', 'fsspec'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout.split() == []
