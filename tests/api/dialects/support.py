import numpy as np

from tests.support.http import strict_json
from tests.support.oracle import assert_close, distributions

PROMPT = "The wren sings at"


def events(api, path, **fields):
    """The events of a stream that, unlike OpenAI's, has no closing `[DONE]`."""
    response = api.send(path, **fields)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, rest = response.text.split("\n\n")
    assert rest == ""
    return [strict_json(frame.removeprefix("data: ")) for frame in frames]


def rows_for(model, prompt_ids, generated_ids):
    """The oracle's distribution at each generated token."""
    return distributions(model, [*prompt_ids, *generated_ids])[len(prompt_ids) - 1 : -1]


def best_ids(row, count):
    return np.argsort(-row, kind="stable")[:count].tolist()


def assert_best(alternatives, row, count):
    """`alternatives` are objects with `id` and `logprob`."""
    assert [other["id"] for other in alternatives] == best_ids(row, count)
    assert_close([other["logprob"] for other in alternatives], row[best_ids(row, count)])
