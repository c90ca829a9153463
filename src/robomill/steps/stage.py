"""Reads and audits a shard's episodes."""

from robomill.artifacts.job import Job
from robomill.curate.audit import audit
from robomill.sources.shard import Shard
from robomill.store.staged import write_staged


def run(job: Job) -> None:
    shard = job.config("shard", Shard)
    with shard.opened(job) as (reader, entries):
        episodes = [audit(reader, entry, shard.streams) for entry in entries]
    write_staged(job.out, episodes, shard.streams.columns, reader.root)
    for episode in episodes:
        for finding in episode.findings:
            print(f"Episode {episode.id}, {finding.severity}: {finding.message}")
