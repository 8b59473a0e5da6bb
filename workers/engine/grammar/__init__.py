"""Structured output: JSON schemas, regexes, choices and tool calls as llguidance grammars."""
