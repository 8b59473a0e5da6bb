"""Calls a route's handler from this process, with plain objects and arrays as the body."""

import logging
from dataclasses import dataclass

from logprobe_workers.messages.errors import RequestError
from serve_app.api.http.body import validate
from serve_app.api.http.endpoint import Document
from serve_app.api.http.request_log import recorded
from serve_app.api.planning.service import Service
from serve_app.api.replies.lazy_json import Json, encode
from serve_app.api.routes import endpoints

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DirectReply:
    content: bytes
    media_type: str
    ignored: list[str]  # as in `x-ignored-fields`


class DirectApi:
    """The caller bounds its own work, so there is no backlog and no deadline."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._endpoints = {path: end for end in endpoints(service.settings) for path in end.paths}

    async def post(self, path: str, data: Json) -> DirectReply:
        """Returns a plain reply, or raises `RequestError`."""
        endpoint = self._endpoints[path]
        assert endpoint.schema is not None
        try:
            with recorded() as record:
                body = validate(endpoint.schema, data, self._service.settings)
                reply = await endpoint.handler(body, self._service)
        except RequestError:
            raise
        except Exception as error:
            logger.exception("A request to %s failed unexpectedly.", path)
            raise RequestError(f"Internal error ({type(error).__name__}).", status=500) from error
        if isinstance(reply, Document):
            return DirectReply(b"".join(reply.parts), reply.media_type, record.ignored)
        return DirectReply(b"".join(encode(reply)), "application/json", record.ignored)
