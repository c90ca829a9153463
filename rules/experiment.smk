# Steps of one experiment.


rule init:
    """Take the weights, statistics and codec of an earlier run."""
    input:
        jobs.inputs("init"),
    output:
        jobs.receipt("init"),
    log:
        jobs.log("init"),
    conda:
        jobs.conda("init")
    threads: jobs.threads("init")
    resources:
        **jobs.resources("init"),
    params:
        command=jobs.command("init"),
        spec=jobs.spec("init"),
    shell:
        RUN_STEP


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


rule match:
    """Check that a dataset matches the trained model that is to be scored on it."""
    input:
        jobs.inputs("match"),
    output:
        jobs.receipt("match"),
    log:
        jobs.log("match"),
    conda:
        jobs.conda("match")
    threads: jobs.threads("match")
    resources:
        **jobs.resources("match"),
    params:
        command=jobs.command("match"),
        spec=jobs.spec("match"),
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


rule horizon:
    """Feed a world model its own frames, and score them against the horizon."""
    input:
        jobs.inputs("horizon"),
    output:
        jobs.receipt("horizon"),
    log:
        jobs.log("horizon"),
    conda:
        jobs.conda("horizon")
    threads: jobs.threads("horizon")
    resources:
        **jobs.resources("horizon"),
    params:
        command=jobs.command("horizon"),
        spec=jobs.spec("horizon"),
    shell:
        RUN_STEP


rule dream:
    """Run the policy in a world model, in closed loop."""
    input:
        jobs.inputs("dream"),
    output:
        jobs.receipt("dream"),
    log:
        jobs.log("dream"),
    conda:
        jobs.conda("dream")
    threads: jobs.threads("dream")
    resources:
        **jobs.resources("dream"),
    params:
        command=jobs.command("dream"),
        spec=jobs.spec("dream"),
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


rule push:
    """Upload the export to the Hub."""
    input:
        jobs.inputs("push"),
    output:
        jobs.receipt("push"),
    log:
        jobs.log("push"),
    localrule: True
    params:
        command=jobs.command("push"),
        spec=jobs.spec("push"),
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


rule comparison:
    """Put the members of a sweep side by side."""
    input:
        jobs.inputs("comparison"),
    output:
        jobs.receipt("comparison"),
    log:
        jobs.log("comparison"),
    localrule: True
    params:
        command=jobs.command("comparison"),
        spec=jobs.spec("comparison"),
    shell:
        RUN_STEP
