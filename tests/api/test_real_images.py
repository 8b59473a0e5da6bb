"""SmolVLM with its real weights, in one tile a picture: the `openai` client, and docs/images.md."""

import json
import math

import openai
import pytest
from PIL import Image, ImageDraw

from loadtest.images import MODEL, link_with_longest_edge
from logprobe_workers.text import pairs
from tests.api.test_manual import IMAGES, examples, run_against
from tests.docs.pages import blocks
from tests.support.local import local_server
from tests.support.oracle import assert_close
from tests.support.pictures import user


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = link_with_longest_edge(MODEL, tmp_path_factory.mktemp("smolvlm"), 512)
    entry = {"served_model_name": MODEL, "max_model_len": 256, "cache_slots": 512}
    with local_server(folder, model_settings=entry) as api:
        yield api


def test_it_reads_drawn_digits_and_picks_a_drawn_shape_s_colour(server):
    draw = ImageDraw.Draw(picture := Image.new("RGB", (512, 512), "white"))
    draw.rectangle((146, 40, 366, 260), "blue")
    draw.text((110, 330), "8352", "black", font_size=130)
    before = server.workers.engine.stats.encoded_images
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        asked = [user(picture, "What number is written?")]
        [reply] = client.chat.completions.create(
            model=MODEL, messages=asked, logprobs=True, temperature=0, max_tokens=6
        ).choices
        body = {"messages": [user(picture, "What colour is the square?")]}
        body["choices"] = ["Red", "Green", "Blue", "Yellow"]
        [answer] = client.post("/choices", body=body, cast_to=object)["data"]
    digits = [entry for entry in reply.logprobs.content if entry.token.isdigit()]
    assert [entry.token for entry in digits] == list("8352")
    assert all(math.exp(entry.logprob) > 0.5 for entry in digits)
    assert (answer["best_text"], answer["choices"][2]["relative_prob"] > 0.9) == ("Blue", True)
    assert server.workers.engine.stats.encoded_images == before + 1


def test_rerank_scores_the_answers_after_the_space_that_the_template_writes(server):
    fields = {"queries": "Snow", "documents": "It is white.", "instruction": "Colours"}
    [pair] = server.post("/v1/score", use_activation=False, **fields)["data"]
    asked = user(pairs._USER.format("Colours", "Snow", "It is white."))
    messages = [{"role": "system", "content": pairs._SYSTEM}, asked]
    [answer] = server.post("/v1/choices", messages=messages, choices=[" no", " yes"])["data"]
    no, yes = (choice["logprob"] for choice in answer["choices"])
    assert_close(pair["score"], yes - no)


def test_the_manual_s_examples_run(server, tmp_path):
    label, row, digits = (run_against(server, tmp_path, *own) for own in examples(IMAGES))
    assert ("text", label) in blocks(IMAGES)
    assert json.loads(row)["logprobe"]["label"] == "Red"
    assert "4071" in "".join(line.rpartition(" ")[0] for line in digits.splitlines())
