"""How a model marks the reasoning and the calls in its replies."""

from dataclasses import dataclass, field

GrammarLiteral = tuple[str | int, ...]  # a fixed delimiter: text, and ids of special tokens

NO_DELIMITERS = '{"start_anchor_pattern": "^", "fields": {"content": {}}}'


@dataclass(frozen=True)
class ParameterTags:
    """What stands around each argument of a call that is not JSON."""

    before_key: GrammarLiteral
    after_key: GrammarLiteral
    after_value: GrammarLiteral
    closing_tags: tuple[str, ...]  # any of these in a value would end it, or the call


@dataclass(frozen=True)
class CallSyntax:
    """What follows a call's opening, where the name stands before the arguments."""

    before_name: GrammarLiteral
    after_name: GrammarLiteral
    closing: GrammarLiteral
    parameter: ParameterTags | None = None  # if None, the arguments are one JSON object


@dataclass(frozen=True)
class ReplyFormat:
    template: str = NO_DELIMITERS  # a response template of transformers, as JSON
    is_always_used: bool = False
    has_calls: bool = False
    end_ids: frozenset[int] = frozenset()  # further tokens that end a turn
    # Its delimiters as far as they are fixed, which is what a grammar can write.
    thought: tuple[GrammarLiteral, GrammarLiteral] | None = None
    content_opening: GrammarLiteral = ()
    call_opening: GrammarLiteral = ()
    call_closing: GrammarLiteral = ()  # only where a call is JSON between the two
    call_syntax: CallSyntax | None = None  # of any other call that a grammar can write
    calls_open_alike: bool = False  # whether every call begins with `call_opening`

    @property
    def has_call_grammar(self) -> bool:
        return bool(self.call_closing or self.call_syntax)


@dataclass(frozen=True)
class ParserState:
    """The reply parser's state at the end of the prompt."""

    span: int | None = None  # the open span, as the index of its delimiter
    text: str = ""  # what is still undecided: an open call, or the start of a delimiter
    follows_delimiter: bool = False
    has_thought: bool = False


@dataclass(frozen=True)
class Splitting:
    """How one request's replies are split into content, reasoning and tool calls."""

    template: str
    initial_state: ParserState = field(default_factory=ParserState)
    tools: str = "[]"  # JSON
    takes_calls: bool = True
    ends_with_a_call: bool = False
    # A grammar of the user's own can write a special token only as text.
    spelled_tokens_count: bool = False
    content_is_last: bool = False  # once it has begun, nothing in it is a delimiter


@dataclass(frozen=True)
class ReplyStructure:
    """The structure that a grammar gives a reply: perhaps a thought, and then content or calls."""

    thought: tuple[GrammarLiteral, GrammarLiteral] | None  # no opening if the prompt has it
    content_opening: GrammarLiteral | None  # None if the reply must be calls
    call_opening: GrammarLiteral = ()  # empty if it cannot be
    call_closing: GrammarLiteral = ()
    call_syntax: CallSyntax | None = None  # with neither of these, all after the opening is free
    tools: tuple[tuple[str, str], ...] = ()  # each one's name, and the schema of its arguments
    has_one_call: bool = False
