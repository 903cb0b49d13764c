"""Compiling a case again, for what its recorded run cannot show. All ranks do it in step."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.codecache import FxGraphCache

from ...common.patches import Patches, returns
from ...scheduler import fixed_scheduler
from ...scheduler.registry import BY_NAME
from ...workload import Case
from ..base import Target
from ..checks.calls import Results, run_all
from ..checks.state import State
from ..peers import Peers
from .passes import running_passes


@dataclass
class Reruns:
    case: Case
    state: State
    peers: Peers
    target: Target
    fixes: Collection[str]
    """The fixes that changed a graph of the recorded run."""
    has_recompiled: bool

    def under_stock(self) -> Results | None:
        """The fixes for correctness stay on: where they act, stock may corrupt memory."""
        optional = any(BY_NAME[name].purpose != "correctness" for name in self.fixes)
        if not any(self.peers.gather(optional)):
            return None
        arguments = dict(self.case.compile)
        if "fusecheck" in str(arguments.get("backend")) and not arguments.get("mode"):
            kept = {**(arguments.get("options") or {}), "fusecheck.fixes": "correctness"}
            arguments["options"] = kept
        try:
            with fixed_scheduler("correctness"):
                return self._run(arguments)
        except Exception:  # Stock fails on it, which is not this run's fault.
            self.state.restore()
            return None

    def with_caches(self) -> Results | None:
        """Rerun with caches on, where a recompilation could be served the first one's code."""
        if not any(self.peers.gather(self.has_recompiled)):
            return None
        return self._run(self.case.compile)

    def _run(self, arguments: Any) -> Results:
        torch._dynamo.reset()
        with tempfile.TemporaryDirectory(prefix="fusecheck-") as folder, Patches() as patches:
            for cache in (FxGraphCache, AOTAutogradCache):
                own = staticmethod(returns(f"{folder}/{cache.__name__}"))
                patches.replace(cache, "_get_tmp_dir", own)
            patches.enter_context(self.target.compiling())
            patches.enter_context(running_passes(self.case))
            return run_all(
                torch.compile(self.case.fn, **arguments), self.case.all_calls, self.state
            )
