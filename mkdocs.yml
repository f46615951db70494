site_name: shardkeep
site_dir: build/site
use_directory_urls: false  # so that the site opens from the disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__
not_in_nav: |
  examples/*
  LICENSE.md
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [navigation.sections, toc.integrate, content.code.copy]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: true
            show_signature_annotations: true
            signature_crossrefs: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
nav:
  - Start here:
      - Overview: index.md
      - Training: training.md
      - State: state.md
      - Guarantees: guarantees.md
      - Compatibility: compatibility.md
      - Changelog: CHANGELOG.md
  - Guides:
      - Async saves: async.md
      - Runs: runs.md
      - Monitoring: monitoring.md
      - Node-local disks: node-local.md
      - Replicas and tiers: tiers.md
      - Object stores: object-stores.md
      - Filesystems: filesystems.md
      - Hugging Face models: huggingface.md
      - Other formats: other-formats.md
      - Converting: convert.md
      - Averaging: average.md
      - Publishing weights: publishing.md
      - Benchmarking storage: bench.md
  - Integrations:
      - Trainer and TRL: trainer.md
      - torchtitan: torchtitan.md
      - Megatron: megatron.md
      - DCP's API: dcp.md
      - Lightning and Fabric: lightning.md
      - Accelerate: accelerate.md
      - torchft: torchft.md
  - Reference:
      - Python API: api.md
      - Command: command.md
      - Benchmarks: benchmarks.md
  - Internals:
      - Architecture: architecture.md
      - Format: format.md
      - Scale: scale.md
      - Contributing: CONTRIBUTING.md
