"""The Markdown report. It is written anew at every change, so that a killed check leaves one too."""

import platform
import re
import shlex
from datetime import datetime, timezone
from importlib import metadata
from itertools import groupby

PACKAGES = "torch triton lightning numba numpy torch-optimi pytorch_optimizer timm bitsandbytes"
PASSED, SKIPPED = "passed", "skipped"
_TOO_LATE = "FAILED: out of time"
_END = 150  # lines of a failed part's output


class Report:
    def __init__(self, path, rehearsal):
        self.path = path
        self.title = "Rehearsal of the GPU check, on a CPU" if rehearsal else "GPU check"
        self.setting = f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC. {_versions()}."
        self.parts, self.results, self.outcomes = [], {}, {}
        self.stopped = ""  # why the check ended early

    def expect(self, parts):
        self.parts += parts
        for part in parts:
            self.results[part.title] = f"{SKIPPED}: {part.skipped}" if part.skipped else "not started"
        self.write()

    def begin(self, part):
        self.results[part.title] = "started, and did not end"
        self.write()

    def end(self, part, outcome):
        self.outcomes[part.title], self.results[part.title] = outcome, _judge(part, outcome)
        self.write()
        return self.results[part.title]

    def stop(self, reason):
        self.stopped = reason
        self.write()

    def _with_result(self, start):
        return [title for title, result in self.results.items() if result.startswith(start)]

    @property
    def passed(self):
        return not self.stopped and 0 < len(self._with_result((PASSED, SKIPPED))) == len(self.parts)

    def verdict(self):
        passed, skipped = self._with_result(PASSED), self._with_result(SKIPPED)
        others = [title for title in self.results if title not in passed + skipped]
        counts = f"Parts: {len(passed)} passed, {len(skipped)} skipped, {len(others)} did not pass"
        counts += f" ({'; '.join(others)})." if others else "."
        advice = ' To allow more time, pass ARGS="--seconds=900".' if self._with_result(_TOO_LATE) else ""
        return self.stopped or counts + advice

    def write(self):
        rows = ["| Part | Result | Seconds |", "|---|---|---|"]
        for title, result in self.results.items():
            seconds = f"{self.outcomes[title].seconds:.0f}" if title in self.outcomes else ""
            rows.append(f"| {title} | {result} | {seconds} |")
        blocks = [f"# {self.title}", f"**{self.verdict()}**", self.setting, "\n".join(rows)]
        for part in self.parts:
            if part.title in self.outcomes:
                blocks += _section(part, self.outcomes[part.title], self.results[part.title])
        self.path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _judge(part, outcome):
    if outcome.interrupted:
        return "interrupted"
    if outcome.code is None:
        return _TOO_LATE
    if outcome.code:
        return f"FAILED: exit status {outcome.code}"
    if part.must_say not in outcome.output:
        return f'FAILED: it did not say "{part.must_say}"'
    return PASSED


def _section(part, outcome, result):
    lines = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", outcome.output).splitlines()  # without terminal codes
    blocks = [f"## {part.title}", *part.notes, _fenced([shlex.join(["python", *part.arguments])])]
    results = (line for line in lines if re.match(part.results, line))
    for is_table, group in groupby(results, lambda line: line.startswith("|")):
        blocks.append(("\n".join if is_table else _fenced)(group))
    if result != PASSED:
        blocks += [f"{result}. Its output ends:", _fenced(line[:400] for line in lines[-_END:])]
    return blocks


def _fenced(lines):
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _versions():
    found = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    for name in PACKAGES.split():
        found += [f"{name} {each.version}" for each in metadata.distributions(name=name)][:1]
    return ", ".join(found)
