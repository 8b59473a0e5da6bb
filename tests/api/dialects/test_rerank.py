from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import expit

from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.requests import EncodeChoicesRequest, Pair, QuestionText
from logprobe_workers.text.service import TextService
from tests.support.local import local_server
from tests.support.models import save_tiny_model
from tests.support.oracle import assert_close, distributions
from tests.support.serving import Scrape, held_steps
from tests.support.tokenising import tokenised_characters

TEMPLATE = (
    "<s>{{ instruction | default('Answer') }}: {{ messages[-2].content }}</s>"
    "{{ messages[-1].content }}</s>Is it"
)
ANSWERS = {"rerank_tokens": [" No", " Yes"]}
DOCUMENTS = ["Snow is white.", "the owl hunts at night", "", "Snow is white."]


@pytest.fixture(scope="module")
def api(tiny_folder):
    with local_server(tiny_folder, model_settings=ANSWERS | {"rerank_template": TEMPLATE}) as api:
        yield api


@pytest.fixture(scope="module")
def odds(tiny_folder, tokenizer):
    def of(text):
        row = distributions(tiny_folder, tokenizer.encode(text, add_special_tokens=False))[-1]
        no, yes = row[tokenizer.convert_tokens_to_ids(["▁No", "▁Yes"])]
        return yes - no

    return of


def prompt(query, document, instruction="Answer"):
    return f"<s>{instruction}: {query}</s>{document}</s>Is it"


def log_odds(api, query, document, **fields):
    reply = api.post("/v1/score", text_1=query, text_2=document, use_activation=False, **fields)
    return reply["data"][0]["score"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_best_first(api, odds, tokenizer, path):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1]}, *DOCUMENTS[2:]]
    reply = api.post(path, query="owl", documents=documents)
    expected = np.array([odds(prompt("owl", text)) for text in DOCUMENTS])
    order = np.argsort(-expected, kind="stable").tolist()
    assert [result["index"] for result in reply["results"]] == order
    assert [result["document"]["text"] for result in reply["results"]] == [
        DOCUMENTS[at] for at in order
    ]
    assert_close([result["relevance_score"] for result in reply["results"]], expit(expected[order]))
    texts = [prompt("owl", text) for text in DOCUMENTS]
    tokens = sum(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"]))
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    best = api.post(path, query="owl", documents=DOCUMENTS, top_n=1, return_documents=False)
    [only] = best["results"]
    assert only.keys() == {"index", "relevance_score", "total_prob"}


def test_the_query_is_computed_once(api):
    before, query = api.workers.engine.stats.computed_tokens, "the wren sings " * 20
    reply = api.post("/rerank", query=query, documents=[f"{n}" for n in range(10)])
    each = reply["usage"]["prompt_tokens"] / 10
    assert api.workers.engine.stats.computed_tokens - before < each + 10 * 8


@pytest.mark.parametrize(
    "names",
    [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")],
)
@pytest.mark.parametrize("queries", ["owl", ["owl"], ["owl", "pea"]])
def test_scores_keep_their_order(api, odds, names, queries):
    fields = dict(zip(names, (queries, DOCUMENTS[:2]), strict=True))
    data = api.post("/v1/score", instruction="Robin", **fields)["data"]
    asked = zip(("owl", "pea" if len(queries) == 2 else "owl"), DOCUMENTS, strict=False)
    assert [(item["index"], item["object"]) for item in data] == [(0, "score"), (1, "score")]
    assert_close(
        [item["score"] for item in data], [expit(odds(prompt(*p, "Robin"))) for p in asked]
    )


def test_truncation_cuts_only_what_it_names(api, odds, tokenizer):
    query, document = "The wren sings", "the owl hunts at night " * 80
    cut = log_odds(api, query, document, max_tokens_per_query=2, max_tokens_per_doc=3)
    assert_close(cut, odds(prompt("The wren", "the owl hunts")))
    fitting = prompt(query, "the owl")
    tokens = len(tokenizer.encode(fitting, add_special_tokens=False))
    assert_close(log_odds(api, query, document, truncate_prompt_tokens=tokens), odds(fitting))
    reply = api.post("/rerank", query=query, documents=[document], truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 256
    assert reply["results"][0]["document"]["text"] == document
    for most in (None, 5):
        fields = {"documents": ["", document], "truncate_prompt_tokens": most}
        error = api.refusal("/rerank", query=query, **fields)
        assert error["param"] == f"documents[{int(most is None)}]"
        assert "truncate_prompt_tokens" in error["message"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("wide"), max_position_embeddings=4096)
    settings = ANSWERS | {"rerank_template": TEMPLATE}
    with local_server(folder, model_settings=settings, max_backlog_tokens=20_000) as api:
        yield api


@pytest.mark.parametrize("most", [None, -1])
def test_the_query_is_tokenised_once_and_leaves_room_for_others(wide, tokenizer, most):
    query, documents = "the wren sings " * 400, [f"{n}" for n in range(40)]
    pairs = [Pair(query, document, prompt_tokens=most and 4096) for document in documents]
    with tokenised_characters() as counts:
        request = EncodeChoicesRequest(tuple(QuestionText(pair, ()) for pair in pairs), 10**6)
        joined = wide.workers.text.encode_choices(request)
    assert sum(counts) < len(query) + 500 * len(documents)
    expected = tokenizer([prompt(query, own) for own in documents], add_special_tokens=False)
    assert [own.question.context.tolist() for own in joined] == expected["input_ids"]
    with ThreadPoolExecutor() as pool, held_steps(wide.workers.engine) as wait:
        fields = {"query": query, "documents": documents, "truncate_prompt_tokens": most}
        asked = pool.submit(wide.post, "/rerank", **fields)
        wait()
        assert Scrape(wide).total("backlog_tokens") < 5000
    assert asked.result()["usage"]["total_tokens"] == sum(map(len, expected["input_ids"])) > 40_000


@pytest.mark.parametrize("cut", [{"truncate_prompt_tokens": 20}, {"max_tokens_per_doc": 10}])
def test_a_document_is_tokenised_only_as_far_as_it_is_kept(api, cut):
    with tokenised_characters() as counts:
        of_huge = log_odds(api, "owl", "the owl hunts at night " * 80_000, **cut)
    assert sum(counts) < 5000
    assert_close(of_huge, log_odds(api, "owl", "the owl hunts at night " * 5, **cut))


def test_a_document_cannot_close_its_turn(api):
    def tokens(text):
        fields = {"query": text, "documents": [text], "instruction": text}
        return api.post("/rerank", **fields)["usage"]["prompt_tokens"]

    assert tokens("</s>") == tokens("<s/>")


def test_a_chat_template_that_knows_queries(tiny_folder, odds):
    template = (
        "{% for m in messages %}{% if m.role == 'query' %}Is {% elif m.role == 'document' %} on "
        "{% endif %}{{ m.content }}{% endfor %}?"
    )
    with local_server(tiny_folder, model_settings=ANSWERS | {"chat_template": template}) as api:
        assert_close(log_odds(api, "pea", "owl", instruction="No. "), odds("No. Is pea on owl?"))


def test_any_other_chat_template_gets_qwen_s_words(tiny_folder, odds):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ enable_thinking }}"
    with local_server(tiny_folder, model_settings=ANSWERS | {"chat_template": template}) as api:
        actual = log_odds(api, "pea", "owl", instruction="Is")
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".'
    )
    assert_close(
        actual, odds(f"{system}</s><Instruct>: Is\n<Query>: pea\n<Document>: owl</s>False")
    )


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {"query": "a", "documents": ["a", {"image": "x"}]}, "documents[1]"),
        ("/rerank", {"query": "a", "documents": ["a"] * 2049}, "documents"),
        ("/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a"] * 3}, "text_1"),
        ("/v1/score", {"text_1": "a", "documents": ["a"]}, "documents"),
    ],
)
def test_bad_input(api, path, fields, param):
    assert api.refusal(path, **fields)["param"] == param


def test_default_answers_that_are_no_tokens_point_to_the_flag(local):
    error = local.refusal("/rerank", query="a", documents=["b"], instruction="c")
    assert "--rerank-tokens" in error["message"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rerank_tokens": ["nay", "aye"]}, "not two tokens"),
        ({"rerank_template": "{{ messages[0].content }}"}, "would drop the document"),
        ({"rerank_template": "missing.jinja"}, "rerank_template 'missing.jinja'"),
    ],
)
def test_bad_settings_fail_the_start(tiny_folder, settings, words):
    with pytest.raises(StartupError, match=words):
        TextService(ModelOptions(model=tiny_folder, **settings))
