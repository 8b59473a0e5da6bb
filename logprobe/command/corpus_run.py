"""Scores many inputs into a folder, or any on Ray's workers."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from logprobe.command.terminal import ProgressBar, log
from logprobe.corpus.inputs import find_inputs, output_names
from logprobe.corpus.job import Job
from logprobe.corpus.outputs import Outputs
from logprobe.corpus.resuming import (
    check_options,
    common_layout,
    recorded_names,
    release_inputs,
    write_marker,
)
from logprobe.corpus.shards import Failure, Shard, Survey
from logprobe.corpus.workers import ThisProcess, Workers
from logprobe.errors import LogprobeError
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.locations import Location
from logprobe.files.resuming.marker import Marker
from logprobe.files.resuming.output import format_by_name, names_a_format
from logprobe.runs.totals import Totals
from logprobe_workers.messages.errors import StartupError

Failures = dict[str, str]  # a message for each output's name

_NAMED_FAILURES = 20


def score_corpus(flags: Namespace, to_folder: bool) -> Totals:
    outputs = Outputs.at(Location.of(flags.output), to_folder)
    flags.output_format = _output_format(flags, outputs)
    inputs = find_inputs(flags.inputs, outputs.given, log)
    resumed = None if flags.overwrite else outputs.resumed()
    names = [outputs.given.base_name]
    if to_folder:
        names = output_names(inputs, flags.output_format, recorded_names(resumed))
    named = dict(zip(names, inputs, strict=True))
    with ExitStack() as cleanup:
        try:
            workers = _start_workers(flags, cleanup)
        except StartupError as error:
            raise LogprobeError(str(error)) from error
        try:
            totals, failures = _run(flags, workers, named, outputs, resumed)
        except LogprobeError as error:
            cleanup.close()  # its message says all, so Ray's logs are not kept
            raise error from None
    if flags.output_format != "parquet":
        log("A hidden file .NAME.run.json beside each output records what was run.")
    for line in totals.lines():
        log(line)
    if failures:
        for message in list(failures.values())[:_NAMED_FAILURES]:
            log(message)
        again = "the same command" + (" without --overwrite" if flags.overwrite else "")
        raise LogprobeError(
            f"{len(failures)} of {len(names)} inputs have no output. Mend them or leave them out, "
            f"and {again} completes the run."
        )
    return totals


def _output_format(flags: Namespace, outputs: Outputs) -> str:
    given = outputs.given
    if not outputs.is_folder:
        if given.remote is None and Path(given.path).exists() and not given.is_file():
            raise LogprobeError(f"{given.name} is not a regular file, which --workers needs.")
        return flags.output_format or format_by_name(given.base_name)
    has_file_name = names_a_format(given.base_name) and not flags.output.endswith("/")
    if given.is_file() or (has_file_name and not given.is_folder()):
        raise LogprobeError(
            f"With several inputs --output is a folder, such as scored/, and not {given.name}."
        )
    return flags.output_format or "parquet"


def _start_workers(flags: Namespace, cleanup: ExitStack) -> Workers:
    if flags.workers is None:
        return ThisProcess(flags, cleanup)
    from serve_app.cluster.batch_ray import joined_ray, own_ray

    cleanup.enter_context(joined_ray(flags.ray_address) if flags.ray_address else own_ray())
    from logprobe.corpus.ray_workers import RayWorkers  # only now may Ray be imported

    return RayWorkers(flags)


def _run(
    flags: Namespace,
    workers: Workers,
    inputs: dict[str, Location],
    outputs: Outputs,
    resumed: Marker | None,
) -> tuple[Totals, Failures]:
    description = workers.describe(None if resumed is None else resumed.pinned)
    if resumed is not None:
        check_options(description, resumed, outputs)
    failures: Failures = {}
    surveys = _survey(workers, inputs, failures)
    shards = [survey.shard for survey in surveys]
    if not any(shard.rows for shard in shards):
        raise LogprobeError("No input has rows that can be read.")
    with outputs.held():
        if not flags.overwrite and outputs.resumed() != resumed:
            raise LogprobeError(f"Another run has written to {outputs.given.name} meanwhile.")
        if resumed is None:
            outputs.clear(list(inputs))
            if others := outputs.existing():
                log(f"Warning: {outputs.given.name} keeps other files, such as {others[0]}.")
        marker = write_marker(description, list(inputs), shards, resumed, outputs)
        written = outputs.existing() if flags.output_format == "parquet" else []
        ours = [outputs.output(name) for name in written if name in inputs]
        layout = common_layout(surveys, ours, ResultColumns.of(flags), description.record, outputs)
        job = Job(flags, description, outputs, layout)
        _score(workers, job, shards, resumed is not None, failures)
        totals = Totals(description.start_token)
        for shard in shards:
            # An input without rows has had no worker, and a worker may have died while writing.
            if shard.name not in failures and (failed := job.finish(shard)):
                failures[shard.name] = failed.message
            if shard.name not in failures:
                totals.merge(job.totals(shard))
        if failures:
            unwritten = [name for name in failures if not outputs.output(name).is_file()]
            release_inputs(marker, unwritten, outputs)
        else:
            outputs.complete()
    return totals, failures


def _survey(workers: Workers, inputs: dict[str, Location], failures: Failures) -> list[Survey]:
    surveys = {}
    with ProgressBar(len(inputs), unit="input", leave=False) as bar:
        for found in workers.survey(list(inputs.items())):
            bar.advance(1)
            if isinstance(found, Failure):
                failures[found.name] = found.message
                log(found.message)
                continue
            surveys[found.shard.name] = found
            for note in found.notes:
                log(f"{found.shard.input.name}: {note}")
    return [surveys[name] for name in inputs if name in surveys]


def _score(
    workers: Workers, job: Job, shards: list[Shard], is_resumed: bool, failures: Failures
) -> None:
    for shard in shards:
        job.outputs.make_folders(shard)
    tasks = [(shard, spans) for shard in shards if (spans := job.missing(shard))]
    rows = sum(shard.rows for shard in shards)
    done = rows - sum(len(span) for _, spans in tasks for span in spans)
    if is_resumed:
        log(f"Resuming with {done} of {rows} rows scored.")
    warned: set[str | None] = {None}
    with ProgressBar(rows, done) as bar:
        for outcome in workers.score(job, tasks) if tasks else ():
            if isinstance(outcome, Failure):
                failures[outcome.name] = outcome.message
                log(outcome.message)
                continue
            bar.advance(outcome.rows, outcome.tokens)
            for line in outcome.bad_rows:
                log(line)
            if outcome.warning not in warned:
                warned.add(outcome.warning)
                log(str(outcome.warning))
