"""The client's reranking, against eager transformers."""

import numpy as np
import pandas as pd
import pytest

import logprobe
from tests.client.support import ids_of
from tests.support.oracle import assert_close, distributions, hf_tokenizer

TEMPLATE = "<s>{{ instruction }}: {{ messages[-2].content }} {{ messages[-1].content }} Is it"


@pytest.fixture(scope="module")
def model(tiny_folder):
    options = {"rerank_tokens": [" No", " Yes"], "rerank_template": TEMPLATE, "batch_size": 2}
    with logprobe.load(tiny_folder, device="cpu", cache_slots=512, threads=1, **options) as model:
        yield model


def test_documents_come_best_first_with_their_prompts(model, tiny_folder):
    documents = pd.Series(["Snow is white.", "the owl hunts", "Thé 林", "a pea"], list("wxyz"))
    prompts = [f"<s>Answer: owl {document} Is it" for document in documents]
    answers = hf_tokenizer(tiny_folder).convert_tokens_to_ids(["▁No", "▁Yes"])
    rows = [distributions(tiny_folder, ids_of(tiny_folder, prompt))[-1] for prompt in prompts]
    no, yes = np.exp(rows)[:, answers].T
    order = np.argsort(no / yes)
    assert order.tolist() != [0, 1, 2, 3]

    ranked = model.rerank("owl", documents, instruction="Answer", return_prompts=True)
    frame = ranked.to_frame()
    assert frame["index"].tolist() == order.tolist()
    assert frame.document.equals(documents.iloc[order])
    assert_close(frame.relevance_score, (yes / (yes + no))[order])
    assert_close([frame.log_odds, np.log(frame.total_prob)], np.log([yes / no, yes + no])[:, order])
    # The tokenizer puts a space after a special token, and the model read that too.
    assert frame.prompt.tolist() == [prompts[at].replace("<s>", "<s> ") for at in order]
    [best] = model.rerank("owl", documents, instruction="Answer", top_n=1)
    assert (best.index, best.prompt) == (order[0], None)


def test_a_long_document_is_named_or_cut(model):
    documents = ["a", "b", "a " * 300]
    with pytest.raises(logprobe.InputError, match=r"^`documents\[2\]`: .* with `document` it"):
        model.rerank("owl", documents)
    ranked = model.rerank("owl", documents[2:], max_tokens_per_doc=2, return_prompts=True)
    assert ranked[0].prompt.endswith("owl a a Is it")
