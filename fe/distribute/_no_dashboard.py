"""An address for Ray's state API that leads nowhere.

Ray Train asks the dashboard each second whether its run is alive, and ends the run if not. A Ray that has no dashboard
still gives out the usual port, where another Ray's may answer. The caller gives the resources back in its place.
"""

from typing import Any, NoReturn

VARIABLE, ADDRESS = "RAY_API_SERVER_ADDRESS", f"{__name__}://none"


def get_job_submission_client_cluster_info(*_: Any, **__: Any) -> NoReturn:
    """Ray calls this function of the module that an address names. It ends the asking thread without a word."""
    raise SystemExit
