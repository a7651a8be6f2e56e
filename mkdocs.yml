site_name: torchbucket
site_description: Train PyTorch models straight from object storage
site_dir: build/site
strict: true
use_directory_urls: false  # so that the built pages open from the disk
hooks: [scripts/manual_hooks.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false, warn_missing_types: false}

nav:
  - Overview: index.md
  - Start here: start.md
  - 入门教程: start.zh-CN.md
  - Guides:
      - guides/photographs.md
      - guides/fine-tuning.md
      - guides/corpus.md
      - guides/language.md
      - guides/own-loop.md
      - guides/lightning.md
      - guides/hugging-face.md
      - guides/several-machines.md
      - guides/cloud-jobs.md
      - guides/moving.md
      - guides/waiting.md
  - Topics:
      - stores.md
      - web.md
      - data.md
      - file-types.md
      - loader.md
      - mixing.md
      - cache.md
      - checkpoints.md
      - training.md
      - config.md
      - runs.md
      - copying.md
      - testing.md
  - Reference:
      - reference/data.md
      - reference/storage.md
      - reference/training.md
      - reference/integrations.md
      - reference/commands.md
      - reference/config-keys.md
      - Changelog: CHANGELOG.md
  - How it works:
      - architecture.md
      - formats.md
      - benchmarks.md
      - faults.md
