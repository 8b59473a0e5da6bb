"""The flags of `logprobe score`."""

import argparse
from pathlib import Path

DEFAULT_URL = "http://127.0.0.1:8000"


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    given = parser.add_mutually_exclusive_group()
    given.add_argument("input", nargs="?", help="a text, a file, or - for standard input (default)")
    given.add_argument("--text", help="a text, even if it looks like a file's name")

    add = parser.add_argument_group("server").add_argument
    add("--url", default=DEFAULT_URL, help=f"the server's address ({DEFAULT_URL})")
    add("--model", help="which model, if the server has several")
    add("--api-key", metavar="KEY", help="the server's key (default: $LOGPROBE_API_KEY)")
    add("--batch-size", type=_positive, default=32, metavar="N", help="rows per request (32)")
    add("--concurrency", type=_positive, default=4, metavar="N", help="requests at a time (4)")

    add = parser.add_argument_group("files").add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="write here, and resume if interrupted")
    add("--overwrite", action="store_true", help="start again although the output exists")
    add(
        "--format",
        choices=("txt", "jsonl", "csv", "document"),
        help="txt is a text per line, document is one text (default: by the file's name)",
    )
    add("--field", metavar="NAME", help="the field or column with the text (text)")
    add("--template", metavar="TEXT", help=r"build each text from {fields}; \n is a line break")
    add("--result-field", default="logprobe", metavar="NAME", help="where results go (logprobe)")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, -16 or -32)")
    add("--delimiter", metavar="CHARACTER", help="between CSV cells (default: as in the header)")

    add = parser.add_argument_group("long texts").add_argument
    add("--window", type=_positive, metavar="N", help="tokens per window (default: the model's)")
    add("--stride", type=_positive, metavar="N", help="new tokens per window (default: half of it)")

    add = parser.add_argument_group("classifying").add_argument
    add("--choices", nargs="+", metavar="TEXT", help="compare these continuations of each text")
    add("--chat", action="store_true", help="send the text as a user's message")
    add("--terminator", default="", metavar="TEXT", help="score this text after every choice")
    add("--require-eos", action="store_true", help="score the end of text after every choice")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)
