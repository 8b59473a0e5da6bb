"""Tiny models that know tools and thoughts, and a way to put words into their mouths."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from tokenizers import AddedToken

from logprobe_workers.messages.jobs import Grammar
from tests.support.models import sentencepiece_tokenizer, tiny_model

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"

# Like Qwen's. `opens` makes it one of those that begin the thought themselves.
TAGGED = (
    "{% if tools %}<s>tools:{{ tools | tojson }}</s>{% endif %}"
    "{% if reasoning_effort %}<s>effort:{{ reasoning_effort }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}{{ m.tool_call_id }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{{ '\\n' }}"
    "{% if enable_thinking is false %}<think></think>{% elif opens %}<think>{% endif %}{% endif %}"
)
# Like gpt-oss's, which writes only the first call of a turn.
CHANNELS = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    " to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}"
    "<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_STRADDLING = ["k>A", "}</", ">\n\n", "é<", 'l>{"', "l><t"]
_SPECIAL = [f"<|{name}|>" for name in "start end channel message constrain call return".split()]  # noqa: SIM905


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def strict(own):
    return own | {"function": own["function"] | {"strict": True}}


def flat(own):
    return {"type": "function", **own["function"]}


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


TIDE = tool("tide", port={"enum": ["Hull", "Oslo"]})
ASKED = [{"role": "user", "content": "Is it high?"}]


def save_talker(folder, template=TAGGED, **attributes):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in _TAGS + _STRADDLING])
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    tokenizer.chat_template = template
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    tiny_model(max_position_embeddings=2048).save_pretrained(folder)
    return str(folder)


def spell(api, text, choose=max):
    """Ids for exactly these bytes. `choose` picks among the lengths of the tokens that fit."""
    data, table = (
        text.encode(errors="surrogateescape"),
        api.workers.text.info.vocabulary.ids_by_piece,
    )
    ids = []
    while data:
        size = choose([n for n in range(1, min(len(data), 16) + 1) if data[:n] in table])
        ids.append(table[data[:size]][-1])
        data = data[size:]
    return ids


class _Script:
    """In place of llguidance's matcher."""

    def __init__(self, ids):
        self._ids = list(ids)

    def deep_copy(self):
        return _Script(self._ids)

    def compute_bitmask(self):
        return np.packbits(np.arange(512) == self._ids[0], bitorder="little").tobytes()

    def consume_token(self, token):
        return self._ids.pop(0) == token

    def is_error(self):
        return False

    def is_stopped(self):
        return not self._ids

    def is_accepting(self):
        return len(self._ids) == 1


@contextmanager
def saying(api, reply):
    """The real engine draws this text, or these ids. Only the front's grammar is left unused."""
    ids, engine = spell(api, reply) if isinstance(reply, str) else reply, api.workers.engine

    async def matcher(_):
        return _Script(ids)

    def run(job):
        # Or the engine would allow every special stop id beside the last token.
        allowed = replace(job.sampling, logit_bias=((ids[-1], 100.0),))
        return type(engine).run(engine, replace(job, grammar=Grammar("", "", ""), sampling=allowed))

    engine.run, engine._grammars.matcher = run, matcher
    try:
        yield ids
    finally:
        del engine.run, engine._grammars.matcher
