"""What a soak found, and its report."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from .audits import FEWEST_MEMORY_SAMPLES, Growth
from .drills import Drill

_SHOWN_PROBLEMS = 20


@dataclass
class Summary:
    subject: str = ""
    margin: float = 0.0
    elapsed_s: float = 0.0
    kinds: Counter[str] = field(default_factory=Counter)
    num_aborted: int = 0
    num_broken: int = 0
    num_keys: int = 0
    num_tokens: int = 0
    num_ties: int = 0
    num_refusals: int = 0
    num_audits: int = 0
    drills: list[Drill] = field(default_factory=list)
    why_no_drills: str = "the run was too short"
    resizes_s: list[float] = field(default_factory=list)
    why_no_resizes: str = ""
    risen: Mapping[str, float] = field(default_factory=dict)
    growths: list[Growth] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def _faults(self) -> str:
        if not self.drills:
            return f"none: {self.why_no_drills}"
        text = _counted(Counter(drill.kind for drill in self.drills))
        if times_s := [drill.recovery_s for drill in self.drills if drill.recovery_s is not None]:
            text += f"; recovery took {median(times_s):.1f} s, and at most {max(times_s):.1f}"
        if num_replaced := len(self.drills) - len(times_s):
            text += f"; {num_replaced} ended with the replica being replaced"
        return text

    def _drafts(self) -> str:
        drafted = self.risen.get("vllm:spec_decode_num_draft_tokens_total", 0)
        accepted = self.risen.get("vllm:spec_decode_num_accepted_tokens_total", 0)
        return f"{accepted:.0f} of {drafted:.0f} accepted" if drafted else "none, so speculation was not tested"

    def _experts(self) -> dict[str, str]:
        rows = {"resizes": f"none: {self.why_no_resizes}"} if self.why_no_resizes else {}
        if times_s := self.resizes_s:
            rows["resizes"] = f"{len(times_s)}; each took {median(times_s):.1f} s, and at most {max(times_s):.1f}"
        if moves := self.risen.get("outrider:expert_moves_total"):
            rows["experts"] = f"{moves:.0f} moved"
        return rows

    def __str__(self) -> str:
        memory = f"not judged: it takes {FEWEST_MEMORY_SAMPLES} rounds"
        rows = {
            "server": self.subject,
            "time": f"{self.elapsed_s:.0f} s",
            "requests": f"{_counted(self.kinds)}; {self.num_aborted} aborted on purpose"
            + (f"; {self.num_broken} cut off with their ingress" if self.num_broken else ""),
            "tokens": f"{self.num_tokens} checked; {self.num_ties} ties, within a margin of {self.margin:g}",
            "drafts": self._drafts(),
            "faults": self._faults(),
            **self._experts(),
            "503s": f"{self.num_refusals}, each tried again",
            "idle audits": f"{self.num_audits}, of blocks and rank counters"
            + (f", and for leaks between {self.num_keys} keys" if self.num_keys > 1 else ""),
            "memory": f"of {len(self.growths)} that were watched, {self.growths[0]}" if self.growths else memory,
        }
        lines = [f"{name:<13}{text}" for name, text in rows.items()]
        lines += [f"problem      {problem}" for problem in self.problems[:_SHOWN_PROBLEMS]]
        return "\n".join([*lines, f"FAILED. Problems: {len(self.problems)}" if self.problems else "PASSED"])


def _counted(counts: Counter[str]) -> str:
    return f"{counts.total()} ({', '.join(f'{count} {name}' for name, count in counts.most_common())})"
