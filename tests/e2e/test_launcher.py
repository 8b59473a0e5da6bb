import httpx

from tests.support.models import GPT2


def test_the_printed_request_works_without_a_key(server):
    program, url, flag, body = server.printed_request()
    assert (program, flag) == ("curl", "-d")
    headers = {"content-type": "application/x-www-form-urlencoded"}  # as curl sends with -d
    reply = httpx.post(url, content=body, headers=headers, timeout=300, trust_env=False).json()
    assert reply["model"] == GPT2
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == 1
