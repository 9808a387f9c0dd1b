"""Prints docs/errors.md from the table of error codes."""

from opserve.http.error_codes import BY_TOPIC, ErrorCode, Place

HEADING = """# Error codes

An [error](inference.md#errors) has a `code`, and so has each of its `problems`. A code keeps its meaning in
later releases, which may add others. `make docs` writes this page from `service/opserve/http/error_codes.py`.

| Appears as | Meaning |
|---|---|
| A number | The code of an error reply with that HTTP status. Triton's load route gives 400 in place of 422 |
| error | A problem that makes a model, a spec, a setting or a run fail |
| warning | A problem that does not: a model with only warnings is served |
| model state | Only its message shows, as the `error` of a model in the [state](models.md#states) `failed` |
| client | [`opserve.Client`](client.md#errors) raises it itself |
| start-up | The server or a command stops with it |"""


def section(topic: str, codes: dict[str, ErrorCode]) -> str:
    rows = [f"| `{code}` | {shown(entry.places)} | {entry.meaning} |" for code, entry in codes.items()]
    return "\n".join([f"## {topic}", "", "| Code | Appears as | Meaning |", "|---|---|---|", *rows])


def shown(places: tuple[Place, ...]) -> str:
    return ", ".join(map(str, places))


if __name__ == "__main__":
    print(HEADING, *(section(topic, codes) for topic, codes in BY_TOPIC.items()), sep="\n\n")
