# The hooks use the tools of the active environment, so their versions are those of `pip install -e ".[lint]"`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: unsupported
        files: ^taskgraph/.*\.py$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: lint-imports
        language: unsupported
        files: ^taskgraph/.*\.py$
        pass_filenames: false
