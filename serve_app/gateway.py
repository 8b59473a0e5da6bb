"""Calls to one model's tokenizer service and engine replicas, through Serve's handles."""

import asyncio
import os
from collections.abc import AsyncGenerator
from typing import Any

from ray.serve.handle import DeploymentHandle

from workers.errors import RequestError
from workers.jobs import Job
from workers.reports import EngineInfo, Report
from workers.text.decoding import Prompt
from workers.text.requests import EncodeRequest, JoinedQuestion, JoinRequest, TokenizerInfo


class Gateway:
    def __init__(self, tokenizer: DeploymentHandle, engine: DeploymentHandle) -> None:
        # gRPC handles are the faster kind, but unusable under their default cap of 4 MiB a message.
        cap = int(os.environ.get("RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH", 0))
        by_reference = cap < 1 << 30
        self._tokenizer: Any = tokenizer.options(_by_reference=by_reference)
        self._engine: Any = engine.options(_by_reference=by_reference)
        self._encode, self._join = self._tokenizer.encode, self._tokenizer.join
        self._run = self._engine.options(method_name="run", stream=True)

    async def describe(self) -> tuple[TokenizerInfo, EngineInfo]:
        return await asyncio.gather(_call(self._tokenizer.describe), _call(self._engine.describe))

    async def encode(self, request: EncodeRequest) -> list[Prompt]:
        prompts: list[Prompt] = await _call(self._encode, request)
        return prompts

    async def join(self, request: JoinRequest) -> list[JoinedQuestion]:
        questions: list[JoinedQuestion] = await _call(self._join, request)
        return questions

    async def run(self, job: Job) -> AsyncGenerator[list[Report], None]:
        response = self._run.remote(job)
        try:
            async for reports in response:
                if isinstance(reports, RequestError):
                    raise reports
                yield reports
        except BaseException:
            response.cancel()  # leaving the loop does not tell the replica
            raise


async def _call(method: Any, *arguments: object) -> Any:
    answer = await method.remote(*arguments)
    if isinstance(answer, RequestError):
        raise answer
    return answer
