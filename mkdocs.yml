site_name: DTorch
site_description: PyTorch across many devices from one Python process
site_dir: build/site
use_directory_urls: false  # so that the site can be read from the disk

nav:
  - index.md
  - Quick start: repository/README.md
  - Running a model:
      - running/installing.md
      - running/tensors.md
      - running/semantics.md
      - running/models.md
      - running/loading.md
      - running/generation.md
      - running/quantization.md
      - running/serving.md
      - running/tensor-parallel.md
      - running/pipeline.md
      - running/experts.md
      - running/context.md
      - running/training.md
      - running/tools.md
      - running/capture.md
      - running/gpus.md
      - running/cluster.md
      - running/planning.md
      - running/observing.md
      - running/architectures.md
      - running/operators.md
      - performance.md
  - Writing a pack:
      - packs/writing-operators.md
      - packs/placement-signature.md
      - packs/hooks.md
      - packs/conformance-kit.md
      - packs/fusion.md
      - packs/native.md
  - Working on DTorch:
      - repository/CONTRIBUTING.md
      - architecture.md
      - development.md
      - gpu-checks.md
  - Reference:
      - reference/glossary.md
      - reference/environment.md
      - API:
          - reference/core.md
          - reference/extend.md
          - reference/models.md
          - reference/packs.md
      - repository/CHANGELOG.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

hooks:
  - scripts/docs_links.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: ["*/src", "plugins/*/src"]
          options:
            allow_inspection: false  # the source is read, and torch is never imported
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
