"""A replay's result: as JSON, as the words and tables that both the terminal and the page show, and as that page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import jinja2
import numpy as np

from .._core.numbers import SECOND, printable
from .measure import Finding, Numbers, TrailingWindows
from .reader import LogReader

_MOST_SHOWN = 12
_BINS = 240  # The bars of a chart.


@dataclass
class Report:
    kind: Literal["algorithms", "limits", "rules"]  # What is compared.
    subject: str
    log: LogReader
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)
    allowed: bytearray = field(default_factory=bytearray)  # Under a policy: for each request, whether it is admitted.

    def __post_init__(self) -> None:
        times = self.log.traffic.times
        self.start, self.end = (datetime.fromtimestamp(instant // SECOND, UTC) for instant in times[[0, -1]])
        self.count = len(times)
        self.refused = self.allowed.count(False)  # By the policy.
        if self.kind == "rules":
            self.findings_shown = sorted(self.findings, key=lambda each: -each.figures["refused"])[:_MOST_SHOWN]
            self.leading = [each for each in self.findings_shown if each.figures["refused"]]
        else:
            self.findings_shown = self.findings[:_MOST_SHOWN]
            self.leading = [each for each in self.findings if each.label == "sliding-log"] or self.findings

    def as_json(self) -> dict[str, Any]:
        return {
            "requests": self.count,
            "skipped": self.log.skipped,
            "first_skipped": self.log.first_skips,
            "start": self.start.isoformat(),
            "end": self.end.isoformat(),
            **({"allowed": self.count - self.refused, "refused": self.refused} if self.kind == "rules" else {}),
            self.kind: {finding.label: finding.figures for finding in self.findings},
            "notes": self.notes + (self.log.how_read() if self.log.traffic.names == [None] else []),
        }

    def scope(self) -> list[str]:
        start, end = (f"{moment:%Y-%m-%d %H:%M:%S}" for moment in (self.start, self.end))
        return [*self.log.how_read(), f"{self.count:,} requests, from {start} to {end} UTC."]

    def conclusion(self) -> Iterator[str]:
        if self.kind == "rules":
            yield f"The policy would refuse {_part_of_requests(self.refused, self.count)}."
        for label, _, figures in self.leading:
            name = f"A strict {self.subject}" if self.kind == "algorithms" and label == "sliding-log" else label
            refused = _part_of_requests(figures["refused"], figures["requests"])
            yield f"{name} would refuse {refused}, from {_clients(figures)} clients."

    def warnings(self) -> list[str]:
        return [*self.log.warnings(), *self.notes]

    def comparison(self) -> list[list[str]]:
        """With its titles first."""
        rows = [[self.kind[:-1], "admitted", "refused", "clients refused", "limit", "peak", "differs from exact"]]
        for label, run, figures in self.findings:
            size = run.algorithm.shape.capacity
            limit = figures["limit"] + (f", up to {size:,}" if size != run.algorithm.rate.count else "")
            outcome = [f"{figures['allowed']:,}", _refused(figures), _clients(figures)]
            rows.append([label, *outcome, limit, f"{figures['peak']:,}", share(figures["differing_share"])])
        return rows

    def legend(self) -> Iterator[str]:
        if self.kind == "rules":
            yield (
                "A rule counts only the requests that it matches, and those that another rule refuses are neither "
                "admitted nor refused by it. A shadow rule's figures are what it would do if it were enforced."
            )
        yield (
            "The peak is the most cost that one client had admitted in any interval of one period. A verdict differs "
            "from exact if a count of what was really admitted in the last period would have gone the other way."
        )
        for label, _, figures in self.findings_shown:
            if delay := figures.get("delay"):
                yield (
                    f"{label} holds back {delay['delayed']:,} of its requests, for up to {delay['longest']:,g} s, so "
                    f"that at most {figures['peak_released']:,} leave in one period."
                )

    def top_clients(self) -> Iterator[tuple[str, list[list[str]]]]:
        """A title and a table for each leading finding that has any."""
        for label, _, figures in self.leading:
            rows = [[each["key"], f"{each['requests']:,}", _refused(each)] for each in figures["top_clients"]]
            if rows and figures["clients"] > 1:
                yield f"Most refused under {label}", [["client", "requests", "refused"], *rows]

    def as_page(self) -> str:
        """It needs no network and runs no script."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=lambda value: printable(value) if type(value) is str else value,
        )
        allowed = np.asarray(self.allowed) if self.kind == "rules" else self.leading[0].run.allowed
        requests = self._bars(self.log.traffic.times, np.add, np.ones(self.count), allowed)
        peaks = [(each, self._peaks(each)) for each in self.findings_shown]
        return environment.get_template("page.html").render(report=self, requests=requests, peaks=peaks)

    def _peaks(self, finding: Finding) -> list[list[int]]:
        times, keys, costs, _ = finding.run.traffic
        windows = TrailingWindows(times, keys, finding.run.algorithm.rate.micros)
        return self._bars(times, np.maximum, windows.totals(costs), windows.totals(costs * finding.run.kept))

    def _bars(self, times: Numbers, combine: np.ufunc, offered: Numbers, admitted: Numbers) -> list[list[int]]:
        """Both series, in equal stretches of the whole log's time."""
        first, last = self.log.traffic.times[[0, -1]]
        bins = ((times - first) / (last - first + 1) * _BINS).astype(np.intp)
        bars = np.zeros((2, _BINS), np.int64)
        for heights, values in zip(bars, (offered, admitted), strict=True):
            combine.at(heights, bins, values.astype(np.int64, copy=False))
        return [heights.tolist() for heights in bars]


def _refused(figures: dict[str, Any]) -> str:
    return f"{figures['refused']:,} ({share(figures['refused'], figures['requests'])})"


def _clients(figures: dict[str, Any]) -> str:
    return f"{figures['clients_affected']:,} of {figures['clients']:,}"


def _part_of_requests(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} requests ({share(part, whole)})"


def share(part: float, whole: float = 1) -> str:
    percent = 100 * part / whole
    if 0 < percent < 0.01:
        return "<0.01%"
    decimals = 2 if percent < 10 or 99.9 < percent < 100 else 1
    return f"{percent:,.{decimals}f}".rstrip("0").rstrip(".") + "%"
