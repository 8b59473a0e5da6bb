"""Clients that keep a server busy while a test disturbs it, and check all that they get."""

import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.models import CORPUS
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs
from tests.support.server import wait_until

SCORING = {"echo": True, "logprobs": 1, "max_tokens": 0}
STREAM_TOKENS = 250


def random_ids(seed, length):
    return random.Random(seed).choices(range(3, 500), k=length)


def check_scores(folder, prompts, reply):
    assert [choice["index"] for choice in reply["choices"]] == list(range(len(prompts)))
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        ids = hf_tokenizer(folder).encode(prompt) if isinstance(prompt, str) else prompt
        assert_close(choice["logprobs"]["token_logprobs"][1:], token_logprobs(folder, ids))


@contextmanager
def scoring_load(api, folder, clients=3):
    """Scores texts without pause. Afterwards every reply must be a 200 with the oracle's values."""
    words, seeds = " ".join(CORPUS).split(), itertools.count()
    answered, finished = [], threading.Event()

    def score():
        while not finished.wait(0.5):
            chance = random.Random(next(seeds))
            texts = [" ".join(chance.choices(words, k=12)) for _ in range(2)]
            answered.append((texts, api.send("/v1/completions", prompt=texts, **SCORING)))

    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(score) for _ in range(clients)]
        try:
            wait_until(lambda: answered, what="the first score")
            yield
            count = len(answered)
            wait_until(lambda: len(answered) > count + clients, 300, "scores after the event")
        finally:
            finished.set()
    for run in runs:
        run.result()
    for texts, response in answered:
        assert response.status_code == 200, response.text
        check_scores(folder, texts, response.json())


class Stream:
    """A long generation that has sent its first token."""

    def __init__(self, api, seed):
        fields = {"prompt": random_ids(seed, 4), "max_tokens": STREAM_TOKENS, "logprobs": 0}
        fields |= {"model": api.model, "ignore_eos": True, "stream": True}
        request = api.http.build_request("POST", "/v1/completions", json=fields)
        self._response = api.http.send(request, stream=True)
        assert self._response.status_code == 200

    def ending(self):
        """The finish reason of a whole stream, or else the code of its error event."""
        *events, done, rest = self._response.read().decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
        if "error" in last:
            return last["error"]["code"]
        tokens = sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in [*chunks, last])
        assert tokens == STREAM_TOKENS
        return last["choices"][0]["finish_reason"]
