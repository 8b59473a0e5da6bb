"""A program that compiles the grammar on its standard input, to see whether that is safe.

A small grammar can take llguidance minutes, or overflow its stack, and neither can be interrupted
or survived inside a replica. Here either ends with a signal.
"""

import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
_STACK_BYTES = 1 << 20  # well below that of the replica's threads


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    source = sys.stdin.buffer.read().decode()
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(
        target=lambda: LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()
    )
    thread.start()
    thread.join()


if __name__ == "__main__":
    main()
