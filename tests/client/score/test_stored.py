"""What people store for training: ids with their best alternatives, and DPO's reference."""

import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logprobe.errors import LogprobeError
from logprobe.files.readers.records import dump_json, load_json
from logprobe.files.resuming.output import Output
from logprobe.transport.retries import Sender
from tests.client.support import CHAT, ids_of, reply_logprobs
from tests.support.oracle import assert_close, distributions, hf_tokenizer, token_logprobs

IDS = [1, *range(270, 290)]
PAIRS = ("--pair-fields", "chosen", "rejected")


def says(text, role="assistant"):
    return [{"role": role, "content": text}]


def test_top_k_is_stored_as_lists(score_anywhere, jsonl, tmp_path, tiny_folder):
    file, output = jsonl({"text": "The wren sings."}, {"text": ""}), tmp_path / "out.parquet"
    assert score_anywhere(file, "--top-k", 3, "-o", output).status == 1
    column = pq.read_table(output)["logprobe"]
    assert column.type["top_logprobs"].type == pa.list_(pa.list_(pa.float32()))
    good, bad = column.to_pylist()
    ids = ids_of(tiny_folder, "The wren sings.")
    rows = distributions(tiny_folder, [1, *ids])[:-1]
    assert (good["ids"], bad["ids"]) == (ids, None)
    assert good["top_ids"] == np.argsort(-rows)[:, :3].tolist()
    assert_close(good["top_logprobs"], -np.sort(-rows)[:, :3])
    assert_close(good["logprobs"], token_logprobs(tiny_folder, [1, *ids]))
    assert sum(good["logprobs"]) == pytest.approx(good["log_likelihood"], rel=1e-12)
    refused = score_anywhere(file, "--top-k", 10**6)
    assert (refused.status, refused.out, "--top-k" in refused.err) == (2, "", True)


def test_top_k_of_a_chat_has_its_turns_end_to_end(score, jsonl, tiny_folder):
    [result] = score(jsonl({"m": CHAT}), "--messages-field", "m", "--top-k", 2).results
    expected = [reply_logprobs(tiny_folder, CHAT[:end]) for end in (3, 5)]
    assert_close(result["logprobs"], np.concatenate(expected))
    assert np.shape(result["top_ids"]) == (result["token_count"], 2)


@pytest.mark.parametrize(
    "flags",
    [
        "--tokens --words --top-k 2",
        "--messages-field m --tokens --top-k 2",
        "--choices a b --tokens --label-field n --start-token </s>",
        "--pair-fields text n",
    ],
)
def test_parquet_has_every_key_of_a_result(score, jsonl, tmp_path, flags):
    def as_float32(value):
        return json.loads(json.dumps(value), parse_float=np.float32)

    file, output = jsonl({"text": "The owl", "m": CHAT, "n": 0}), tmp_path / "out.parquet"
    score(file, *flags.split(), "-o", output)
    [row], [stored] = score(file, *flags.split()).rows, pq.read_table(output).to_pylist()
    row["logprobe"] |= {"error": None, "line": None}
    assert as_float32(stored) == as_float32(row)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_ids_are_used_as_given(score_anywhere, jsonl, tmp_path, tiny_folder, form):
    rows = [{"ids": ids} for ids in (IDS, IDS[:3], [1], [], [1, 512], [1, None])]
    pq.write_table(pa.Table.from_pylist(rows), table := tmp_path / "rows.parquet")
    file = table if form == "parquet" else jsonl(*rows)
    outcome = score_anywhere(file, "--ids-field", "ids")
    assert [row["ids"] for row in outcome.rows] == [row["ids"] for row in rows]
    long, short, *bad = outcome.results
    expected = token_logprobs(tiny_folder, IDS)
    assert_close(
        [long["log_likelihood"], short["log_likelihood"]], [sum(expected), sum(expected[:2])]
    )
    assert (long["token_count"], long["bits_per_byte"], long["start_token"]) == (20, None, None)
    for result, cause in zip(bad, ["one token", "is empty", "id 512", "not a list"], strict=True):
        assert cause in result["error"]
    started = score_anywhere(file, "--ids-field", "ids", "--start-token", "</s>").results[0]
    assert_close(started["log_likelihood"], token_logprobs(tiny_folder, [2, *IDS]).sum())


@pytest.mark.parametrize("number", ["-0", "1.50", str(2**64), "-7"])
def test_numbers_beside_ids_keep_their_digits(number):
    line = f'{{"ids":[1,2,3,4,5,6,7,8,9],"n":{number}}}'
    assert dump_json(load_json(line)).decode() == line


@pytest.mark.parametrize("score_anywhere", ["in process"], indirect=True)
def test_a_local_model_gets_its_rows_without_http(score_anywhere, jsonl, monkeypatch):
    sent, send = [], Sender.send
    monkeypatch.setattr(Sender, "send", lambda *given: sent.append(given[1]) or send(*given))
    file = jsonl({"ids": IDS, "text": "yes"}, {"ids": IDS, "text": "wren " * 300})
    assert score_anywhere(file, "--ids-field", "ids").status == score_anywhere(file).status == 0
    assert "/v1/logprobs" not in sent
    assert sent.count("/tokenize") == 2, "each run asks for the window"


PREFERENCES = {
    "texts": [
        {"prompt": "The wren", "chosen": " sings at dawn.", "rejected": " hunts</s>"},
        {"prompt": "<s>I planted a pe", "chosen": "ar tree", "rejected": ""},
        {"prompt": "", "chosen": "Snow is white " * 9, "rejected": "Thé"},
    ],
    "texts without a prompt": [
        {"chosen": "Snow is white.", "rejected": "Snow is black."},
        {"chosen": "The wren", "rejected": "The wren sings"},
    ],
    "chats": [
        {"prompt": CHAT[:4], "chosen": CHAT[4:], "rejected": says("no </s> no")},
        {"prompt": says("Is it?", "user"), "chosen": CHAT[2:], "rejected": says("")},
    ],
    "chats without a prompt": [{"chosen": CHAT, "rejected": CHAT[:4] + says("no")}],
}


@pytest.fixture
def trainer(tiny_folder, tmp_path):
    import trl

    def create(kind, rows, **options):
        settings = {"precompute_ref_log_probs": True, "use_cpu": True, "bf16": False}
        settings |= {"max_steps": 1, "report_to": [], "save_strategy": "no", "seed": 0}
        config = trl.DPOConfig(tmp_path / "run", gradient_checkpointing=False, **settings | options)
        return kind(tiny_folder, args=config, train_dataset=rows)

    return create


@pytest.mark.usefixtures("loopback_only")
@pytest.mark.parametrize(("kind", "longest"), [*((k, None) for k in PREFERENCES), ("texts", 20)])
def test_pairs_get_what_trl_computes(score, jsonl, tmp_path, trainer, kind, longest):
    import trl

    from logprobe.dpo import DPOTrainer

    output, window = tmp_path / "out.parquet", ("--window", longest) if longest else ()
    outcome = score(jsonl(*PREFERENCES[kind]), *PAIRS, *window, "-o", output)
    assert outcome.status == 0, outcome.err
    ours = datasets.Dataset.from_parquet(str(output), cache_dir=tmp_path)
    columns = ["ref_chosen_logps", "ref_rejected_logps"]
    theirs = trainer(trl.DPOTrainer, ours.remove_columns(columns), max_length=longest).train_dataset
    for name in columns:
        assert_close(ours[name][:], theirs[name][:])
    taking = trainer(DPOTrainer, ours, max_length=longest)
    assert (taking.ref_model, taking.train_dataset[columns[0]][:]) == (None, ours[columns[0]][:])
    if kind == "chats":  # the model is still its own reference, so it prefers neither
        assert_close(taking.train().training_loss, np.log(2))
    if longest:
        with pytest.raises(LogprobeError, match="--window the trainer's `max_length`"):
            trainer(DPOTrainer, ours, max_length=None)


def test_a_pairs_prompt_is_computed_once(score, jsonl, local, tiny_folder, monkeypatch):
    from logprobe_workers.engine.worker import Worker

    fed, launch = [], Worker.launch

    def counting(self, batch):
        fed.append(len(batch.feed.tokens) if batch.feed else 0)
        return launch(self, batch)

    monkeypatch.setattr(Worker, "launch", counting)
    file = jsonl({"q": "A pair's own prompt " * 4, "chosen": " yes", "rejected": " no"})
    [result] = score(file, *PAIRS, "--context", "{q}?").results
    prompt = result["prompt_token_count"]
    assert prompt == len(hf_tokenizer(tiny_folder)("A pair's own prompt " * 4 + "?").input_ids)
    assert prompt - 5 < sum(fed) < prompt + 10


def test_pairs_resume_and_bad_ones_have_nulls(score, jsonl, tmp_path, monkeypatch):
    rows = [{"chosen": "yes", "rejected": CHAT}, *PREFERENCES["texts"]]
    file, output, write = jsonl(*rows), tmp_path / "out.jsonl", Output.write

    def write_two_rows(self, scored):
        write(self, scored[:2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", write_two_rows)
        assert score(file, *PAIRS, "-o", output).status == 130
    assert "Resuming after row 2 of 4" in score(file, *PAIRS, "-o", output).err
    whole = score(file, *PAIRS)
    assert output.read_text() == whole.out
    assert (whole.rows[0]["ref_chosen_logps"], "all be texts" in whole.err) == (None, True)
    table = score(file, *PAIRS, "--output-format", "csv").out.splitlines()
    assert table[0].endswith("logprobe.line,ref_chosen_logps,ref_rejected_logps")
    assert table[2].endswith(f",{whole.rows[1]['ref_rejected_logps']}")
    assert "already has 'ref_chosen_logps'" in score(output, *PAIRS, "--result-field", "b").err
