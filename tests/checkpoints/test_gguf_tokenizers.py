"""A GGUF's tokenizer gives its original's ids."""

import io
import json
import re
from functools import cache
from importlib.resources import files

import numpy as np
import pytest
import sentencepiece
import tiktoken
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tiktoken_ext import openai_public
from tokenizers import Tokenizer, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer
from transformers import LlamaTokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.checkpoints.gguf.vocabulary import PRE_TOKENIZERS
from logprobe_workers.messages.errors import RequestError, StartupError
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.chat.template import ChatTemplate
from logprobe_workers.text.service import TextService
from logprobe_workers.text.tokens.loading import load_tokenizer
from tests.support.gguf_files import byte_vocabulary, original_model, save_gguf, vocabulary_keys
from tests.support.models import CORPUS, GPT2, SMOL, sentencepiece_tokenizer

FRAGMENTS = [
    *("wren", "Wren", "HTTPServer", "camelCase", "I'm", "WE'LL", "'s", "'RE", "don't", "ǅa", "ʰ"),
    *("1", "2024", "3.14159", "²", "٣٤", "é", "e\u0301", "日本語", "नमस्ते", "🦉", "\x00", "\u00a0"),
    *(" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n", ".", "?!", "/", ".\n/", "(", "_"),
]
_generator = np.random.default_rng(0)
TEXTS = [
    "".join(FRAGMENTS[at] for at in row)
    for row in _generator.integers(len(FRAGMENTS), size=(300, 8))
]
TEXTS += [*FRAGMENTS, *CORPUS, " zzz"]
REAL, LIKE_TIKTOKEN = {"gpt-2": GPT2, "smollm": SMOL}, ("llama-bpe", "gpt-4o", "tekken")


def opened(tmp_path, keys, family="Llama", **options):
    size = len(keys["tokenizer.ggml.tokens"])
    keys = dict.fromkeys(byte_vocabulary()) | keys
    path = save_gguf(tmp_path / "model.gguf", original_model(family, vocab_size=size), keys)
    options = ModelOptions(model=str(path), **options)
    return load_tokenizer(open_checkpoint(options, weights=False), options)


def assert_same_ids(tokenizer, encode, texts=TEXTS):
    for text in texts:
        assert tokenizer.encode(text, add_special_tokens=False) == encode(text), repr(text)


def byte_level_keys(ids, merges, pre, controls=(), **keys):
    tokens = sorted(ids, key=ids.get)
    types = [TokenType.CONTROL if token in controls else TokenType.NORMAL for token in tokens]
    merges = [" ".join(pair) for pair in merges]
    return vocabulary_keys(tokens, types, model="gpt2", pre=pre, merges=merges, **keys)


@cache
def unruly_vocabulary():
    """Its tokens span every kind of boundary, so a wrong split gives other ids. No merge makes
    its last one."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(TEXTS[:-1], trainer)
    ids = trained.get_vocab()
    return ids | {"Ġzzz": len(ids)}, generate_merges(ids)


def original_pattern(pre, monkeypatch):
    if pre == "llama-bpe":
        return TikTokenConverter().pattern
    if pre == "gpt-4o":
        monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
        return openai_public.o200k_base()["pat_str"]
    with (files("mistral_common") / "data/tekken_240911.json").open() as file:
        return json.loads(re.search(r'"pattern": (".*"),', file.read(2000))[1])


def test_every_pre_tokenizer_that_is_served_is_tested():
    assert {*REAL, *LIKE_TIKTOKEN, "qwen2"} == set(PRE_TOKENIZERS)


@pytest.mark.parametrize("pre", REAL)
def test_published_tokenizers_keep_their_ids(tmp_path, pre):
    # As it was published: AutoTokenizer drops the step that splits SmolLM2's digits.
    original = Tokenizer.from_file(hf_hub_download(REAL[pre], "tokenizer.json"))
    merges = json.loads(original.to_str())["model"]["merges"]
    controls = {token.content for token in original.get_added_tokens_decoder().values()}
    tokenizer, _ = opened(tmp_path, byte_level_keys(original.get_vocab(), merges, pre, controls))
    assert_same_ids(tokenizer, lambda text: original.encode(text).ids, [*TEXTS, "a<|endoftext|> b"])


@pytest.mark.parametrize("pre", LIKE_TIKTOKEN)
def test_tokenizers_from_tiktoken_keep_their_ids(tmp_path, monkeypatch, pre):
    ids, merges = unruly_vocabulary()
    alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(alphabet.get, name)): token for name, token in ids.items()}
    pattern = original_pattern(pre, monkeypatch)
    original = tiktoken.Encoding(pre, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    keys = byte_level_keys(ids | {"<s>": len(ids)}, merges, pre, ["<s>"], bos_token_id=len(ids))
    tokenizer, _ = opened(tmp_path, keys)
    assert_same_ids(tokenizer, original.encode)
    assert tokenizer.encode("") == ([] if pre == "gpt-4o" else [len(ids)])


def test_qwen_keeps_its_ids(tmp_path):
    ids, merges = unruly_vocabulary()
    tokenizer, _ = opened(tmp_path, byte_level_keys(ids, merges, "qwen2"))
    assert_same_ids(tokenizer, Qwen2Tokenizer(ids, merges).encode)


def sentencepiece_keys(model, user_defined=(), controls=(), **keys):
    def kind(token):
        if model.id_to_piece(token) in user_defined:
            return TokenType.USER_DEFINED
        if model.is_control(token) or model.is_unknown(token):
            return TokenType.CONTROL
        return TokenType.BYTE if model.is_byte(token) else TokenType.NORMAL

    ids = list(range(len(model)))
    tokens = [x.replace("▁", " ") if x in user_defined else x for x in model.id_to_piece(ids)]
    types = [*map(kind, ids), *[TokenType.CONTROL] * len(controls)]
    scores = model.get_score(ids) + [-1000.0] * len(controls)
    return vocabulary_keys([*tokens, *controls], types, model="llama", scores=scores, **keys)


def trained_sentencepiece(**settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_mistral_s_sentencepiece_keeps_its_ids(tmp_path):
    path = files("mistral_common") / "data/tokenizer.model.v1"
    original = sentencepiece.SentencePieceProcessor(str(path))
    tokenizer, vocabulary = opened(tmp_path, sentencepiece_keys(original))
    # transformers takes a text's own first space for the one that SentencePiece adds.
    assert_same_ids(tokenizer, original.encode, [text for text in TEXTS if text[0] != " "])
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    theirs = LlamaTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    assert_same_ids(tokenizer, theirs.encode, [" a", "  a", "a</s>b", "<s> a</s> b"])
    assert (tokenizer.encode(""), vocabulary.adds_leading_space) == ([1], True)


def test_gemma_s_sentencepiece_keeps_its_ids(tmp_path):
    runs = ["\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁"]
    original = trained_sentencepiece(add_dummy_prefix=False, user_defined_symbols=runs)
    keys = sentencepiece_keys(original, runs, add_space_prefix=False)
    tokenizer, vocabulary = opened(tmp_path, keys, "Gemma 3")
    assert_same_ids(tokenizer, original.encode)
    assert vocabulary.pieces[original.piece_to_id("▁▁")] == b"  "


def test_phi_3_s_sentencepiece_keeps_its_ids(tmp_path):
    original = trained_sentencepiece()
    tokenizer, _ = opened(tmp_path, sentencepiece_keys(original, controls=["<|user|>"]), "Phi-3")
    assert_same_ids(tokenizer, original.encode)
    assert tokenizer.encode("<|user|>\nwren") == [1, len(original), *original.encode("wren")]


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        (("<eos>", "<|user|>", "<|end|>"), {0, 2}),
        (("<|return|>", "<|end|>", "<|call|>"), {0, 2}),
        (("</s>", "<|eot_id|>", "<|python_tag|>"), {0, 1}),
    ],
)
def test_the_tokens_that_end_a_turn_end_a_generation(tmp_path, controls, ends):
    _, vocabulary = opened(tmp_path, byte_vocabulary(controls=controls))
    assert (vocabulary.eos_ids, vocabulary.special_ids) == (ends, {0, 1, 2})
    assert vocabulary.pieces[259:261] == (b"ab", b"")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre": "falcon"}, "pre-tokenizer is 'falcon', and not one of .* --tokenizer"),
        ({"pre": None}, "pre-tokenizer is 'default'"),
        ({"model": "t5"}, "of the kind 't5'"),
        ({"merges": ["a c"]}, "merge 'a c' has an unknown token"),
        ({"suppress_tokens": [5]}, "sets 'tokenizer.ggml.suppress_tokens'"),
        ({"add_space_prefix": True}, "add_space_prefix' is True"),
        ({"add_bos_token": True, "bos_token_id": 9999}, "adds a bos_token that it does not have"),
        ({"token_type": [1]}, "512 tokens and 1 token types"),
        ({"tokens": ["a"] * 512}, "are both 'a'"),
        ({"model": "llama", "scores": [-1000.0] * 512}, "all have one score"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(tmp_path, changes, words):
    changes = {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    with pytest.raises(StartupError, match=words):
        opened(tmp_path, byte_vocabulary() | changes)


def test_the_template_runs_in_the_sandbox(tmp_path):
    source = "{{ messages.__class__.__base__.__subclasses__() }}"
    keys = {"tokenizer.chat_template": source, "tokenizer.chat_template.tool_use": "tools"}
    tokenizer, _ = opened(tmp_path, byte_vocabulary() | keys)
    template = ChatTemplate(tokenizer, tmp_path / "model.gguf", None)
    with pytest.raises(RequestError, match="unsafe"):
        template.apply([{"role": "user", "content": "a"}], True, {})
    assert template.source_for_tools == "tools"


def test_another_tokenizer_replaces_the_file_s_if_its_tokens_are_the_same(tmp_path):
    original, folder = sentencepiece_tokenizer(), tmp_path / "original"
    original.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7]}')
    keys = byte_level_keys(original.get_vocab(), [("a", "b")], "unheard of")
    tokenizer, vocabulary = opened(tmp_path, keys, tokenizer=str(folder))
    assert tokenizer.encode(CORPUS[0]) == original.encode(CORPUS[0])
    assert vocabulary.eos_ids == {2, 7}
    options = ModelOptions(model=str(tmp_path / "model.gguf"), tokenizer=str(folder))
    assert TextService(options).info.chat_template == original.chat_template
    keys = byte_vocabulary(controls=original.convert_ids_to_tokens([0, 1, 2]))
    with pytest.raises(StartupError, match=r"its token 3 is '!', and that of .* is '<0x00>'"):
        opened(tmp_path, keys, tokenizer=str(folder))


@pytest.mark.parametrize(
    ("marker", "template"), [("<start_of_turn>", "<start_of_turn>user"), ("<end_of_turn>", None)]
)
def test_a_marker_that_the_file_takes_for_an_ordinary_token_is_refused(tmp_path, marker, template):
    keys = byte_vocabulary(controls=("</s>", "<unused>", marker))
    keys["tokenizer.chat_template"] = template
    keys["tokenizer.ggml.token_type"][:2] = [TokenType.NORMAL] * 2
    assert opened(tmp_path, keys)[0].encode(f"{marker}</s>") == [2, 0]
    keys["tokenizer.ggml.token_type"][2] = TokenType.NORMAL
    with pytest.raises(StartupError, match=f"'{marker}' is not marked as special.* --tokenizer"):
        opened(tmp_path, keys)


@pytest.mark.parametrize(
    ("controls", "words"),
    [
        (("<|endoftext|>", "<|im_end|>", "<|im_start|>"), r"token 1 is '<\|im_end\|>', and that"),
        (("<eos>", "<|im_start|>", "<|im_end|>"), "token 0 is '<eos>', and that"),
    ],
)
def test_another_tokenizer_must_have_the_special_tokens_in_use(tmp_path, controls, words):
    usual = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
    original, _ = opened(tmp_path, byte_vocabulary(controls=(*usual, "<spare>")))
    original.save_pretrained(folder := tmp_path / "original")
    opened(tmp_path, byte_vocabulary(controls=(*usual, "<renamed>")), tokenizer=str(folder))
    with pytest.raises(StartupError, match=words):
        opened(tmp_path, byte_vocabulary(controls=(*controls, "<spare>")), tokenizer=str(folder))
