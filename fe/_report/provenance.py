"""Where a run came from: its code, its repository, its packages and its machine."""

import difflib
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import fe
from fe._core.files import is_uri, shown
from fe._core.hiding import hide_command, hide_source, shown_now
from fe._core.secrets import MASK, mask_source, seal, tag
from fe._report.record import hash_file
from fe.summary import System

_LETTERS, _FILES = 200_000, 100


def describe_code() -> dict[str, Any]:
    """The script that is running, the command that started it, and the user's modules that it has imported.

    Nothing is hidden yet, so only what `hide_code` makes of it may be stored.
    """
    words = [str(word) for word in sys.argv] or [""]
    loaded = _loaded_script()
    script = loaded or (words[0] if os.path.isfile(words[0]) and "ipykernel" not in words[0] else None)
    code: dict[str, Any] = {"script": None, "source": None, "files": {}, "command": None, "directory": os.getcwd()}
    if script is None:
        return code
    script = os.path.abspath(script)
    content = Path(script).read_bytes()
    # With a plain hash, the one password of a script that is otherwise shown could be guessed at no cost.
    files = {script: seal(hashlib.sha256(content).hexdigest())}
    # Only the interpreter's own list has its `-m`. That is stale if the program has changed sys.argv.
    whole = sys.orig_argv[1:]
    is_current = loaded or (len(whole) >= len(words) and whole[len(whole) - len(words) + 1 :] == words[1:])
    command = whole if is_current and (loaded or words[0] in whole or "-m" in whole) else words
    settings = re.search(r"--hyperparameters[=\0]([^\0]+)", "\0".join(command))
    if settings and (digest := hash_file(settings[1])):
        files[shown(settings[1]) if is_uri(settings[1]) else os.path.abspath(settings[1])] = seal(digest)
    with suppress(SyntaxError, UnicodeError):
        code["source"] = importlib.util.decode_source(content)
    return with_imports({**code, "script": script, "files": files, "command": command})


def with_imports(code: dict[str, Any]) -> dict[str, Any]:
    """`code` with the user's modules that have been imported since, as by an op when it first runs."""
    modules = _own_modules(os.path.dirname(code["script"])) if code["script"] else []
    new = {path: hash_file(path) or "" for path in modules if path not in code["files"]}
    return {**code, "files": code["files"] | new}


def hide_code(code: dict[str, Any]) -> dict[str, Any]:
    """What `describe_code` returned, without hidden text."""
    source, command = code["source"], code["command"]
    words = command and hide_command(command)
    return {
        **code,
        "source": source and _shortened(hide_source(source)),
        "command": words,
        "command_tag": command_tag(command) if words != command else None,
    }


def command_tag(words: list[str]) -> str:
    """The tag of a whole command line, apart from the full paths of scripts, which may move."""
    return tag(repr([word for word in words if not (os.path.isabs(word) and word.endswith(".py"))]))


def _loaded_script() -> str | None:
    """The script that `fe train` or its like is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__fe_script__"):
        frame = frame.f_back
    return frame.f_globals["__file__"] if frame else None


def _own_modules(folder: str) -> list[str]:
    """The imported source files under `folder`, but for installed ones and fe's."""
    installed = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), os.path.dirname(fe.__file__))
    paths = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)}
    return sorted(
        path
        for path in paths
        if isinstance(path, str)
        and path.startswith(os.path.join(folder, ""))
        and not path.startswith(tuple(os.path.join(root, "") for root in installed))
        and "site-packages" not in path
        and os.path.isfile(path)
    )


def describe_git(folder: str) -> dict[str, Any] | None:
    """The state of the repository that holds `folder`, or None if there is none, or no git."""

    def git(*words: str) -> str | None:
        return _output("git", "--no-optional-locks", "-c", "core.quotePath=false", "-C", folder, *words)

    status = git("status", "--porcelain")
    if status is None:
        return None
    compare = ("diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--no-relative", "HEAD")
    whole = git(*compare, "--", ":/") or ""
    if (visible := shown_now()) and visible.everything:
        diff = mask_source(git(*compare, "--", ":/", ":(top,exclude)*.env*") or "")
    else:
        root, names = git("rev-parse", "--show-toplevel") or folder, git(*compare, "--name-only", "-z") or ""
        diff = "\n".join(
            _hidden_diff(name, git("show", f"HEAD:{name}") or "", Path(root, name))
            if name.endswith(".py") and number < _FILES
            else f"{name}: {MASK}"
            for number, name in enumerate(filter(None, names.split("\0")))
        )
    remote = re.sub(r"(?<=://).*(?=@)|(?<=\?).*", MASK, git("config", "--get", "remote.origin.url") or "")
    return {
        "commit": git("rev-parse", "--verify", "--quiet", "HEAD"),
        "branch": git("branch", "--show-current") or None,
        "remote": mask_source(remote) or None,
        "changed": status.splitlines(),
        "diff": _shortened(diff),
        "diff_tag": tag(whole) if whole else None,
    }


def _hidden_diff(name: str, committed: str, path: Path) -> str:
    """Each side is hidden as a whole file, since a diff's lines may begin within a string."""
    present = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    old, new = (hide_source(text.replace("\r\n", "\n").rstrip()).splitlines() for text in (committed, present))
    return "\n".join(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm="")) or f"{name}: {MASK}"


def describe_packages() -> dict[str, str]:
    """The version of Python, of fe and of every installed distribution."""
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        fields = dict(re.findall(r"^(Name|Version): *(\S+)", text.partition("\n\n")[0], re.MULTILINE))
        if len(fields) == 2:  # The first on the path is the one that is imported.
            found.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"])
    return {"python": platform.python_version(), **dict(sorted({**found, "fe-estimator": fe.__version__}.items()))}


def describe_machine(system: System) -> dict[str, Any]:
    """The operating system, the processor, the memory and the GPUs."""
    processor, memory = platform.machine(), None
    with suppress(OSError):
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        processor = named[1] if named else processor
    with suppress(AttributeError, ValueError, OSError):
        memory = round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1)
    framework = system.network.runtime.framework()
    gpus = framework.num_gpus and _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return {
        "system": platform.platform(),
        "processor": processor,
        "cores": os.cpu_count(),
        "memory_gib": memory,
        "gpus": gpus.splitlines() if gpus else ["unknown"] * framework.num_gpus,
        "framework": framework.name,
        "devices": system.num_devices,
    }


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").rstrip()


def _shortened(text: str) -> str:
    return text if len(text) <= _LETTERS else f"{text[:_LETTERS]}\n… and {len(text) - _LETTERS:,} more characters"
