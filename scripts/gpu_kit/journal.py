"""What a report's folder remembers: a line of JSON for each case, written as the case ends, and the log."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from hlocc.support.frozen import frozen
from scripts.gpu_kit.cases import Figures, Outcome

RESULTS, LOG = "results.jsonl", "log.txt"
MESSAGE_CHARACTERS = 400
OUTPUT_CHARACTERS = 60_000  # Of one case.
LOG_BYTES = 12 << 20  # A fault that every case shares must not make the log too large to bring home.


@frozen
class Result:
    step: str
    case: str
    status: str
    message: str
    seconds: float
    figures: Figures
    gpu: str
    rehearsal: bool


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results: dict[tuple[str, str], Result] = {}  # The latest for each step and case.
        if (folder / RESULTS).exists():
            for line in (folder / RESULTS).read_text().splitlines():
                with suppress(json.JSONDecodeError):  # A run that was killed may have left half a line.
                    result = Result(**json.loads(line))
                    self.results[result.step, result.case] = result

    def record(self, step: str, case: str, outcome: Outcome, gpu: str, rehearsal: bool) -> Result:
        message = " ".join(outcome.message.split())[:MESSAGE_CHARACTERS]
        result = Result(step, case, outcome.status, message, round(outcome.seconds, 2), outcome.figures, gpu, rehearsal)
        self.results[step, case] = result
        with (self.folder / RESULTS).open("a") as file:
            separator = "\n" if file.tell() else ""  # It comes first, to end half a line too.
            file.write(separator + json.dumps(asdict(result)))
        self.log(f"{step}/{case}", outcome)
        return result

    def log(self, title: str, outcome: Outcome) -> None:
        text = "\n".join(filter(None, [outcome.message, outcome.output.rstrip()]))
        with (self.folder / LOG).open("a", encoding="utf-8") as file:
            if text and file.tell() < LOG_BYTES:
                file.write(f"=== {title}: {outcome.status} in {outcome.seconds:.1f} s\n{text[-OUTPUT_CHARACTERS:]}\n")
