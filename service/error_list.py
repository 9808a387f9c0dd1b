"""Prints docs/errors.md from the table of error codes."""

from opserve.http.error_codes import BY_TOPIC, ErrorCode, Place

HEADING = """# Error codes

Use this page to look up the `code` of an [error](inference.md#errors), or of one of its `problems`. For
example, a request for a model that does not exist gets a 404 whose body has `"code": "unknown_model"`.
Programs can rely on a code, because it keeps its meaning in later releases, though those may add new ones.

`make docs` writes this page from `service/opserve/http/error_codes.py`. In the tables below, the middle
column says where you can meet each code:

| Appears as | Meaning |
|---|---|
| A number | It is the code of an error reply with that HTTP status. Triton's load route gives 400 for 422 |
| error | It is the code of a problem that makes a model, a spec, a setting or a run fail |
| warning | It is the code of a problem that makes nothing fail. A model with only warnings is served |
| model state | You see only its message, as the `error` in a model's [description](models.md#states) |
| client | [`opserve.Client`](client.md#errors) raises it without having got it from a server |
| start-up | The server or a command stops with this error |"""


def section(topic: str, codes: dict[str, ErrorCode]) -> str:
    rows = [f"| `{code}` | {shown(entry.places)} | {entry.meaning} |" for code, entry in codes.items()]
    return "\n".join([f"## {topic}", "", "| Code | Appears as | Meaning |", "|---|---|---|", *rows])


def shown(places: tuple[Place, ...]) -> str:
    return ", ".join(map(str, places))


if __name__ == "__main__":
    print(HEADING, *(section(topic, codes) for topic, codes in BY_TOPIC.items()), sep="\n\n")
