"""Takes the examples out of a request to optimise, in a worker, since they would hold up the server."""

import json
from typing import Any

from opserve.codecs.json_errors import explain_json_error
from opserve.errors import BadRequest
from opserve.ipc.messages import SplitExamples


def split_examples(job: SplitExamples) -> dict[str, Any]:
    try:
        body = json.loads(job.body.read_bytes().strip() or b"{}")
    except (ValueError, RecursionError) as error:
        raise BadRequest(explain_json_error("The body", error), code="invalid_json") from None
    if not isinstance(body, dict):
        raise BadRequest('The body must be a JSON object such as {"precision": "int8"}.', code="invalid_json")
    examples = body.pop("examples", None)
    if not isinstance(examples, list | None):
        message = '"examples" must be a list of /infer bodies, such as [{"inputs": {"x": [[1, 2]]}}].'
        raise BadRequest(message, code="invalid_examples")
    if examples:
        with job.examples.open("w") as file:
            file.writelines(json.dumps(example) + "\n" for example in examples)
    return body
