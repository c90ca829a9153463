# Steps of one experiment.


rule preflight:
    """Check all that can be known before training, and load one batch."""
    input:
        jobs.inputs("preflight"),
    output:
        jobs.receipt("preflight"),
    log:
        jobs.log("preflight"),
    params:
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
    threads: 8
    params:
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
    threads: 8
    params:
        spec=jobs.spec("evaluate"),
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
    params:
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
    params:
        spec=jobs.spec("report"),
    shell:
        RUN_STEP
