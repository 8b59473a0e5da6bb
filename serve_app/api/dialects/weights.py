"""The routes that update a model's weights and pause it: ours, SGLang's, prime-rl's and vLLM's."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.weights import Broadcasts, Folder, JoinGroup, PauseMode
from serve_app.api.dialects import lora
from serve_app.api.http.body import Body, NeutralValues, at_most, validate
from serve_app.api.http.endpoint import Query, Upload
from serve_app.api.planning.service import Service
from serve_app.api.planning.weight_registry import WeightRegistry
from serve_app.settings import is_loopback

VersionName = Annotated[str, Field(min_length=1, max_length=256, coerce_numbers_to_str=True)]
GroupName = Annotated[str, Field(min_length=1, max_length=256)]
FolderPath = Annotated[str, Field(min_length=1, max_length=4096)]
UpdateId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]

_GROUP = "weight_update_group"  # SGLang's default
_DTYPES = ("float32", "bfloat16", "float16", "int64", "int32", "uint8", "bool")
_SGLANG_PAUSES: dict[str, PauseMode] = {"abort": "abort", "retract": "keep", "in_place": "keep"}


class ModelBody(Body):
    model: str | None = None


class BucketPlace(ModelBody):
    update: UpdateId
    bucket: Annotated[int, Field(ge=0), at_most("max_buckets")]


class CommitBody(ModelBody):
    update: UpdateId
    buckets: Annotated[int, Field(ge=1), at_most("max_buckets")]
    version: VersionName | None = None
    is_checkpoint: bool = False
    config: dict[str, Any] | None = None


class _SglangUpdate(ModelBody):
    weight_version: VersionName | None = None

    # Every update empties the cache, and none needs a new graph.
    without_effect = frozenset({"flush_cache", "recapture_cuda_graph", "torch_empty_cache"})
    unsupported: ClassVar[NeutralValues] = {
        "load_format": ("auto", "safetensors"),
        **dict.fromkeys(("abort_all_requests", "is_async", "keep_pause"), (False,)),
    }


class FromDiskBody(_SglangUpdate):
    model_path: FolderPath


class FromDistributedBody(_SglangUpdate):
    names: list[str] = Field(min_length=1)
    dtypes: list[str]
    shapes: list[Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=8)]]
    group_name: GroupName = _GROUP

    @field_validator("dtypes")
    @classmethod
    def _are_known(cls, dtypes: list[str]) -> list[str]:
        names = [dtype.removeprefix("torch.") for dtype in dtypes]
        if unknown := set(names).difference(_DTYPES):
            raise ValueError(f"{min(unknown)[:64]!r} is none of {', '.join(_DTYPES)}")
        return names


class GroupBody(ModelBody):
    group_name: GroupName = _GROUP


class InitGroupBody(GroupBody):
    master_address: str = Field(min_length=1, max_length=256)
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(ge=2, le=65536)
    backend: Literal["nccl", "gloo"] = "nccl"


class WeightDirBody(ModelBody):
    weight_dir: FolderPath


class PauseGenerationBody(ModelBody):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class PauseBody(ModelBody):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False

    without_effect = frozenset({"clear_cache"})


class CacheBody(ModelBody):
    without_effect = frozenset({"reset_running_requests", "reset_external", "timeout"})


class Received(TypedDict):
    bytes: int


class NewVersion(TypedDict):
    version: str
    system_fingerprint: str


class SglangOutcome(TypedDict):
    success: bool
    message: str


class UpdateStatus(TypedDict):
    status: Literal["ok", "paused", "resumed"]


class IsPaused(TypedDict):
    is_paused: bool


class WorldSize(TypedDict):
    world_size: int


def format_sglang_error(error: RequestError) -> SglangOutcome:
    return {"success": False, "message": error.message}


async def put_bucket(upload: Upload, service: Service) -> Received:
    """Take one bucket of an update, as a safetensors file. No weight changes yet.

    `update` is an id that the client makes up, and buckets count from 0. A large tensor may be
    cut along its first axis, with each piece alone in a bucket."""
    place = validate(BucketPlace, {**upload.query}, service.settings)
    await _weights(place.model, service).put_bucket(place.update, place.bucket, upload.content)
    return {"bytes": len(upload.content)}


async def commit(body: CommitBody, service: Service) -> NewVersion:
    """Check an update's buckets, and make them the model's next version.

    With a `config`, as in config.json, they must be a whole model that is set up like this one."""
    weights = _weights(body.model, service)
    version = await weights.update_from_buckets(
        body.update, body.buckets, body.is_checkpoint, body.version, body.config
    )
    fingerprint = service.policy(body.model).at(version).fingerprint
    return {"version": version.name, "system_fingerprint": fingerprint}


async def update_from_disk(body: FromDiskBody, service: Service) -> SglangOutcome:
    """Update the weights from a folder under `--weights-root`, as SGLang does."""
    folder = _folder(body.model_path, "model_path", service)
    version = await _weights(body.model, service).update(folder, body.weight_version)
    return _success(f"The weights are at version {version.name}.")


async def update_from_weight_dir(body: WeightDirBody, service: Service) -> UpdateStatus:
    """Update the weights from a folder under `--weights-root`, as prime-rl's server does."""
    folder = _folder(body.weight_dir, "weight_dir", service)
    await _weights(body.model, service).update(folder, None)
    return {"status": "ok"}


async def init_group(body: InitGroupBody, service: Service) -> SglangOutcome:
    """Join a trainer's process group with as many members as `/get_world_size` says.

    One replica joins, and the others get the tensors from it. So with one trainer, `world_size` is
    one more than that number.
    """
    settings, address = service.settings, body.master_address
    if not (is_loopback(address) or address in settings.trainer_hosts):
        raise invalid("master_address", "is neither on loopback nor among --trainer-hosts")
    if body.rank_offset + (ranks := service.policy(body.model).engine.ranks) > body.world_size:
        raise invalid("world_size", f"has no room for {ranks} ranks from `rank_offset` on")
    place = address, body.master_port, body.rank_offset, body.world_size
    group = JoinGroup(body.group_name, *place, body.backend, settings.request_timeout)
    await _weights(body.model, service).join_group(group)
    return _success("The group is set up.")


async def update_from_distributed(body: FromDistributedBody, service: Service) -> SglangOutcome:
    """Update the weights with the tensors that the group's rank 0 broadcasts, in that order."""
    if not len(body.names) == len(body.dtypes) == len(body.shapes):
        raise invalid("names", "must be as long as `dtypes` and `shapes`")
    tensors = list(zip(body.names, body.dtypes, body.shapes, strict=True))
    weights = _weights(body.model, service)
    version = await weights.update(Broadcasts(body.group_name, tensors), body.weight_version)
    return _success(f"The weights are at version {version.name}.")


async def destroy_group(body: GroupBody, service: Service) -> SglangOutcome:
    """Leave a trainer's process group."""
    await _weights(body.model, service).leave_group(body.group_name)
    return _success("The group is left.")


async def replace_adapter(body: lora.LoadBody, service: Service) -> UpdateStatus:
    """Serve a LoRA adapter from a folder, in the place of any that has its name."""
    root = service.settings.weights_root or service.settings.lora_root
    if root is None:
        raise _no_root("lora_path")
    await lora.load_from(root, body.model_copy(update={"load_inplace": True}), service)
    return {"status": "ok"}


async def pause(body: PauseBody, service: Service) -> UpdateStatus:
    """Have new requests wait. Running generations are ended, waited for or kept, by `mode`."""
    await _pause("wait" if body.wait_for_inflight_requests else body.mode, body.model, service)
    return {"status": "paused"}


async def resume(body: ModelBody, service: Service) -> UpdateStatus:
    """End a pause."""
    await _pause(None, body.model, service)
    return {"status": "resumed"}


async def pause_generation(body: PauseGenerationBody, service: Service) -> SglangOutcome:
    """Have new requests wait, as SGLang does."""
    await _pause(_SGLANG_PAUSES[body.mode], body.model, service)
    return _success("Generation is paused.")


async def continue_generation(body: ModelBody, service: Service) -> SglangOutcome:
    """End a pause, as SGLang does."""
    await _pause(None, body.model, service)
    return _success("Generation goes on.")


async def flush_cache(body: CacheBody, service: Service) -> SglangOutcome:
    """Empty the cache. No update needs this."""
    for weights in _all_weights(body.model, service):
        await weights.flush_cache()
    return _success("The cache is empty.")


async def flush_cache_by_get(query: Query, service: Service) -> SglangOutcome:
    """Empty the cache. No update needs this."""
    return await flush_cache(CacheBody(model=query.get("model")), service)


async def is_paused(query: Query, service: Service) -> IsPaused:
    """Say whether new requests wait."""
    states = [await weights.newest() for weights in _all_weights(query.get("model"), service)]
    return {"is_paused": any(state.pause is not None for state in states)}


async def world_size(query: Query, service: Service) -> WorldSize:
    """Give the number of members with which the server joins a trainer's process group."""
    return {"world_size": service.policy(query.get("model")).engine.ranks}


def _weights(name: str | None, service: Service) -> WeightRegistry:
    if (weights := (model := service.policy(name)).weights) is None:
        raise invalid("model", f"is {model.name!r}, which is served without --weight-updates")
    return weights


def _all_weights(name: str | None, service: Service) -> list[WeightRegistry]:
    if name is not None:
        return [_weights(name, service)]
    return [model.weights for model in service.models.values() if model.weights is not None]


async def _pause(mode: PauseMode | None, name: str | None, service: Service) -> None:
    for weights in _all_weights(name, service):
        await weights.pause(mode)


def _folder(path: str, param: str, service: Service) -> Folder:
    if service.settings.weights_root is None:
        raise _no_root(param)
    return Folder(path, service.settings.weights_root, param)


def _no_root(param: str) -> RequestError:
    return invalid(param, "cannot be read: the server was started without --weights-root")


def _success(message: str) -> SglangOutcome:
    return {"success": True, "message": message}
