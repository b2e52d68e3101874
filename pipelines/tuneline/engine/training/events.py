"""What happens during training, written to a JSON Lines file as it happens."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tuneline import storage
from tuneline.console import say
from tuneline.devices import processes


class EventLog:
    """It starts from the events of a checkpoint, so steps that were lost leave no trace in the file."""

    def __init__(
        self, path: Path, listener: Callable[[dict[str, Any]], None], earlier: Sequence[dict[str, Any]]
    ) -> None:
        """Only the first process calls its `listener`."""
        self.path, self.listener = path, listener
        self.events = [{"event": "log"} | event for event in earlier]  # the Trainer of 0.2.0 stored only that kind
        processes.once(lambda: storage.write_text(path, "".join(json.dumps(event) + "\n" for event in self.events)))

    def start(self, step: int, total: int) -> None:
        if processes.rank() == 0:
            self.listener({"event": "start", "step": step, "total": total, "earlier": self.events})
        if step:
            say(f"  resuming from step {step:,} of {total:,}")
            self.add("resume", step)

    def add(self, event: str, step: int, **values: float) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no others
        self.add_as_it_is(event, step, finite)

    def add_as_it_is(self, event: str, step: int, fields: dict[str, Any]) -> None:
        self.events.append({"event": event, "time": round(time.time(), 3), "step": step} | fields)
        if processes.rank() == 0:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.events[-1]) + "\n")
            self.listener(self.events[-1])

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        chosen = (event for event in self.events if event["event"] == kind)
        return [{name: value for name, value in event.items() if name not in ("event", "time")} for event in chosen]
