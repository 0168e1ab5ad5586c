"""Load a user's script, and call its entry point with values from the command line."""

import argparse
import ast
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fe._core.errors import did_you_mean
from fe._core.files import PathLike
from fe.cli._errors import UsageError
from fe.cli._flags import read_arguments, takes

if TYPE_CHECKING:
    from fe.estimator import Estimator


def load_script(path: PathLike, entries: Sequence[str] = ()) -> ModuleType:
    """Run a script as a module, which leaves out its `__main__` block.

    As with `python SCRIPT`, it can import the modules beside it. It and they can also import `fastestimator`.
    One that names none of the functions `entries` is not run, since it may train as soon as it is imported.
    """
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        beside = [str(Path(path).with_name(near.name)) for near in file.parent.glob("*.py")] if file.name else []
        problem = "is a folder, not a script." if file.is_dir() else f"does not exist.{did_you_mean(str(path), beside)}"
        raise UsageError(f"{path} {problem}")
    if file.suffix == ".ipynb":
        raise UsageError(f"{path} is a notebook. Save it as a Python script first.")
    source = file.read_bytes()
    tree: Any = compile(source, str(file), "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    imports_all = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
    if entries and not imports_all and not any(entry.encode() in source for entry in entries):
        raise _no_entry(path, entries, [node.name for node in tree.body if isinstance(node, ast.FunctionDef)])
    importlib.import_module("fe.compat")
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    name = _module_name(file)
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    module = ModuleType(name)
    module.__spec__ = importlib.util.spec_from_file_location(name, file, loader=loader)
    vars(module).update(__file__=str(file), __loader__=loader, __fe_script__=True)
    sys.modules[name] = module
    own_argv, sys.argv = sys.argv, [str(path)]
    try:
        exec(compile(tree, str(file), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.argv = own_argv
    return module


def _module_name(file: Path) -> str:
    """The name under which `import` finds the script, unless another module has that name."""
    taken = file.stem in sys.modules and not hasattr(sys.modules[file.stem], "__fe_script__")
    return f"_fe_script_{file.stem.replace('.', '_')}" if taken or "." in file.stem else file.stem


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """Give a command a script, whose own flags arrive as `args.script_flags`."""
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("--hyperparameters", metavar="FILE", help="the script's parameters, in JSON, YAML or TOML")
    parser.add_argument("--seed", type=int, help="seed everything, before the script is loaded")
    parser.epilog = "Any other --name VALUE after SCRIPT goes to the script's parameter of that name."
    parser.set_defaults(script_flags=[])


def find_entry(args: argparse.Namespace, *names: str) -> tuple[str, Callable[..., Any]]:
    """Load the script, and return the first of the functions `names` that it has, with its name."""
    if args.seed is not None:
        if args.seed < 0:
            raise UsageError(f"--seed must be at least 0, but got {args.seed}.")
        from fe.estimator import enable_deterministic

        enable_deterministic(args.seed)
    if any(word.endswith(".py") for word in args.script_flags) and not Path(args.script).expanduser().exists():
        raise UsageError(f"{args.script} does not exist. SCRIPT comes first, and its own flags after it.")
    module = load_script(args.script, names)
    for name in names:
        if callable(function := getattr(module, name, None)):
            return name, function
    raise _no_entry(args.script, names, [name for name, value in vars(module).items() if callable(value)])


def _no_entry(script: PathLike, names: Sequence[str], present: Iterable[str]) -> UsageError:
    return UsageError(
        f"{script} has no function {' or '.join(names)}.{did_you_mean('get_estimator', present)} Define "
        "`def get_estimator(...)`, with the script's settings as parameters, and return an fe.Estimator from it. "
        "Run a script that calls fit itself with python."
    )


def call_entry(function: Callable[..., Any], args: argparse.Namespace, *shared: str) -> Any:
    """Call a script's function with the values of the command line.

    `shared` names options of the command. One that the function has a parameter for goes there, and leaves `args`.
    """
    flags = list(args.script_flags)
    for name in shared:
        if getattr(args, name) is not None and takes(function, name):
            flags.append(f"--{name}={getattr(args, name)}")
            setattr(args, name, None)
    if args.seed is not None and takes(function, "seed"):
        flags.append(f"--seed={args.seed}")
    positional, named = read_arguments(function, flags, args.hyperparameters)
    return function(*positional, **named)


def make_estimator(args: argparse.Namespace, *shared: str, function: Callable[..., Any] | None = None) -> "Estimator":
    """What the script's `get_estimator` returns for the command line."""
    made = call_entry(function or find_entry(args, "get_estimator")[1], args, *shared)
    from fe.estimator import Estimator

    if not isinstance(made, Estimator):
        found = "nothing" if made is None else f"a {type(made).__name__}"
        raise TypeError(f"get_estimator in {args.script} must return an fe.Estimator, but returned {found}.")
    return made
