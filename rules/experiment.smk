# Steps of one experiment.


rule preflight:
    """Check all that can be known before training, and load one batch."""
    input:
        jobs.inputs("preflight"),
    output:
        jobs.receipt("preflight"),
    log:
        jobs.log("preflight"),
    conda:
        jobs.conda("preflight")
    threads: jobs.threads("preflight")
    resources:
        **jobs.resources("preflight"),
    params:
        command=jobs.command("preflight"),
        spec=jobs.spec("preflight"),
    shell:
        RUN_STEP


rule train:
    """Train up to the target, from the run's last checkpoint."""
    input:
        jobs.inputs("train"),
    output:
        jobs.receipt("train"),
    log:
        jobs.log("train"),
    conda:
        jobs.conda("train")
    threads: jobs.threads("train")
    resources:
        **jobs.resources("train"),
    params:
        command=jobs.command("train"),
        spec=jobs.spec("train"),
    shell:
        RUN_STEP


rule evaluate:
    """Score held-out episodes beside the controls."""
    input:
        jobs.inputs("evaluate"),
    output:
        jobs.receipt("evaluate"),
    log:
        jobs.log("evaluate"),
    conda:
        jobs.conda("evaluate")
    threads: jobs.threads("evaluate")
    resources:
        **jobs.resources("evaluate"),
    params:
        command=jobs.command("evaluate"),
        spec=jobs.spec("evaluate"),
    shell:
        RUN_STEP


rule rollouts:
    """Run the policy in a simulator, in closed loop."""
    input:
        jobs.inputs("rollouts"),
    output:
        jobs.receipt("rollouts"),
    log:
        jobs.log("rollouts"),
    conda:
        jobs.conda("rollouts")
    threads: jobs.threads("rollouts")
    resources:
        **jobs.resources("rollouts"),
    params:
        command=jobs.command("rollouts"),
        spec=jobs.spec("rollouts"),
    shell:
        RUN_STEP


rule export:
    """Write a model that needs no results folder."""
    input:
        jobs.inputs("export"),
    output:
        jobs.receipt("export"),
    log:
        jobs.log("export"),
    conda:
        jobs.conda("export")
    threads: jobs.threads("export")
    resources:
        **jobs.resources("export"),
    params:
        command=jobs.command("export"),
        spec=jobs.spec("export"),
    shell:
        RUN_STEP


rule report:
    """Put curves, scores and videos on one page."""
    input:
        jobs.inputs("report"),
    output:
        jobs.receipt("report"),
    log:
        jobs.log("report"),
    localrule: True
    params:
        command=jobs.command("report"),
        spec=jobs.spec("report"),
    shell:
        RUN_STEP
