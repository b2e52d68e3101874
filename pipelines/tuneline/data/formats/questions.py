"""Rows of any chat stage as prompts to answer, each with the answer that is expected."""

from collections.abc import Iterator
from typing import Any

from tuneline.data.formats.rows import Row


def questions_in(row: Row) -> Iterator[Row]:
    """A conversation has one for each reply, unless a column holds the answer: that is to the last."""
    if "prompt" in row:
        reply = None if row.get("label") == "false" else row.get("completion") or row.get("chosen")
        yield _question(row, row["prompt"], reply)
    elif "messages" in row:
        turns = row["messages"]
        first = [turn["role"] for turn in turns].index("user")
        places = [at for at, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight", 1)]
        for at in places[-1:] if "answer" in row.get("columns", ()) else places:
            if at > first:
                yield _question(row, turns[:at], turns[at])


def _question(row: Row, prompt: Any, reply: Any) -> Row:
    if isinstance(reply, dict):
        reply = reply.get("tool_calls") or reply["content"]
    context = {key: row[key] for key in ("system", "tools", "chat_template_kwargs", "origin") if key in row}
    return {"prompt": prompt, "columns": ({"answer": reply} if reply else {}) | row.get("columns", {})} | context
