"""Sign a report and the files beside it in the OpenSSF model-signing format, with a key and no network."""

import base64
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fe._core.files import PREVIOUS, Location, atomic_path, local_copy, names_in
from fe._core.imports import require
from fe._report.chain import links_inside, place_of, strays
from fe._report.record import FILES, SIGNATURE, Record

_KEYS = "an elliptic-curve key (P-256, P-384 or P-521) in PEM form"
_MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"


def sign(record: Record, folder: Location, key: Path, password: bytes | None) -> None:
    """Write the signature. It names the folder's other files as ignored, so the library's verifier takes the folder."""
    library = require("model_signing", "signing", "Signing")
    try:
        config = library.signing.Config().use_elliptic_key_signer(private_key=key, password=password)
    except (ValueError, TypeError, AttributeError) as error:
        cause = "Its password is missing, wrong or needless" if "assword" in str(error) else f"It must be {_KEYS}"
        raise ValueError(f"Cannot sign with {key} as the private key. {cause}.") from None
    files = _signed_files(record, folder)
    ignored = {*_others(folder, files), PREVIOUS, SIGNATURE}
    config.set_hashing_config(library.hashing.Config().set_allow_symlinks(True).set_ignored_paths(paths=ignored))
    with _gathered(files, folder.name) as gathered, atomic_path(folder / SIGNATURE) as temporary:
        config.sign(gathered, temporary)


def check_signature(record: Record, folder: Location, key: Path, found: Mapping[str, Location]) -> str | None:
    """What is wrong, unless the owner of the public `key` signed these files. Some are `found` elsewhere, by hash."""
    library = require("model_signing", "signing", "Checking a signature")
    try:
        config = library.verifying.Config().use_elliptic_key_verifier(public_key=key)
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{key} is no public key. It must be the public half of {_KEYS}.") from None
    if not (folder / SIGNATURE).is_file():
        return "missing. The report was not signed, or a test or an export has added to it since"
    files = _signed_files(record, folder)
    files |= {name: found[link["sha256"]] for name, link in links_inside(record).items() if link["sha256"] in found}
    files |= {name: folder / name for name in strays(record, folder, weights=True)}
    config.set_hashing_config(library.hashing.Config().set_allow_symlinks(True))
    with _gathered(files, folder.name) as gathered, local_copy(folder / SIGNATURE) as signature:
        try:
            _check_form(signature.read_bytes())
            config.verify(gathered, signature)
        except Exception as error:  # Those of JSON, pydantic, protobuf and cryptography.
            if str(error).startswith("Signature mismatch"):
                names = [name for name in files if re.search(rf"(?<![\w./-]){re.escape(name)}(?![\w./-])", str(error))]
                return "the files are not those that were signed" + f": {', '.join(names)}" * bool(names)
            return "made with another key" if str(error).startswith("Key mismatch") else "damaged or forged"
    return None


def _check_form(content: bytes) -> None:
    """Refuse the changes to a signature's file that the library overlooks, as they leave what is signed alone."""
    bundle = json.loads(content)
    envelope = bundle["dsseEnvelope"]
    (signature,) = envelope["signatures"]
    texts = (envelope["payload"], signature["sig"])
    if bundle["mediaType"] != _MEDIA_TYPE or any(base64.b64encode(base64.b64decode(t)).decode() != t for t in texts):
        raise ValueError("It is not as the library writes it.")


def _signed_files(record: Record, folder: Location) -> dict[str, Location]:
    """Where each lies now, by the name that it had in the report's folder."""
    own: dict[str, Location] = {name: folder / name for name in FILES if name != SIGNATURE}
    return own | {name: place_of(link, folder) for name, link in links_inside(record).items()}


def _others(folder: Location, signed: Mapping[str, Location], prefix: str = "") -> Iterator[str]:
    """The files and folders that are not signed, and hold nothing that is."""
    for name in names_in(folder):
        if any(one.startswith(f"{prefix}{name}/") for one in signed):
            yield from _others(folder / name, signed, f"{prefix}{name}/")
        elif prefix + name not in signed:
            yield prefix + name


@contextmanager
def _gathered(files: Mapping[str, Location], name: str) -> Iterator[Path]:
    """A local folder of links to those of the files that exist, as they may have been set aside or be in a bucket."""
    with tempfile.TemporaryDirectory(prefix="fe-") as scratch, ExitStack() as downloads:
        (folder := Path(scratch, name or "report")).mkdir()
        for inside, path in files.items():
            if path.is_file() and ".." not in Path(inside).parts and not Path(inside).is_absolute():
                (folder / inside).parent.mkdir(parents=True, exist_ok=True)
                (folder / inside).symlink_to(downloads.enter_context(local_copy(path)).absolute())
        yield folder
