"""The flags of `logprobe score` and `logprobe compare`, and those that stand for settings."""

import argparse
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from logprobe.files.readers.formats import FORMATS
from logprobe.model import BATCH_SIZE, CONCURRENCY, URL
from logprobe.runs.options import ENGINE_FLAGS, flag_of
from logprobe_workers.messages.options import ModelOptions

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DEVICES = ("auto", "cpu", "cuda")
_HINTS = {
    "field": "To score two as one text, give --template '{a} {b}'; to score each, run twice.",
    "choices": "List all choices after one --choices.",
}


class _StoreOnce(argparse.Action):
    """Stores a flag's value, and refuses a second one, which argparse would let replace it."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        flags: argparse.Namespace,
        value: Any,
        flag: Any = None,
    ) -> None:
        if getattr(flags, self.dest) not in (self.default, value):
            parser.error(f"{flag} is given twice. {_HINTS.get(self.dest, 'It takes one value.')}")
        setattr(flags, self.dest, value)


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _StoreOnce)
    given = parser.add_mutually_exclusive_group()
    inputs = "a text; files, folders, globs or URLs; or - for standard input (default)"
    given.add_argument("inputs", nargs="*", default=(), metavar="INPUT", help=inputs)
    given.add_argument("--text", help="a text, even if it looks like a file's name")
    _add_model_flags(parser.add_argument_group("model"))
    add_setting_flags(parser.add_argument_group("for --local"), ModelOptions, ENGINE_FLAGS)
    _add_input_flags(group := parser.add_argument_group("input"))
    group.add_argument(
        "--image-field",
        metavar="NAME",
        help="this field's images: paths from the input's folder, bytes or data: URLs",
    )
    _add_output_flags(parser.add_argument_group("output"))
    _add_text_flags(parser.add_argument_group("scoring texts"))
    _add_stored_flags(parser.add_argument_group("for training"))
    _add_choice_flags(parser.add_argument_group("classifying"))
    _add_label_flags(parser.add_argument_group("the right answers"))
    add = parser.add_argument_group("workers").add_argument
    add("--workers", type=_positive, metavar="N", help="for --local: run N engines on Ray Data")
    add("--ray-address", metavar="HOST:PORT", help="a running cluster's head, or auto")
    parser.set_defaults(model_options={})  # further options of `logprobe.load`, which have no flag


def add_compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _StoreOnce)
    add = parser.add_argument
    add("base", metavar="BASE", help="the original: a Hugging Face id, a folder or a GGUF file")
    add("others", metavar="OTHER", nargs="+", help="the same, or the folder of an adapter of BASE")
    add("--text", required=True, metavar="FILE", help="what to compare on; - is standard input")
    add = parser.add_argument_group("models").add_argument
    add("--tokenizer", metavar="MODEL", help="take the tokenizer of all models from this one")
    add("--dtype", choices=_DTYPES, help="the precision of all models (auto, which is exact)")
    add("--device", choices=_DEVICES, help="where they run (auto, which prefers a GPU)")
    add("--trust-remote-code", action="store_true", help="run code that comes with the models")
    _add_input_flags(parser.add_argument_group("input"))
    _add_text_flags(parser.add_argument_group("scoring texts"))
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON in place of the table")
    add("-o", "--output", type=Path, metavar="FILE", help="write a row for each token and model")
    add("--report", type=Path, metavar="FILE.html", help="draw size against divergence")
    add("--overwrite", action="store_true", help="replace these two files if they exist")


def add_setting_flags(
    group: argparse._ArgumentGroup, schema: type[BaseModel], names: Iterable[str]
) -> None:
    """Adds a flag for each setting. Values stay text, which the settings validate as from YAML."""
    for name in names:
        field = schema.model_fields[name]
        kind = field.annotation
        if isinstance(kind, types.UnionType):
            kind = typing.get_args(kind)[0]
        options: dict[str, Any] = {"metavar": "N" if kind in (int, float) else "TEXT"}
        if kind is bool:
            options = {"action": "store_true"}
        elif typing.get_origin(kind) is typing.Literal:
            options = {"choices": typing.get_args(kind)}
        elif typing.get_origin(kind) is list:
            options |= {"nargs": "+", "action": "extend"}  # a flag that is given twice adds up
            if choices := typing.get_args(typing.get_args(kind)[0]):
                options = {"nargs": "+", "action": "extend", "choices": choices}
        default = f" ({field.default})" if field.default and not field.default_factory else ""
        text = f"{field.description}{default}"
        group.add_argument(flag_of(name), help=text, **options)


def _add_model_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--url", default=URL, help="the server's address (%(default)s)")
    add("--local", metavar="MODEL", help="run this Hub model, folder or GGUF, with no server")
    add = group.add_argument
    add("--model", help="which model, if the server has several")
    add("--api-key", metavar="KEY", help="the server's key (default: $LOGPROBE_API_KEY)")
    for flag, default, help_text in (
        ("--batch-size", BATCH_SIZE, "rows per request"),
        ("--concurrency", CONCURRENCY, "requests at a time"),
    ):
        add(flag, type=_positive, default=default, metavar="N", help=f"{help_text} ({default})")


def _add_input_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--format",
        choices=FORMATS,
        help="txt is a text per line, document is one text (default: by the file's name)",
    )
    add("--field", metavar="NAME", help="the field or column with the text (text)")
    _add_template(group, "--template", r"build each text from {fields}; \n is a line break")
    add(
        "--encoding",
        metavar="NAME",
        help="such as cp1252 or utf-16-le (default: by the byte-order mark, else UTF-8)",
    )
    add("--delimiter", metavar="CHARACTER", help="between CSV cells (default: as in the header)")
    add("--quotes", choices=("csv", "none"), help="none: a table's quotes belong to its texts")
    add("--sheet", metavar="NAME", help="a workbook's sheet (default: the one with the columns)")


def _add_output_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-o", "--output", metavar="PATH", help="write to this file or folder, and resume there")
    add(
        "--output-format",
        choices=("jsonl", "csv", "tsv", "parquet"),
        help="(default: by the output's name, else jsonl; in a folder, parquet)",
    )
    add("--overwrite", action="store_true", help="start again although the output exists")
    add("--result-field", default="logprobe", metavar="NAME", help="where results go (logprobe)")
    add("--tokens", action="store_true", help="add each token's logprob and offset")
    add("--words", action="store_true", help="add each word's logprob, plain and corrected")
    add("--rows", choices=("words", "tokens"), help="write a row for each of these, with surprisal")
    add("--entropy", action="store_true", help="add the tokens, with the entropy in their places")
    add("--variance", action="store_true", help="the same, with the variance of the logprobs")
    add("--rank", action="store_true", help="the same, with their ranks, of which 1 is the best")
    add("--min-k", type=float, metavar="SHARE", help="add Min-K%% and Min-K%%++; 0.2 is usual")
    add("--group-by", metavar="NAME", help="give the summary for each value of this field too")
    add(
        "--no-formula-guard",
        action="store_true",
        help="in CSV, put no ' before a cell that a spreadsheet would run as a formula",
    )


def _add_text_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    _add_template(group, "--context", "score each text after this, built from {fields}")
    add("--start-token", metavar="TOKEN", help="auto, none, a token's text or token_id:N (auto)")
    add("--messages-field", metavar="NAME", help="score the assistant's turns in this field")
    add("--window", type=_positive, metavar="N", help="tokens per window (default: the model's)")
    add("--stride", type=_positive, metavar="N", help="new tokens per window (default: half of it)")


def _add_stored_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--ids-field", metavar="NAME", help="score this field's token ids in place of a text")
    add("--top-k", type=_positive, metavar="K", help="add arrays of ids, logprobs and the K best")
    add(
        "--pair-fields",
        nargs=2,
        metavar=("CHOSEN", "REJECTED"),
        help="add the reference logprobs of TRL's DPOTrainer",
    )


def _add_choice_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--choices", nargs="+", metavar="TEXT", help="compare these continuations of each text")
    add("--choices-field", metavar="NAME", help="compare the options that each row lists here")
    add(
        "--choices-fields", nargs="+", metavar="NAME", help="the same, with a field for each option"
    )
    add(
        "--wordings",
        nargs="+",
        action="append",
        metavar=("LABEL", "TEXT"),
        help="a label and the texts that count for it; give it once for each label",
    )
    add = group.add_argument
    add(
        "--choice-prefix",
        metavar="TEXT",
        help="goes before each of --choices-fields (default: a space if there is no prompt)",
    )
    add("--values", nargs="+", type=float, metavar="N", help="one for each label; gives `expected`")
    add("--calibrate", metavar="TEXT", help="divide by the answer for this input, such as N/A")
    add(
        "--length-normalization",
        choices=("none", "token", "byte"),
        help="divide each logprob by that length before taking shares (none)",
    )
    add("--chat", action="store_true", help="send the text as a user's message")
    add("--system", metavar="TEXT", help="a system message before that")
    add("--prefill", metavar="TEXT", help="the beginning of the reply, which the choices continue")
    add("--terminator", default="", metavar="TEXT", help="score this text after every choice")
    add("--require-eos", action="store_true", help="score the end of text after every choice")


def _add_label_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--label-field", metavar="NAME", help="the right option's index or text; gives accuracy")
    add(
        "--label-type",
        choices=("index", "position", "text"),
        help="index counts from 0, position from 1 (default: index or text, as the labels show)",
    )


def _add_template(group: argparse._ArgumentGroup, flag: str, help_text: str) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add(flag, metavar="TEXT", help=help_text)
    add(f"{flag}-file", type=Path, metavar="FILE", help="the same, from a file")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)
