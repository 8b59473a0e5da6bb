"""429, deadlines, hang-ups, logs and metrics, with the engine held inside a step."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from logprobe_workers.messages.errors import RequestError
from serve_app.api.routes import endpoints
from serve_app.settings import Settings
from tests.support.local import local_server
from tests.support.server import wait_until
from tests.support.serving import Scrape, held_steps, open_request

ROUTE = "/v1/completions"
LONG = {"prompt": [5, 6, 7], "max_tokens": 250, "ignore_eos": True}
TIMED = {"request_timeout": 60, "skips_time": True}


@pytest.fixture(scope="module")
def narrow(tiny_folder):
    with local_server(tiny_folder, max_backlog_requests=2, max_backlog_tokens=100) as api:
        yield api


def wait_for_backlog(api, name, value):
    wait_until(lambda: Scrape(api).total(f"backlog_{name}") == value, what=f"{value} {name}")


def past_the_deadline(api, *replies):
    """Moves the server's clock on until these futures are done."""
    wait_until(lambda: api.server.skip(60) or all(reply.done() for reply in replies))
    return [reply.result() for reply in replies]


def test_a_full_backlog_answers_429_on_every_route_and_then_recovers(narrow):
    with ThreadPoolExecutor() as pool, held_steps(narrow.workers.engine):
        admitted = [pool.submit(narrow.send, ROUTE, prompt=[5, 6]) for _ in range(2)]
        wait_for_backlog(narrow, "requests", 2)
        message = narrow.refusal(ROUTE, 429, prompt="The", stream=True)["message"]
        for endpoint in endpoints(Settings()):
            if endpoint.method == "POST":
                response = narrow.http.post(endpoint.paths[0], content=b"not even read")
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                error = RequestError(message, status=429, code="backlog_full")
                assert response.json() == endpoint.format_error(error)
        assert narrow.http.get("/health").status_code == 200
    assert [reply.result().status_code for reply in admitted] == [200, 200]
    wait_for_backlog(narrow, "requests", 0)
    assert narrow.send(ROUTE, prompt="The").status_code == 200


def test_a_job_over_the_token_bound_runs_alone_and_others_are_not_tokenised(narrow):
    with ThreadPoolExecutor() as pool, held_steps(narrow.workers.engine):
        large = pool.submit(narrow.send, ROUTE, prompt=[9] * 150)
        wait_for_backlog(narrow, "tokens", 150)
        calls = narrow.workers.tokenizer_calls
        assert "100 tokens" in narrow.refusal(ROUTE, 429, prompt=[5])["message"]
        narrow.refusal(ROUTE, 429, prompt="The")
        narrow.refusal("/v1/choices", 429, prompt="The", choices=[" wren"])
        assert narrow.workers.tokenizer_calls == calls
    assert large.result().status_code == 200
    wait_for_backlog(narrow, "tokens", 0)


@pytest.mark.parametrize("bound", [{"max_backlog_requests": 1}, {"max_backlog_tokens": 3}])
def test_with_wait_when_full_requests_wait_for_room_or_their_deadline(tiny_folder, bound):
    with local_server(tiny_folder, wait_when_full=True, **TIMED, **bound) as api:
        with ThreadPoolExecutor(9) as pool:
            with held_steps(api.workers.engine):
                late = [pool.submit(api.send, ROUTE, prompt=[5, 6, 7]) for _ in range(3)]
                wait_for_backlog(api, "tokens", 3)
                assert [reply.status_code for reply in past_the_deadline(api, *late)] == [503] * 3
                asked = [pool.submit(api.send, ROUTE, prompt=[5, 6, n]) for n in range(9)]
                wait_for_backlog(api, "tokens", 3)
            assert [reply.result().status_code for reply in asked] == [200] * 9
        wait_for_backlog(api, "requests", 0)
        wait_for_backlog(api, "tokens", 0)


def test_bad_requests_give_their_places_back(narrow):
    for _ in range(3):
        narrow.refusal(ROUTE, prompt=[])
    wait_for_backlog(narrow, "requests", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_the_work_within_a_step(narrow, stream):
    engine = narrow.workers.engine
    steps, hang_ups = engine.stats.steps, Scrape(narrow).total("requests_total", status="499")
    with held_steps(engine, after=3) as until_held:
        with open_request(narrow, ROUTE, **LONG, stream=stream):
            until_held()
        wait_for_backlog(narrow, "requests", 0)
    wait_until(lambda: engine.stats.requests == 0)
    assert engine.stats.steps - steps <= 4
    assert engine.stats.pinned_slots == 0
    assert Scrape(narrow).total("requests_total", status="499") == hang_ups + 1


def test_the_deadline_is_a_503_or_an_error_event_and_frees_the_work(tiny_folder):
    with local_server(tiny_folder, **TIMED) as api, ThreadPoolExecutor() as pool:
        engine = api.workers.engine
        with held_steps(engine, after=2):
            with api.http.stream("POST", ROUTE, json=LONG | {"stream": True}) as streamed:
                api.server.skip(60)  # the headers have come with the first token
                streamed.read()
            [refusal] = past_the_deadline(api, pool.submit(api.refusal, ROUTE, 503, **LONG))
            assert refusal["code"] == "deadline_exceeded"
        *tokens, error, done, _ = streamed.text.split("\n\n")
        assert (streamed.status_code, done) == (200, "data: [DONE]")
        assert tokens
        assert json.loads(error.removeprefix("data: "))["error"]["code"] == "deadline_exceeded"
        wait_until(lambda: engine.stats.requests == 0)
        assert engine.stats.steps <= 4
        assert Scrape(api).total("requests_total", route=ROUTE, status="503") == 2


def test_metrics_agree_with_the_replies(narrow):
    before = Scrape(narrow)
    fields = {"prompt": list(range(300, 340)), "max_tokens": 2}
    usages = [narrow.post(ROUTE, **fields)["usage"] for _ in range(2)]
    usages += [narrow.chunks(ROUTE, **fields, stream_options={"include_usage": True})[-1]["usage"]]
    narrow.refusal(ROUTE, prompt=[])
    narrow.http.get("/no/such/secret")
    after = Scrape(narrow)

    def rise(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    assert rise("requests_total", route=ROUTE, status="200") == 3
    assert rise("requests_total", route=ROUTE, status="400") == 1
    assert rise("requests_total", route="other", status="404") == 1
    assert rise("request_seconds_count", route=ROUTE) == 3
    assert rise("first_token_seconds_count") == 1
    assert rise("prompt_tokens_total") == 120
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert rise("cached_tokens_total") == cached >= 78


def test_logs_have_request_ids_and_no_prompts(narrow, caplog):
    caplog.set_level(logging.INFO, "serve_app")
    answered = narrow.send(ROUTE, prompt="kingfisher")
    refused = narrow.send("/v1/choices", prompt="kingfisher", choices=["kingfisher"] * 2)
    narrow.http.get("/kingfisher?prompt=kingfisher", headers={"x-request-id": b"a b\t\xff"})
    narrow.http.get("/health")
    narrow.http.get("/v1/models")
    wait_until(lambda: "/v1/models" in caplog.text)
    lines = [record.getMessage() for record in caplog.records if "serve_app" in record.name]
    assert [(line.split()[:2], line.split()[-1]) for line in lines[:-1]] == [
        ([ROUTE, "200"], f"id={answered.headers['x-request-id']}"),
        (["/v1/choices", "400"], f"id={refused.headers['x-request-id']}"),
        (["other", "404"], "id=a%20b%09%FF"),
    ]
