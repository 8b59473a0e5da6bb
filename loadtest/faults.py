"""Kills and freezes engine replicas during a load test, and checks the answers afterwards."""

import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from loadtest import wire
from loadtest.processes import process_tree

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
TOLERANCE = 2e-4

Answer = tuple[list[int], list[float]]  # ids, and the logprobs of the last of them


@contextmanager
def injected(url: str, pid: int, seconds_by_fault: Mapping[str, int]) -> Iterator[list[str]]:
    """Yields the faults from which the server has recovered, as it does."""
    recovered: list[str] = []
    ended = threading.Event()

    def inject(fault: str, seconds: int) -> None:
        if ended.wait(seconds) or not (before := _engines(url, pid)):
            return
        victim, began = before[0], time.monotonic()
        victim.send_signal(SIGNALS[fault])
        while not ended.wait(1):
            if len(now := _engines(url, pid)) >= len(before) and victim not in now:
                print(f"  {fault}: replaced after {time.monotonic() - began:.0f} s", flush=True)
                recovered.append(fault)
                return
        with suppress(psutil.NoSuchProcess):
            victim.resume()

    threads = [threading.Thread(target=inject, args=pair) for pair in seconds_by_fault.items()]
    for thread in threads:
        thread.start()
    try:
        yield recovered
    finally:
        ended.set()
        for thread in threads:
            thread.join()


def read_metrics(url: str) -> httpx.Response:
    return httpx.get(f"{url}/metrics", headers=wire.headers(), trust_env=False, timeout=60)


def _engines(url: str, pid: int) -> list[psutil.Process]:
    """The engine replicas that the metrics name, but only among that server's own processes."""
    metrics = read_metrics(url).text
    [info] = (f for f in text_string_to_metric_families(metrics) if "engine_info" in f.name)
    pids = {int(sample.labels["pid"]) for sample in info.samples}
    return [process for process in process_tree(pid) if process.pid in pids]


def largest_error(model_name: str, answers: list[Answer]) -> float:
    """The largest difference of the answers from eager transformers in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, attn_implementation="eager"
    )
    errors = []
    for ids, logprobs in answers:
        tokens = torch.tensor([ids])
        with torch.inference_mode():
            rows = model(tokens).logits[0, :-1].double().log_softmax(-1)
        expected = rows.gather(1, tokens[0, 1:, None])[-len(logprobs) :, 0]
        errors.append((expected - torch.tensor(logprobs)).abs().max().item())
    return float(max(errors))
