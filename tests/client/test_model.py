"""The Python client, against eager transformers, served and in process."""

import asyncio
import importlib
import pickle
import pkgutil
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import logprobe
from logprobe import calls
from logprobe.scoring.words import words_of
from logprobe.transport import retries
from tests.client.support import CHAT, after, ids_of, reply_logprobs, words
from tests.support.http import free_port
from tests.support.models import CORPUS
from tests.support.oracle import assert_close, distributions, hf_tokenizer, token_logprobs
from tests.support.server import ROOT, wait_until


@pytest.fixture(scope="module")
def loaded(tiny_folder):
    with logprobe.load(tiny_folder, device="cpu", cache_slots=4096) as model:
        yield model


@pytest.fixture(params=["served", "loaded"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("context", ["", "The owl"])
def test_a_score_with_all_details(model, tiny_folder, context):
    text = " hunts 林檎" if context else "Snow is 林檎"
    score = model.score(text, context=context, top_k=3, entropy=True)
    ids, skipped = ids_of(tiny_folder, context + text), len(ids_of(tiny_folder, context))
    rows = distributions(tiny_folder, [1, *ids])[skipped:-1]
    assert score.ids.tolist() == ids[skipped:]
    assert_close(score.logprobs, after(tiny_folder, context, text))
    assert_close(score.log_likelihood, after(tiny_folder, context, text).sum())
    assert_close(score.entropy, -(np.exp(rows) * rows).sum(1))
    assert_close(score.top_logprobs, -np.sort(-rows)[:, :3])
    assert score.top_ids.tolist() == np.argsort(-rows)[:, :3].tolist()
    assert b"".join(token.bytes for token in score.tokens).decode().strip() == text.strip()
    assert [text[at] for at in score.text_offsets[-6:]] == list("林林林檎檎檎")
    for best in (top for token in score.tokens for top in token.top_logprobs):
        name = hf_tokenizer(tiny_folder).convert_ids_to_tokens(best.id) or f"token_id:{best.id}"
        assert name.startswith("<0x") or best.token == name.replace("▁", " ")


def test_lists_keep_their_order(model, tiny_folder):
    texts = [f" wren {n % 37}" for n in range(70)]
    scores = model.score(pd.Series(texts), context=(f"{n % 2}." for n in range(70)))
    assert [score.text for score in scores] == texts
    for n in (0, 33, 69):
        assert_close(scores[n].logprobs, after(tiny_folder, f"{n % 2}.", texts[n]))
    by_context = model.score(" is", context=np.array(["Snow", "coal"]))
    assert_close(by_context[1].logprobs, after(tiny_folder, "coal", " is"))
    assert model.score([]) == []


def test_a_token_that_spans_the_join_is_scored(model, tiny_folder):
    score = model.score("es it", context="The owl y")
    assert_close(score.logprobs, after(tiny_folder, "The owl", " yes it"))
    assert score.text_offsets[0] == 0


def test_a_long_context_fills_the_window(served, tiny_folder):
    ids = ids_of(tiny_folder, CORPUS[0] + " yes it")
    score = served.score(" yes it", context=CORPUS[0], window=10)
    assert_close(score.logprobs, token_logprobs(tiny_folder, [1, *ids[-9:]])[-score.token_count :])


def test_words_change_no_other_number(model, tiny_folder):
    plain, worded = (model.score(CORPUS[0], window=8, words=flag) for flag in (False, True))
    assert_close(worded.logprobs, plain.logprobs)
    assert [word.text for word in worded.words] == CORPUS[0].split()
    assert_close(sum(word.logprob for word in worded.words), plain.log_likelihood)
    [word] = model.score(" sings", context="The wren", words=True).words
    assert_close(
        [word.logprob, word.corrected_logprob], words(tiny_folder, "The wren sings")[2][1:]
    )
    first, second = model.score("The wren", start_token="none", words=True).words
    assert first == logprobe.Word("The", 0, len(ids_of(tiny_folder, "The")), None, None)
    assert model.score("林 a", start_token="none", words=True).words[0].logprob is None
    assert_close(second.logprob, after(tiny_folder, "The", " wren", opening=()).sum())


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["The", " wr", "en"], [("The", -1, -1 - 20), ("wren", -5, -5 - 40 + 20)]),
        (["a", "\n", "b"], [("a", -1, -1 - 20), ("b", -5, -5 - 40 + 20)]),
        (["a", ".\n", "b"], [("a.", -3, -3), ("b", -3, -3 - 40)]),
        ([" a", " b c", " "], [("a", -1, -1 - 20 + 10), ("b c", -2, -2 - 30 + 20)]),
        (["a", "b", ".\n"], [("ab.", -6, -6)]),
        ([" ", " ", "\n"], []),
    ],
)
def test_words_of_other_vocabularies(pieces, expected):
    offsets = np.cumsum([0, *map(len, pieces[:-1])])
    values = -np.array([1, 2, 3]), -np.array([10, 20, 30, 40])
    found = words_of("".join(pieces), offsets, [piece.encode() for piece in pieces], *values)
    assert [(word.text, word.logprob, word.corrected_logprob) for word in found] == expected


def test_conversations(model, tiny_folder):
    whole, [short] = model.score_chat(CHAT), model.score_chat([CHAT[:4]])
    assert_close(whole.turns[1].logprobs, reply_logprobs(tiny_folder, CHAT))
    assert_close(short.logprobs, reply_logprobs(tiny_folder, CHAT[:3]))
    assert whole.to_frame().groupby("message").logprob.sum().to_dict() == pytest.approx(
        {turn.message: turn.log_likelihood for turn in whole.turns}
    )


def test_choices(model, tiny_folder):
    choices = [" is", " hunts at night"]
    expected = [after(tiny_folder, "The owl", choice).sum() for choice in choices]
    answer = model.choose("The owl", choices)
    assert_close(answer.logprobs, expected)
    assert answer.best_text == choices[np.argmax(expected)]
    assert_close(model.choose(["Snow", "The owl"], choices)[1].logprobs, expected)
    assert_close(model.choose(["Snow", "The owl"], [[" a"], choices])[1].logprobs, expected)
    reply = reply_logprobs(tiny_folder, CHAT[1:3]).sum()
    for prompt in (CHAT[1:2], CHAT[1]["content"]):
        answer = model.choose(prompt, [CHAT[2]["content"]], chat=True, require_eos=True)
        assert_close(answer.logprobs, [reply])


def test_inside_an_event_loop_and_from_threads(model, tiny_folder):
    async def cell():
        return model.score("The wren")

    with ThreadPoolExecutor(3) as threads:
        scores = [asyncio.run(cell()), *threads.map(model.score, ["The wren"] * 3)]
    assert_close([score.logprobs for score in scores], [after(tiny_folder, "", "The wren")] * 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.score(""), "The text is empty"),
        (lambda m: m.score(["a", float("nan")]), "`text[1]`: The text is missing"),
        (lambda m: m.score(["a", 1.5]), "`text[1]`: A text is expected, not float"),
        (lambda m: m.score(pd.Series(["a", None], [1, 0])), "`text.iloc[1]`: The text is missing"),
        (lambda m: m.score(["a", "\ud800"]), "`text[1]`: The text has a lone surrogate"),
        (lambda m: m.score(pd.DataFrame({"text": ["a"]})), "must be a list, not DataFrame"),
        (lambda m: m.score(["a"], context=["a", "b"]), "`text` has 1 and `context` has 2"),
        (lambda m: m.score("a", start_token=None), '"auto", "none", a token or its id'),
        (lambda m: m.score("a", window=999), "`window` must be from 2"),
        (lambda m: m.score("a", stride=-1), "`stride` must be a whole number"),
        (lambda m: m.score("a", top_k=10**6), "`top_k` is 1000000"),
        (lambda m: m.score("a", tokens=False).tokens, "tokens=False"),
        (lambda m: m.choose("a", "yes"), "`choices` must be a list"),
        (lambda m: m.choose("a", []), "no choice"),
        (lambda m: m.choose(["a"] * 40 + ["a " * 300], ["b"]), "`prompt[40]`: The prompt is too"),
        (lambda m: m.score_chat([CHAT, CHAT[:2]]), "`messages[1]`: No message"),
        (lambda m: logprobe.connect(f"127.0.0.1:{free_port()}"), "No answer from"),
        (lambda m: logprobe.load(m.name, colour="red"), "`colour`"),
        (lambda m: logprobe.load(ROOT / "docs"), "no config.json"),
    ],
)
def test_bad_input_is_named(served, call, cause):
    with pytest.raises(logprobe.LogprobeError, match=re.escape(cause)):
        call(served)


class Markup(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_notebooks_show_text_as_text(served):
    text = '<img src="x"> & 🦜'
    reply = [CHAT[1], {"role": "assistant", "content": text}]
    scores = served.score([text] * 12)
    others = served.score(text, tokens=False), served.choose("a", [text]), served.score_chat(reply)
    for shown in map(Markup, (scores[0], scores, *others)):
        assert text in shown.text
        assert "img" not in shown.tags
    assert Markup(scores[0]).tags.count("span") == scores[0].token_count - 3
    assert Markup(scores).text.endswith("and 2 more results")


def test_results_become_frames_and_outlive_their_model(local):
    with logprobe.connect(local.url) as model:
        scores, answers = model.score(["The wren", "owl"]), model.choose(["a"], [" b", " c"])
    with pytest.raises(logprobe.LogprobeError, match="closed"):
        model.score("a")
    scores = pickle.loads(pickle.dumps(scores))
    assert scores.to_frame().log_likelihood.tolist() == [score.log_likelihood for score in scores]
    assert len(scores[1:].to_frame()) == 1
    assert scores[0].to_frame().logprob.tolist() == scores[0].logprobs.tolist()
    assert answers[0].to_frame().text.tolist() == [" b", " c"]
    assert answers.to_frame().best_text.tolist() == [answers[0].best_text]


def test_a_list_is_batched_and_retried_with_progress(relay, monkeypatch, capfd):
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0,))
    with logprobe.connect(relay.url, batch_size=10, concurrency=1) as model:
        monkeypatch.setattr(calls, "PROGRESS_AFTER_SECONDS", 600)
        model.score(["a", "b"])
        assert capfd.readouterr().err == ""
        monkeypatch.setattr(calls, "PROGRESS_AFTER_SECONDS", 0)
        relay.requests.clear()
        relay.intercept = lambda _: (503, {}, {}) if len(relay.requests) == 2 else None
        assert len(model.score(map(str, range(30)), tokens=False)) == 30
    assert [len(request.body["sequences"]) for request in relay.requests] == [10] * 4
    assert "30/30" in capfd.readouterr().err


def test_a_token_that_is_ruled_out_counts_as_in_json(relay, local):
    def rule_out(request):
        columns = safetensors.numpy.load(local.send(request.path, **request.body).content)
        columns["logprobs"] = np.full_like(columns["logprobs"], -np.inf)
        return 200, {"content-type": "application/octet-stream"}, safetensors.numpy.save(columns)

    with logprobe.connect(relay.url) as model:
        relay.intercept = lambda request: (
            rule_out(request) if request.path == "/v1/logprobs" else None
        )
        score = model.score("yes", tokens=False)
    assert (score.log_likelihood, score.perplexity) == (-9999, np.inf)


def test_ctrl_c_ends_the_work_and_spares_the_model(relay):
    release = threading.Event()

    def interrupt(request):
        relay.intercept = lambda _: None
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(60)

    with logprobe.connect(relay.url, batch_size=1, concurrency=1) as model:
        relay.requests.clear()
        relay.intercept = interrupt
        with pytest.raises(KeyboardInterrupt):
            model.score(map(str, range(100)), tokens=False)
        assert model.score("yes", tokens=False).token_count == 1
        release.set()
    assert len(relay.requests) <= 3


def test_a_forgotten_model_stops_its_threads(tiny_folder):
    before = set(threading.enumerate())
    logprobe.load(tiny_folder, device="cpu", cache_slots=256).score("yes")
    wait_until(
        lambda: not {t.name for t in set(threading.enumerate()) - before} & {"engine", "logprobe"}
    )


def test_load_leaves_a_project_s_workers_package_alone(tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "workers").mkdir()
    (tmp_path / "workers/__init__.py").write_text("OWNER = 'the user'")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python script.py` does
    try:
        assert importlib.import_module("workers").OWNER == "the user"
        with logprobe.load(tiny_folder, device="cpu", cache_slots=256) as model:
            assert_close(model.score("The wren").logprobs, after(tiny_folder, "", "The wren"))
        assert [name for name in sys.modules if name.split(".")[0] == "workers"] == ["workers"]
    finally:
        del sys.modules["workers"]


def test_no_submodule_shadows_a_public_name():
    submodules = {module.name for module in pkgutil.iter_modules(logprobe.__path__)}
    assert not submodules & set(logprobe.__all__)


def test_the_import_is_light(local):
    program = (
        f"import logprobe, sys; logprobe.connect({local.url!r}).score('yes');"
        "print(*sys.modules.keys() & {'ray', 'torch', 'transformers', 'pandas', 'httpx'})"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("httpx\n", "")


@pytest.mark.parametrize("arguments", [{"url": "127.0.0.1:80000"}, {"concurrency": None}])
def test_what_cannot_be_connected_with_is_named(local, arguments):
    with pytest.raises(logprobe.LogprobeError, match=next(iter(arguments))):
        logprobe.connect(**{"url": local.url} | arguments)


def test_a_series_index_is_kept(served, tiny_folder):
    frame = pd.DataFrame({"text": ["yes", "The owl", "a pea", "The owl", "wren"]}).iloc[
        [4, 1, 3, 0]
    ]
    expected = pd.Series(
        {at: after(tiny_folder, "", text).sum() for at, text in frame.text.items()}
    )
    scores = served.score(frame.text)
    frame["ll"] = scores.to_frame().log_likelihood
    assert_close(frame.ll.tolist(), expected.tolist())
    assert served.score(frame.text[:0]).to_frame().log_likelihood.empty
    assert scores[2:].to_frame().index.tolist() == [3, 0]
    scores.sort(key=lambda score: score.text)
    assert pickle.loads(pickle.dumps(scores)).to_frame().index.tolist() == [1, 3, 4, 0]
    others = (
        served.score(" is", context=frame.text),
        served.choose(frame.text, pd.Series([" is", " a"])),
        served.score_chat(pd.Series([CHAT] * 4, frame.index)),
    )
    assert [other.to_frame().index.tolist() for other in others] == [[4, 1, 3, 0]] * 3
    with pytest.raises(logprobe.InputError, match="in another order"):
        served.score(frame.text, context=frame.text.sort_index())
    nested = pd.Series(["a", "b"], [["x", "x"], [1, 2]])
    assert served.score(pd.Series(["a", "b"], [7, 9]), nested).to_frame().index.tolist() == [7, 9]


def test_a_start_token_by_its_text_or_id(served, tiny_folder):
    for given in ("</s>", 2, np.int64(2)):
        score = served.score("The owl", start_token=given)
        assert_close(score.logprobs, after(tiny_folder, "", "The owl", [2]))
        assert score.start_token == "</s>"
    assert served.score("The owl", start_token="none").start_token is None
