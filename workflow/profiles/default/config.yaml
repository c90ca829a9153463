# Snakemake loads this by itself. Ids already cover parameters and inputs, artifacts carry their
# own locks, and only a manifest says that one is finished: so Snakemake's own three are off.
rerun-triggers: mtime
nolock: true
ignore-incomplete: true
keep-going: true
scheduler: greedy
