# Steps that serve every experiment on a dataset.


rule fetch:
    """Bring a model or a shard's files, or record the demo. No other job uses the network."""
    input:
        jobs.inputs("fetch"),
    output:
        jobs.receipt("fetch"),
    log:
        jobs.log("fetch"),
    localrule: True
    threads: 8
    params:
        command=jobs.command("fetch"),
        spec=jobs.spec("fetch"),
    shell:
        RUN_STEP


rule filter:
    """Keep or drop each episode, and split those kept."""
    input:
        jobs.inputs("filter"),
    output:
        jobs.receipt("filter"),
    log:
        jobs.log("filter"),
    localrule: True
    params:
        command=jobs.command("filter"),
        spec=jobs.spec("filter"),
    shell:
        RUN_STEP


rule normalizer:
    """Compute the statistics of the training episodes."""
    input:
        jobs.inputs("normalizer"),
    output:
        jobs.receipt("normalizer"),
    log:
        jobs.log("normalizer"),
    conda:
        jobs.conda("normalizer")
    threads: jobs.threads("normalizer")
    resources:
        **jobs.resources("normalizer"),
    params:
        command=jobs.command("normalizer"),
        spec=jobs.spec("normalizer"),
    shell:
        RUN_STEP


rule action_tokenizer:
    """Fit FAST to the training chunks, and measure it on others."""
    input:
        jobs.inputs("action_tokenizer"),
    output:
        jobs.receipt("action_tokenizer"),
    log:
        jobs.log("action_tokenizer"),
    conda:
        jobs.conda("action_tokenizer")
    threads: jobs.threads("action_tokenizer")
    resources:
        **jobs.resources("action_tokenizer"),
    params:
        command=jobs.command("action_tokenizer"),
        spec=jobs.spec("action_tokenizer"),
    shell:
        RUN_STEP


rule text_embeddings:
    """Encode each prompt once."""
    input:
        jobs.inputs("text_embeddings"),
    output:
        jobs.receipt("text_embeddings"),
    log:
        jobs.log("text_embeddings"),
    conda:
        jobs.conda("text_embeddings")
    threads: jobs.threads("text_embeddings")
    resources:
        **jobs.resources("text_embeddings"),
    params:
        command=jobs.command("text_embeddings"),
        spec=jobs.spec("text_embeddings"),
    shell:
        RUN_STEP


rule codec:
    """Fit the linear codec."""
    input:
        jobs.inputs("codec"),
    output:
        jobs.receipt("codec"),
    log:
        jobs.log("codec"),
    conda:
        jobs.conda("codec")
    threads: jobs.threads("codec")
    resources:
        **jobs.resources("codec"),
    params:
        command=jobs.command("codec"),
        spec=jobs.spec("codec"),
    shell:
        RUN_STEP
