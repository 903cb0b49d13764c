"""Inside a program on a described GPU: keeping its invented results from trackers and the Hub.

The variables switch each tracker off. The hooks are for programs whose own arguments win over them.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..common.errors import FusecheckError
from ..common.patches import Patches
from .journal import Journal
from .request import FOLDER_VARIABLE, WhenImported

_READING_POSTS = re.compile(r"/paths-info/|/api/validate-yaml")


def variables(scratch: Path) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_MODE": "disabled",
        "COMET_MODE": "OFFLINE",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": (scratch / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def switch_off(when_imported: WhenImported) -> None:
    journal = Journal(Path(os.environ[FOLDER_VARIABLE]))
    patches, local_store = Patches(), os.environ.get("MLFLOW_TRACKING_URI")

    def force(function: str, module: Any, **forced: Any) -> None:
        def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            journal.write("note", f"{module.__name__} was switched off: the results are invented")
            return stock(*args, **{**kwargs, **forced})

        if hasattr(module, function):
            patches.wrap(module, function, call)

    def keep_local(module: Any) -> None:
        for name in ("_resolve_tracking_uri", "_resolve_registry_uri", "get_tracking_uri"):
            if hasattr(module, name):
                patches.wrap(module, name, lambda *args, **kwargs: local_store)

    when_imported("wandb", partial(force, "init", mode="disabled"))
    when_imported("swanlab", partial(force, "init", mode="disabled"))
    when_imported("neptune", partial(force, "init_run", mode="debug"))
    when_imported("comet_ml", partial(force, "start", online=False))
    for part in ("_tracking_service", "_model_registry"):
        when_imported(f"mlflow.tracking.{part}.utils", keep_local)
    when_imported(
        "huggingface_hub.utils._http",
        lambda http: patches.wrap(http, "get_session", partial(_reading_session, journal)),
    )
    when_imported("huggingface_hub.hf_api", partial(_pretend_repositories, patches))


def _reading_session(journal: Journal, stock: Callable[[], Any]) -> Any:
    """All that the Hub's client sends goes through this session, whichever library is under it."""
    session = stock()

    def send(request: Any, **options: Any) -> Any:
        if request.method not in ("GET", "HEAD") and not _READING_POSTS.search(str(request.url)):
            refusal = "an upload to the Hugging Face Hub was refused: the results are invented"
            journal.write("note", refusal)
            raise FusecheckError(f"{refusal}. Skip it while FUSECHECK_DESCRIBED_GPU is set.")
        return type(session).send(session, request, **options)

    session.send = send
    return session


def _pretend_repositories(patches: Patches, hub: Any) -> None:
    """Trainer makes its repository before the first step, and a refusal there would end the run."""

    def create(stock: Callable[..., Any], api: Any, repo_id: str, **options: Any) -> Any:
        kind = options.get("repo_type") or "model"
        name = repo_id if "/" in repo_id else f"fusecheck/{repo_id}"
        return hub.RepoUrl(f"{api.endpoint}/{f'{kind}s/' * (kind != 'model')}{name}", api.endpoint)

    patches.wrap(hub.HfApi, "create_repo", create)
    hub.create_repo = hub.api.create_repo
