"""What a conversation's scores depend on besides its messages: tools, variables and the date."""

import hashlib
import json
import os
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import logprobe
from logprobe.files.resuming.output import Output
from logprobe.scoring import conversations
from tests.client.support import CHAT, reply_logprobs
from tests.support.local import local_server
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs

TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%d %b') }}{{ date_string or 'July' }}{{ mood }}"
    "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tool(name, key):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {}}}}}


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [CHAT[1], {"role": "assistant", "content": "a", "tool_calls": [call]}]


def typed(given, kind):
    [schema] = given["function"]["parameters"]["properties"].values()
    schema["type"] = kind
    return given


ROWS = [
    {"messages": calling("tide", port="Hull"), "tools": [typed(tool("tide", "port"), "string")]},
    {"messages": calling("bell", times=2), "tools": [typed(tool("bell", "times"), "integer")]},
    {"messages": CHAT[1:3], "chat_template_kwargs": {"mood": "wren"}},
    {"messages": CHAT[1:3]},
]


@pytest.fixture(scope="module")
def api(tiny_folder):
    with local_server(tiny_folder, model_settings={"chat_template": TEMPLATE}) as api:
        yield api


@pytest.fixture(autouse=True)
def set_day(monkeypatch):
    class Clock(datetime):
        today = 1
        now = classmethod(lambda cls: datetime(2024, 3, cls.today))

    monkeypatch.setattr(conversations, "datetime", Clock)
    return lambda day: setattr(Clock, "today", day)


def expected(folder, row, day=1):
    def ids(messages, **options):
        options |= {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        dated = TEMPLATE.replace("{{ strftime_now('%d %b') }}", f"{day:02} Mar")
        tokenizer = hf_tokenizer(folder)
        return tokenizer.apply_chat_template(messages, chat_template=dated, **options)["input_ids"]

    prompt = ids(row["messages"][:-1], add_generation_prompt=True)
    return token_logprobs(folder, ids(row["messages"]))[len(prompt) - 1 :].sum()


def test_a_row_s_tools_and_variables_count(score, api, jsonl, tiny_folder):
    tools = ROWS[0]["tools"]
    spelled = [{"Tools": json.dumps(tools)}, {"tools": list(map(json.dumps, tools))}]
    rows = [*ROWS, *({"messages": ROWS[0]["messages"]} | row for row in spelled)]
    bad = ROWS[3] | {"tools": "a hammer"}
    *results, last = score(jsonl(*rows, bad), "--messages-field", "messages", url=api.url).results
    sums = [expected(tiny_folder, row) for row in (*ROWS, ROWS[0], ROWS[0])]
    assert_close([result["log_likelihood"] for result in results], sums)
    assert "`tools`" in last["error"]


def test_the_client_takes_tools_also_from_arrow(api, tiny_folder):
    sums = [expected(tiny_folder, row) for row in ROWS]
    table = pa.Table.from_struct_array(pa.array(ROWS))
    frame, columns = table.to_pandas(types_mapper=pd.ArrowDtype), table.to_pydict()
    with logprobe.connect(api.url) as model:
        assert_close([model.score_chat(**row).log_likelihood for row in ROWS], sums)
        assert_close([chat.log_likelihood for chat in model.score_chat(**columns)], sums)
        assert_close([chat.log_likelihood for chat in model.score_chat(**frame[:2])], sums[:2])
        shared = model.score_chat([ROWS[0]["messages"]] * 2, tools=ROWS[0]["tools"])
        assert_close([chat.log_likelihood for chat in shared], sums[:1] * 2)
        meant = {"messages": calling("tide", port=None)}
        assert_close(model.score_chat(**meant).log_likelihood, expected(tiny_folder, meant))
        with pytest.raises(logprobe.InputError, match=r"may have made 2\.0 of 2"):
            model.score_chat(table.to_pandas().messages)


def test_tools_in_json_text_keep_their_nulls_beside_padded_messages(api, tiny_folder):
    tide = tool("tide", "port")
    tide["function"]["parameters"]["properties"]["port"] = {"default": None}
    row = {"messages": calling("tide", port="Hull"), "tools": [tide]}
    [padded] = pa.array([row["messages"]]).to_pylist()
    with logprobe.connect(api.url) as model:
        result = model.score_chat(padded, tools=json.dumps([tide]))
    assert_close(result.log_likelihood, expected(tiny_folder, row))


def test_padded_rows_are_scored_again_from_our_csv(score, api, jsonl, tmp_path, tiny_folder):
    rows = [ROWS[0], ROWS[0] | {"tools": [tool("tide", "port"), tool("bell", "times")]}]
    rows[1]["tools"][0]["function"]["parameters"]["properties"]["port"]["default"] = "Hull"
    typed(rows[1]["tools"][1], "integer")
    flags, table = ("--messages-field", "messages"), tmp_path / "out.csv"
    score(jsonl(*pa.array(rows).to_pylist()), *flags, "-o", table, url=api.url)
    again = score(table, *flags, "--result-field", "again", url=api.url).rows
    sums = [expected(tiny_folder, row) for row in rows]
    assert_close([row["again"]["log_likelihood"] for row in again], sums)


def test_tools_that_the_template_drops_are_named(score, local, jsonl, tiny_folder):
    row = {"messages": CHAT[:3], "tools": ROWS[0]["tools"]}
    outcome = score(jsonl(row), "--messages-field", "messages")
    assert_close(outcome.results[0]["log_likelihood"], reply_logprobs(tiny_folder, CHAT[:3]).sum())
    assert "no place for tools" in outcome.err
    with logprobe.connect(local.url) as model, pytest.warns(match="no place for tools"):
        model.score_chat(**row)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "flags", [("--messages-field", "messages"), ("--chat", "--choices", " yes")]
)
def test_a_run_keeps_its_date(score, api, jsonl, tmp_path, monkeypatch, set_day, flags, version):
    file, output = jsonl(*[ROWS[3] | {"text": "a"}] * 2), tmp_path / "out.jsonl"
    marker, write = tmp_path / "out.jsonl.unfinished", Output.write

    def numbers(results):
        return [r.get("log_likelihood") or r["choices"][0]["logprob"] for r in results]

    def write_one_row(self, scored):
        write(self, scored[:1])
        raise KeyboardInterrupt

    first_day = numbers(score(file, *flags, url=api.url).results)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", write_one_row)
        assert score(file, *flags, "-o", output, url=api.url).status == 130
    stored = json.loads(marker.read_bytes())
    assert stored["kept"]["time"] == "2024-03-01T00:00:00"
    if version == 1:  # whose only trace of the date is the file's own time
        stored["run"]["the model or the server's version"] = stored["run"].pop("the model")
        marker.write_text(json.dumps(stored["run"]))
        os.utime(marker, (0, datetime(2024, 3, 1, 12).timestamp()))
    set_day(2)
    assert "Resuming after row 1" in score(file, *flags, "-o", output, url=api.url).err
    resumed = [json.loads(line)["logprobe"] for line in output.read_bytes().splitlines()]
    assert_close(numbers(resumed), first_day)
    assert numbers(score(file, *flags, url=api.url).results) != pytest.approx(first_day, abs=0.01)


def test_rows_that_were_stored_without_their_tools_are_not_joined(score, api, jsonl, write):
    flags = ("--messages-field", "messages")
    plain, called = score(jsonl(ROWS[3], ROWS[0] | {"tools": []}), *flags, url=api.url).rows
    file = jsonl(*[ROWS[3]] * 9, ROWS[0], ROWS[3])
    lines = [*[plain] * 9, called | ROWS[0]]
    output = write("out", "".join(f"{json.dumps(row, separators=(',', ':'))}\n" for row in lines))
    marker = {
        "the input": hashlib.sha256(file.read_bytes()).hexdigest(),
        "the model or the server's version": "fp_3c1f0a9d27be",
        **{"--format": "jsonl", "--encoding": "utf-8", "--result-field": "logprobe"},
        "--messages-field": "messages",
    }
    os.utime(write("out.unfinished", json.dumps(marker)), (0, datetime(2024, 3, 1, 12).timestamp()))
    assert "get other numbers" in score(file, *flags, "-o", output, url=api.url).err
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:9]))
    assert "Resuming after row 9" in score(file, *flags, "-o", output, url=api.url).err


def test_an_integer_that_arrow_may_have_widened_is_not_scored(score, api, jsonl):
    rows = [{"messages": calling("dim", level=level)} for level in (1, 0.5)]
    padded = pa.array(rows).to_pylist()
    whole, half = score(jsonl(*padded), "--messages-field", "messages", url=api.url).results
    assert ("may have made 1.0 of 1" in whole["error"], "error" in half) == (True, False)
    with logprobe.connect(api.url) as model:
        with pytest.raises(logprobe.InputError, match=r"may have made 1\.0 of 1"):
            model.score_chat(**padded[0])
        with pytest.raises(logprobe.InputError, match="float32"):
            model.score_chat(calling("dim", level=np.array(0.1, np.float32)))


def test_other_spellings_of_a_row(score, api, write, tiny_folder):
    total = expected(tiny_folder, ROWS[1])
    file = write("rows.csv", pd.DataFrame(ROWS[1:2]).to_csv(index=False))
    [result] = score(file, "--messages-field", "messages", url=api.url).results
    assert_close(result["log_likelihood"], total)
    spellings = [list(map(json.dumps, ROWS[1]["messages"])), calling("bell", times=np.array(2))]
    with logprobe.connect(api.url) as model:
        scores = model.score_chat(spellings, tools=ROWS[1]["tools"])
    assert_close([chat.log_likelihood for chat in scores], [total] * 2)
