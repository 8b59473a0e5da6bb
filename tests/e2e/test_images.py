"""Images under Ray Serve, where an engine's replica fetches pixels from the tokenizer service."""

from tests.support.http import Api
from tests.support.oracle import assert_close
from tests.support.pictures import user
from tests.support.seeing import picture, seeing_oracle
from tests.support.serving import Scrape


def test_each_image_gets_its_own_numbers_from_one_run_of_the_tower(server):
    api, oracle = Api(server.url, "seeing"), seeing_oracle("smolvlm")
    asked = [(picture(seed), text) for seed in (20, 21) for text in ("Snow?", "Coal?")]
    before = Scrape(api).total("engine_encoded_images_total")
    reply = api.post(
        "/v1/choices", items=[{"messages": [user(*own)]} for own in asked], choices=[[5]]
    )
    assert_close(
        [result["choices"][0]["logprob"] for result in reply["data"]],
        [oracle.distributions(oracle.ask(*own))[-1, 5] for own in asked],
    )
    assert Scrape(api).total("engine_encoded_images_total") == before + 2
