# Build the site with `make docs`. CONTRIBUTING.md describes the pages' conventions.
site_name: BenchMARL, exact and compiled
site_description: Exact, fast benchmarks for multi-agent reinforcement learning
strict: true
# Links name the HTML files, so that site/index.html can be opened without a server.
use_directory_urls: false
exclude_docs: |
  /hooks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default fonts would be fetched from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

hooks:
  - docs/hooks/reference.py
  - docs/hooks/repository_files.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - installation.md
      - tutorial.md
      - idea_to_paper.md
  - Concepts:
      - concepts/basics.md
      - concepts/batches.md
      - concepts/iteration.md
      - concepts/glossary.md
  - Train:
      - configuration.md
      - presets.md
      - algorithms.md
      - models.md
      - environments.md
      - functional.md
      - games.md
      - safety.md
      - external.md
      - logging.md
      - health.md
      - trackers.md
      - resuming.md
      - checkpoints.md
      - provenance.md
      - compiling.md
      - gpu.md
      - distributed.md
  - Compare:
      - tuning.md
      - sweeps.md
      - reports.md
      - papers.md
      - other_results.md
      - bsuite.md
  - After training:
      - policies.md
      - serving.md
      - opponents.md
      - offline.md
  - Extend:
      - methods.md
      - losses.md
      - callbacks.md
      - extending.md
  - Help:
      - troubleshooting.md
      - from_benchmarl.md
  - Reference:
      - reference/commands.md
      - reference/experiment.md
      - reference/algorithms.md
      - reference/models.md
      - reference/tasks.md
      - Python API:
          - reference/api_experiment.md
          - reference/api_algorithms.md
          - reference/api_models.md
          - reference/api_environments.md
          - reference/api_results.md
      - limits.md
      - performance.md
      - compatibility.md
  - Project:
      - architecture.md
      - Contributing: repository/CONTRIBUTING.md
      - Changelog: repository/CHANGELOG.md
