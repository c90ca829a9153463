# snakemake --cores all --config experiment=NAME overrides="KEY=VALUE ..."
#
# Every job builds one artifact, results/<step>/<label>-<hash>/. The hash covers all that decides
# its content; the declared output, done.json, is only a receipt. docs/dag.md has the rest.

from robomill.pipeline.snakemake.workflow import connect

jobs = connect(workflow, config)
done = jobs.done  # for a workflow that has this one as a module
# Snakemake deletes a log as its job starts, so a second file keeps all attempts. A job's processes
# ignore Ctrl-C, which pipeline/snakemake/stopping.py turns into SIGTERM for the first of them. The
# shell and tee must outlive Slurm's SIGTERM, or the job would end before its training has saved,
# and tee must also outlive a closed terminal or a full log. `robomill run` reads the logs itself.
RUN_STEP = (
    '[ -z "${{ROBOMILL_FOLLOWS_LOGS-}}" ] || exec >/dev/null; '
    "trap '' INT; trap : TERM; {params.command} {params.spec:q} 2>&1"
    " | (trap '' TERM PIPE XFSZ; tee -a {log:q} {log:q}.all)"
)


report: "workflow/report.rst"


rule all:
    input:
        jobs.targets,


include: "rules/shards.smk"
include: "rules/dataset.smk"
include: "rules/experiment.smk"
