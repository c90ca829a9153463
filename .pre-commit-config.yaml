# The formatters that `make setup` pins in .venv, so that a commit and `make lint` agree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: snakefmt
        name: snakefmt
        entry: .venv/bin/snakefmt
        language: system
        files: ^(Snakefile|rules/.*\.smk)$
