# Snakemake loads this by itself. Ids already cover parameters and inputs, and artifacts carry their
# own locks: so Snakemake's own two are off.
rerun-triggers: mtime
nolock: true
keep-going: true
scheduler: greedy
