"""Turns a shard's texts into prompts."""

from robomill.artifacts.job import Job
from robomill.config.data import CaptionsConfig
from robomill.store.prompts import write_captions
from robomill.store.staged import read_records
from robomill.transforms.prompts import prompt_for


def run(job: Job) -> None:
    config = job.config("captions", CaptionsConfig)
    tasks = read_records(job.input("stage") / "tasks.parquet")
    write_captions(job.out, [task | {"prompt": prompt_for(task["text"], config)} for task in tasks])
