"""The harness's model `logprobe`, against its `hf` model."""

import json

import pytest

import logprobe
from logprobe.cli import main
from tests.client.support import CHAT
from tests.support.models import CORPUS
from tests.support.oracle import assert_close, distributions, hf_tokenizer

pytestmark = pytest.mark.usefixtures("loopback_only")

LONG = " ".join(CORPUS * 10)  # over two windows


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, own, index) for index, own in enumerate(arguments)]


@pytest.fixture(params=[{}, {"max_length": 24, "add_bos_token": False}], ids=["plain", "short"])
def models(request, local, tiny_folder):
    from lm_eval.api.registry import get_model

    import logprobe.harness

    with logprobe.connect(local.url) as model:
        theirs = get_model("hf")(tiny_folder, device="cpu", dtype="float32", **request.param)
        yield get_model("logprobe")(model, **request.param), theirs


def test_all_three_kinds_of_request_equal_hfs(models):
    ours, theirs = models
    pairs = [("The wren ", "sings"), ("", "Thé 🦜"), ("<s>The", " owl"), (LONG, " is black")]
    given = requests(*pairs)
    (sums, greedy), (expected, their_greedy) = (
        zip(*m.loglikelihood(given), strict=True) for m in models
    )
    assert_close(sums, expected)
    assert greedy == their_greedy

    given = requests((LONG,), ("yes",))
    sums, expected = (model.loglikelihood_rolling(given) for model in models)
    count = len(theirs.tok_encode(LONG))
    assert count > 2 * 256
    assert_close([sums[0] / count, sums[1]], [expected[0] / count, expected[1]])
    assert abs(sums[0] - expected[0]) < 0.01, "no token has another context"

    settings = {"until": ["e"], "max_gen_toks": 3}, {"until": [], "max_gen_toks": 1}
    texts = "The wren", "Snow is", "I planted", "user", LONG
    given = requests(*((text, own) for text in texts for own in settings))
    both = zip(ours.generate_until(given), theirs.generate_until(given), strict=True)
    # Beside an invalid byte, transformers replaces valid ones too.
    written, expected = zip(*(pair for pair in both if "\ufffd" not in pair[1]), strict=True)
    assert written == expected
    assert len(set(written)) > 2

    for history, opens in ((CHAT[:4], True), (CHAT[:3], False)):
        assert ours.apply_chat_template(history, opens) == theirs.apply_chat_template(
            history, opens
        )


@pytest.mark.parametrize("models", [{}], indirect=True)
@pytest.mark.parametrize("length", [9, 256])
def test_the_best_token_is_greedy_even_after_a_full_window(models, tiny_folder, length):
    context = hf_tokenizer(tiny_folder)(LONG).input_ids[:length]
    row = distributions(tiny_folder, context)[-1]
    tokens = [int(row.argmax()), 2]
    scored = models[0]._loglikelihood_tokens([(None, context, [token]) for token in tokens])
    assert_close([logprob for logprob, _ in scored], row[tokens])
    assert [is_greedy for _, is_greedy in scored] == [True, False]


def test_what_hf_refuses_gets_no_number(local):
    from logprobe.harness import LogprobeLM

    with logprobe.connect(local.url) as model:
        ours = LogprobeLM(model, add_bos_token=False)
        for pair in (("The wren", ""), (" ", "owl")):
            with pytest.raises(logprobe.InputError, match="has no token of its own"):
                ours.loglikelihood(requests(pair))
        for options in ({"enable_thinking": True}, {"think_end_token": 7}):
            with pytest.raises(logprobe.LogprobeError, match="`think_end_token` as a text"):
                LogprobeLM(model, **options)
        thinking = LogprobeLM(model, enable_thinking=True, think_end_token="</think>")
        with pytest.raises(logprobe.LogprobeError, match="only for tasks that generate"):
            thinking.loglikelihood(requests(("The", " owl")))


@pytest.mark.parametrize("models", [{"prefix_token_id": 2}], indirect=True)
def test_a_prompt_gets_one_bos_whatever_the_prefix(models):
    ours, theirs = models
    for text in ("<s>The owl", "The owl", theirs.tok_decode([2], False)):
        assert ours._prompt_ids(text) == theirs.tok_batch_encode([text])[0][0].tolist()


def test_the_command_is_the_harnesss_own(local, tmp_path, monkeypatch, capsys):
    import datasets.config

    rows = [{"text": "The wren", "choices": ["sings", "owl owl owl owl"], "gold": 0}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {"task": "wren", "dataset_path": "json", "test_split": "train", "doc_to_text": "text"}
    task |= {"dataset_kwargs": {"data_files": "rows.json", "cache_dir": "cache"}}
    task |= {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"}
    (tmp_path / "wren.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # which the harness sets for good
    # Listing the harness's thousands of tasks takes seconds.
    monkeypatch.setattr("lm_eval.tasks.TaskManager.__init__", without_default_tasks())
    arguments = ["eval", "--model_args", f"base_url={local.url}/v1/completions"]
    assert main([*arguments, "--tasks", "wren", "--include_path", ".", "--output_path", "out"]) == 0
    [results] = [json.loads(path.read_text()) for path in tmp_path.glob("out/*/results*")]
    assert (results["config"]["model"], results["results"]["wren"]["acc,none"]) == ("logprobe", 1)
    with logprobe.connect(local.url) as model:
        assert results["config"]["model_fingerprint"] == model.fingerprint
    assert main(["eval", "--tasks", "wren", "--include_path", "."]) == 2
    assert "either pretrained=MODEL or base_url=URL" in capsys.readouterr().err


def without_default_tasks():
    from lm_eval.tasks import TaskManager

    create = TaskManager.__init__
    return lambda *given, **options: create(*given, **options | {"include_defaults": False})
