# snakemake --cores all --config experiment=NAME overrides="KEY=VALUE ..."
#
# Every job builds one artifact, results/<step>/<label>-<hash>/. The hash covers all that decides
# its content; the declared output, done.json, is only a receipt. docs/dag.md has the rest.

from robomill.plan.workflow import connect

jobs = connect(workflow, config)
# Snakemake deletes a log as its job starts, so a second file keeps all attempts.
RUN_STEP = "{jobs.command} {params.spec:q} 2>&1 | tee -a {log:q} {log:q}.all"


rule all:
    input:
        jobs.targets,


include: "rules/shards.smk"
include: "rules/dataset.smk"
include: "rules/experiment.smk"


onstart:
    jobs.discard_forced()


onsuccess:
    jobs.announce()
