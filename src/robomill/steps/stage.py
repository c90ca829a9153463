"""Reads and audits a shard's episodes."""

from dataclasses import replace

from robomill.artifacts.job import Job
from robomill.curate.guard import audit_all
from robomill.sources.shard import Shard
from robomill.store.staged import AuditedEpisode, write_staged


def run(job: Job) -> None:
    shard = job.config("shard", Shard)
    with shard.opened(job) as (reader, entries):
        audited = audit_all(reader, entries, shard.streams, shard.reading, job.threads)
        episodes = [_as_staged(episode, shard) for episode in audited]
    write_staged(job.out, episodes, shard.staged_as, reader.root, shard.dataset)
    for episode in episodes:
        for finding in episode.findings:
            print(f"Episode {episode.id}, {finding.severity}: {finding.message}")


def _as_staged(episode: AuditedEpisode, shard: Shard) -> AuditedEpisode:
    """With an id that is unique over all sources, and the first one's names for its columns."""
    names = zip(shard.staged_as, shard.streams.staged_columns, strict=True)
    columns = {name: episode.columns[own] for name, own in names if own in episode.columns}
    return replace(episode, id=shard.first_id + episode.id, columns=columns)
